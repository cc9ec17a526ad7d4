"""Byte counts as people write them, and arithmetic on counts."""

import re
from fractions import Fraction
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

_SIZE = re.compile(
    r"(\d{1,19}(?:\.\d{1,19})?|\.\d{1,19})\s*(?:([kmgt])(i?b?)|b?)", re.IGNORECASE | re.ASCII
)

Whole = TypeVar("Whole", int, NDArray[Any])


def parse_size(size: int | str) -> int:
    """`64GiB` and `8g` are powers of 1,024, `500MB` powers of 1,000, a bare number is bytes."""
    found = _SIZE.fullmatch(str(size).strip())
    if not found or (not found[2] and Fraction(found[1]) % 1):
        raise ValueError(f"{size!r} is not a size; write it like 64GiB, 500MB, 8g or 1048576")
    number, prefix, suffix = found.groups("")
    base = 1000 if suffix.lower() == "b" else 1024
    return int(Fraction(number) * base ** " kmgt".index(prefix.lower() or " "))


def format_size(num_bytes: float) -> str:
    power = sum(num_bytes >= 1024**step for step in range(1, 5))
    number = f"{num_bytes / 1024**power:.2f}".rstrip("0").rstrip(".")
    return f"{number} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def ceil_div(dividend: Whole, divisor: int | Whole) -> Whole:
    return -(-dividend // divisor)


def ramps(counts: NDArray[Any]) -> NDArray[np.int32]:
    """0 to count - 1 for each count, joined."""
    ends = counts.cumsum()
    return (np.arange(counts.sum()) - (ends - counts).repeat(counts)).astype(np.int32)
