"""What one request holds, and where its prompt's tokens came from."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate, pairwise
from typing import NamedTuple

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.ops import Errand, TierName
from plait.cache.peer_transfers import Fetch
from plait.cache.policy.point import Point
from plait.cache.policy.tracker import TrackedRequest
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints
from plait.cache.tier_transfers import PendingTransfer
from plait.sizes import ceil_div


@dataclass(frozen=True, slots=True)
class Reuse:
    """Where each token of a prompt came from, or why it was computed. They add up to its length."""

    device: int = 0
    host: int = 0
    disk: int = 0
    new_text: int = 0
    """Never seen before. A prompt's last token is always counted here."""
    no_snapshot: int = 0
    """Seen before, but no state was ever saved that far."""
    evicted: int = 0
    bypassed: int = 0
    """The request did not use the cache: it scores its prompt, or reuse is off."""

    @property
    def cached(self) -> int:
        return self.device + self.host + self.disk

    @property
    def total(self) -> int:
        return self.cached + self.new_text + self.no_snapshot + self.evicted + self.bypassed

    def in_blocks(self, block_tokens: int) -> "Reuse":
        """As if all that was seen before had ended with a block. The rest counts as new."""
        seen = accumulate((self.device, self.host, self.disk, self.evicted, self.no_snapshot))
        ends = [0, *(end - end % block_tokens for end in seen)]
        device, host, disk, evicted, no_snapshot = (end - start for start, end in pairwise(ends))
        new_text = self.total - self.bypassed - ends[-1]
        return Reuse(device, host, disk, new_text, no_snapshot, evicted, self.bypassed)

    def __add__(self, other: "Reuse") -> "Reuse":
        return Reuse(*(getattr(self, f.name) + getattr(other, f.name) for f in fields(self)))


@dataclass(frozen=True, slots=True)
class Claim:
    """On the hit of a queued request. Call it to give that up."""

    length: int = 0
    point: Point | None = None
    give_up: Callable[[], None] = lambda: None

    def __call__(self) -> None:
        self.give_up()

    @property
    def is_lost(self) -> bool:
        return self.point is not None and not self.point.copies


class Pruning(NamedTuple):
    """Decoding is exact only up to `kept_tokens`, and a longer prompt's KV is cut down to that.

    The prompt's last `window` tokens choose what is kept, so one step must compute them all.
    """

    kept_tokens: int
    window: int

    def extra_tokens(self, length: int, page_size: int) -> int:
        """Whole pages that a prefill holds beyond its own, to receive what pruning keeps."""
        pages = ceil_div(self.kept_tokens, page_size)
        return pages * page_size if length > self.kept_tokens else 0


@dataclass(eq=False, slots=True)
class Prefetch:
    """What a lease waits for before it starts: its prefix, from a lower tier or from a peer."""

    errand: Errand | None = None
    """What to ask a peer for. It is tried once."""
    is_private: bool = False
    """Reuse is off, and the tree holds the prefix only until the lease has taken it."""
    pending: PendingTransfer | Fetch | None = None
    loads: list[tuple[TierName, int]] = field(default_factory=list)
    """For each load that it waited for: the tier, and the device's hit length before the load."""


@dataclass(eq=False, slots=True)
class Lease:
    """A request's memory, from `acquire` to `pause` or `release`. A state is one id, or empty.

    `CacheManager.open` gives it the first five values, and the manager keeps the others up to date.
    """

    salt: str
    tracked: TrackedRequest | None
    """None when reuse is off."""
    group: Hashable
    """Leases of one group go to the same domain."""
    pruning: Pruning | None
    prefetch: Prefetch

    domain: int = 0
    """Where its state is, and its pages unless it is too long for one domain."""
    reuse: Reuse | None = None
    """Set by the first `acquire`: resuming after a pause is not a hit."""
    hit_length: int = 0
    """Tokens that came from the cache: computing starts here."""
    pages: Ints = field(default_factory=lambda: NO_IDS)
    state: Ints = field(default_factory=lambda: NO_IDS)
    """The live state, which every step writes."""
    source: Ints = field(default_factory=lambda: NO_IDS)
    """The snapshot that the first step reads. With none, that step starts from zero."""
    room: int = 0
    """Tokens that `pages` can hold."""
    wanted: set[int] = field(default_factory=set)
    """Positions where a snapshot is planned or being written."""
    snapshots: dict[int, Ints] = field(default_factory=dict)
    """States that steps are writing, by position. Nobody else can see them yet."""

    fresh_tokens: int = 1
    """How many of the prompt's last tokens must be computed, even if they are cached."""
    extra_tokens: int = 0
    """Room to take beyond the tokens' own pages, for `prune`. A whole number of pages."""
    exact_length: float = math.inf
    """What is computed past this is approximate, and is never shared."""
    dropped: int = 0
    """Tokens that `prune` removed. `room` still counts them."""
    secret: tuple[int, int] | None = None
    """The index of the last token before its pause, and what stands for that token in the tree."""

    @property
    def boundaries(self) -> Boundaries:
        return self.tracked.boundaries if self.tracked else ANYWHERE

    def keys_for(self, tokens: Ints) -> Ints:
        """`tokens` as they must be looked up to find the snapshot of this lease's pause."""
        if self.secret is None or self.secret[0] >= len(tokens):
            return tokens
        keys = tokens.copy()
        keys[self.secret[0]] = self.secret[1]
        return keys

    @property
    def loading(self) -> bool:
        return bool(self.loading_tokens)

    @property
    def loading_tokens(self) -> int:
        """The length of the prefix that is on its way, or 0."""
        pending = self.prefetch.pending
        return len(pending.tokens) if pending and not pending.done else 0

    def may_share(self, length: int) -> bool:
        return self.tracked is not None and length <= self.exact_length

    def fit_pruning(self, length: int, page_size: int) -> None:
        """Size pruning for a prefill of `length` tokens, which after a pause has the reply too."""
        if self.pruning:
            self.extra_tokens = self.pruning.extra_tokens(length, page_size)
            self.exact_length = max(length, self.pruning.kept_tokens)
            self.fresh_tokens = self.pruning.window if self.extra_tokens else 1

    def account(self, length: int, *, stateless: bool) -> Reuse:
        """Attribute each of the prompt's `length` tokens. Call once the hit is known."""
        hit, tracked, pending = self.hit_length, self.tracked, self.prefetch.pending
        if isinstance(pending, Fetch) and pending.reuse and hit >= len(pending.tokens):
            # Fetched tokens count as hits only if they were hits in the peer's cache.
            theirs = Reuse(*pending.reuse)
            rest = length - theirs.total
            return theirs + (Reuse(new_text=rest) if theirs.total else Reuse(bypassed=rest))
        if tracked is None or self.prefetch.is_private:
            return Reuse(bypassed=length)
        seen = max(hit, min(tracked.seen_length, length - self.fresh_tokens))
        stored = seen if stateless else max(hit, min(tracked.stored_length, seen))
        reuse = Reuse(hit, 0, 0, length - seen, seen - stored, stored - hit)
        for tier, before in self.prefetch.loads[-1:]:
            if hit > before:
                reuse = replace(reuse, **{"device": before, tier: hit - before})
        return reuse
