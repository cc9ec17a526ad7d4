"""What the cache asks of whoever holds the bytes.

Operations take effect in the order given, after every step that was planned before them and
before the step that they arrive with. The cache relies on that order and on nothing else.
"""

from dataclasses import dataclass

from plait.cache.spec import Ints, Kind


@dataclass(frozen=True)
class Copy:
    """Copy whole slots. No slot is both a source and a target."""

    kind: Kind
    sources: Ints
    targets: Ints


@dataclass(frozen=True)
class Partition:
    """The device tier now has `total_chunks`, and each pool may use its first `pool_chunks`."""

    total_chunks: int
    pool_chunks: tuple[int, int]


Op = Copy | Partition
