"""What a model keeps per token and per sequence, as named arrays."""

import math
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.sizes import ceil_div

Ints = NDArray[np.signedinteger[Any]]

ITEM_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2, "float8_e4m3fn": 1}
# A finer match would tell one client, token by token, whether a guess at another's text is right.
MATCH_TOKENS = 64
# Arrays start on a GPU cache line, so kernels can use their widest loads.
_ALIGN_BYTES = 128

KEY_BITS = 30
"""A negative token is a key of this many bits, which stands for something other than text."""
UNFINISHED_KEYS = -(1 << KEY_BITS)
"""A key below this needs the next ones to say what it stands for, so no snapshot may end there."""


class Kind(IntEnum):
    """The two kinds of memory. The value indexes anything that is kept per kind."""

    PAGE = 0
    STATE = 1


@dataclass(frozen=True)
class CacheArray:
    """One array. `shape` is per token for a paged array and per sequence for a state."""

    name: str
    kind: Kind
    shape: tuple[int, ...]
    dtype: str
    shard_axis: int = 0
    segments: tuple[tuple[int, int], ...] = ()
    """For a shard: the runs that it has of the whole array's `shard_axis`, as (first, length)."""
    group_tokens: int = 1
    """So many tokens of a page hold one row between them, so they are copied only together."""

    @property
    def num_bytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


@dataclass(frozen=True)
class CacheSpec:
    """All arrays of a model. Those of one kind share a slot, so a slot moves in one copy.

    Either kind may have no arrays; its slots then have no bytes.
    """

    arrays: tuple[CacheArray, ...]
    page_size: int = 64
    match_tokens: int = MATCH_TOKENS
    """Prompts that part ways share a multiple of this many tokens, in whole pages."""

    @cached_property
    def block_tokens(self) -> int:
        return self.pages_for(self.match_tokens) * self.page_size

    @cached_property
    def kv_bytes_per_token(self) -> int:
        return sum(array.num_bytes for array in self.arrays if array.kind is Kind.PAGE)

    @cached_property
    def state_bytes(self) -> int:
        return sum(array.num_bytes for array in self.arrays if array.kind is Kind.STATE)

    def pages_for(self, num_tokens: int) -> int:
        return ceil_div(num_tokens, self.page_size)

    def slot_bytes(self, kind: Kind) -> int:
        return sum(self._padded_bytes(array) for array in self.arrays if array.kind is kind)

    @cached_property
    def host_unit_bytes(self) -> int:
        """Host memory comes in units that divide a page, and waste little of a state."""
        page_bytes, state_bytes = self.slot_bytes(Kind.PAGE), self.slot_bytes(Kind.STATE)
        host_unit_bytes = page_bytes or state_bytes or _ALIGN_BYTES
        while 0 < state_bytes < 16 * host_unit_bytes and host_unit_bytes % (2 * _ALIGN_BYTES) == 0:
            host_unit_bytes //= 2
        return host_unit_bytes

    def host_units_for(self, kind: Kind) -> int:
        return ceil_div(self.slot_bytes(kind), self.host_unit_bytes)

    def offsets(self, kind: Kind) -> dict[CacheArray, int]:
        """Where each array of `kind` starts inside its slot, in bytes."""
        offsets, offset = {}, 0
        for array in self.arrays:
            if array.kind is kind:
                offsets[array] = offset
                offset += self._padded_bytes(array)
        return offsets

    def _padded_bytes(self, array: CacheArray) -> int:
        num_bytes = array.num_bytes * (self.page_size if array.kind is Kind.PAGE else 1)
        return ceil_div(num_bytes, _ALIGN_BYTES) * _ALIGN_BYTES
