"""What the cache asks of whoever holds the bytes.

Operations take effect in the order given, after every step that was planned before them and
before the step that they arrive with. The cache relies on that order and on nothing else.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from plait.cache.spec import Ints, Kind

TierName = Literal["device", "host", "disk"]


@dataclass(frozen=True)
class Copy:
    """Copy whole slots. No slot is both a source and a target."""

    kind: Kind
    sources: Ints
    targets: Ints
    is_move: bool = False
    """The sources are given up, and their contents live on in the targets."""


@dataclass(frozen=True)
class Partition:
    """A domain now has `total_chunks`, and each pool may use its first `pool_chunks` there."""

    total_chunks: int
    pool_chunks: tuple[int, int]
    domain: int = 0
    pool_slots: tuple[int, int] = (0, 0)
    """The slots that each pool has there, for a rank whose slots have sizes of their own."""
    chunk_bytes: int = 0


@dataclass(frozen=True)
class Record:
    """What a tier that outlives the process must keep with a snapshot, to find it again."""

    key: int
    salt: str
    tokens: Ints
    pages: Ints


@dataclass(frozen=True)
class Transfer:
    """Start copying between tiers, and report `Transferred` at any later time.

    Places are slots on the device and keys elsewhere. If a later `Copy` moves one of the slots,
    the transfer must follow it. Operations on one lower tier must run in their order.
    """

    id: int
    source: TierName
    target: TierName
    pages: Ints
    """Shaped (2, count): source places, then target places."""
    states: Ints
    record: Record | None = None


class Transferred(NamedTuple):
    id: int
    failed_keys: frozenset[int] = frozenset()
    """What could not be read or written in the lowest of the two tiers."""

    @classmethod
    def of_all(cls, ranks: "list[Transferred]") -> "Transferred":
        return ranks[0]._replace(failed_keys=frozenset().union(*(one.failed_keys for one in ranks)))


@dataclass(frozen=True)
class Discard:
    tier: TierName
    keys: list[int]


@dataclass(frozen=True)
class Resize:
    """A lower tier has a new budget, which what it holds already fits."""

    tier: TierName
    budget_bytes: int


Op = Copy | Partition | Transfer | Discard | Resize
