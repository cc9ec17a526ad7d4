"""The operations that the cache gives to an executor, which holds the actual memory.

Operations take effect in the order given, after every step that was planned before them and
before the step that they arrive with. The cache relies on that order and on nothing else.
"""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.spec import Ints, Kind

TierName = Literal["device", "host", "disk"]
Endpoint = Literal["device", "host", "disk", "peer"]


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
class Peer:
    """A prefill worker that the operator has configured."""

    name: str
    scheduler: tuple[str, int]
    ranks: tuple[tuple[str, int], ...]
    max_local_tokens: int = 0
    """A prompt with at most this many uncached tokens is computed locally."""


@dataclass(frozen=True)
class Errand:
    """The first `length` tokens of a prompt: to fetch from `peer`, or on offer to `ticket`."""

    ticket: int
    length: int
    tokens: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    salt: str = ""
    hints: tuple[int, ...] = ()
    conversation: str | None = None
    peer: Peer | None = None
    reuse: tuple[int, ...] = ()
    """On the last offer, which has the state: the fields of the prompt's `Reuse`."""
    attachment: bytes = b""
    """What else the peer needs to compute the tokens. The cache only passes it on."""
    boundaries: Boundaries = ANYWHERE


@dataclass(frozen=True)
class Transfer:
    """Start copying between tiers, and report `Transferred` at any later time.

    Places are slots on the device and keys elsewhere. If a later `Copy` moves one of the slots,
    the transfer must follow it. Operations on one lower tier must run in their order.
    """

    id: int
    source: Endpoint
    target: Endpoint
    pages: Ints
    """Shaped (2, count): source places, then target places."""
    states: Ints
    record: Record | None = None
    errand: Errand | None = None

    def places(self, kind: Kind) -> Ints:
        return self.pages if kind is Kind.PAGE else self.states


class Transferred(NamedTuple):
    id: int
    failed_keys: frozenset[int] = frozenset()
    """The keys that could not be read or written in the lower of the two tiers."""
    reuse: tuple[int, ...] = ()
    num_bytes: int = 0
    """Only a fetch from a peer reports `reuse` and `num_bytes`."""

    @classmethod
    def of_all(cls, ranks: "list[Transferred]") -> "Transferred":
        ids, failed, reuse, sizes = zip(*ranks, strict=True)
        return cls(ids[0], frozenset().union(*failed), max(reuse), sum(sizes))


@dataclass(frozen=True)
class Discard:
    """For a peer, the keys are tickets: their fetches and offers end, and then report back."""

    tier: Endpoint
    keys: list[int]


@dataclass(frozen=True)
class Resize:
    """Give a lower tier a new budget. Its contents already fit."""

    tier: TierName
    budget_bytes: int


@dataclass(frozen=True)
class WriteBack:
    """Make the state in `slot` that of a row's first `length` tokens. Decodes leave it behind.

    Only plait's scheduler asks for this, before it hands such a state to the cache.
    """

    row: int
    slot: int
    length: int


Op = Copy | Partition | Transfer | Discard | Resize | WriteBack
