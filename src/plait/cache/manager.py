"""The cache as a whole: what fits, what it holds, and its operations."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import partial

import numpy as np

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.domains import Domains
from plait.cache.lease import Claim
from plait.cache.leases import Leases
from plait.cache.memory import Memory
from plait.cache.ops import Op, Record, TierName, Transferred
from plait.cache.policy.tracker import Policy, ReuseTracker
from plait.cache.pool import NO_IDS
from plait.cache.pool_sizes import PoolSizes, Split
from plait.cache.spec import CacheSpec, Ints
from plait.cache.tiers import Tiers


class CacheManager(Leases):
    """Hands out leases within one byte budget, and keeps what they computed for reuse.

    Before each step the caller runs `take_ops()`, and only then looks up slots.
    """

    def __init__(
        self,
        spec: CacheSpec,
        budget_bytes: int,
        chunk_bytes: int,
        *,
        reuse: bool = True,
        policy: Policy | None = None,
        host_bytes: int = 0,
        disk_bytes: int | None = None,
        domains: Domains | None = None,
        split: Split | None = None,
        ranks: Sequence[CacheSpec] = (),
    ) -> None:
        """`ranks` are the parts of `spec` that each rank holds. Each has the whole budget."""
        policy, ops = policy or Policy(), list[Op]()
        tracker = ReuseTracker(spec, policy)
        sizes = PoolSizes(ranks or [spec], chunk_bytes, split or Split())
        memory = Memory(spec, budget_bytes, sizes, domains or Domains(), ops)
        tiers = Tiers(spec, memory, (host_bytes, disk_bytes), ops, tracker, policy)
        super().__init__(spec, tiers, tracker, reuse)

    @property
    def budget_bytes(self) -> int:
        return self._memory.budget_bytes

    def bytes_for(self, num_tokens: int) -> int:
        """The smallest budget in which one sequence can compute `num_tokens`."""
        pages = self._pages_for(num_tokens)
        return self._memory.least_budget(lambda size: pages <= self._device.max_pages(size))

    def max_tokens(self, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can compute with the whole budget."""
        return min(limit, max(0, self._device.max_pages()) * self.spec.page_size)

    def max_sequences(self, num_tokens: int) -> int:
        """How many unrelated sequences of `num_tokens` the budget holds at once."""
        pages, domains = self._pages_for(num_tokens), self._memory.domains.count
        if self._device.outgrows_domain(pages):
            return self._device.max_pages() // pages
        return domains * bisect_right(
            range(1, 2**31),
            False,
            key=lambda count: count * pages > self._memory.pages_beside(count * self._states_each),
        )

    def match(self, tokens: Ints, salt: str = "", boundaries: Boundaries = ANYWHERE) -> int:
        """The length of the longest hit for `tokens` in any tier. Changes nothing."""
        return max(match.length for match in self._matches(tokens, salt, boundaries))

    def pull(self, tokens: Ints, salt: str = "", boundaries: Boundaries = ANYWHERE) -> int:
        """The length of the hit, if it is a reason to choose this cache over others, or else 0.

        A prefix that many prompts share is no reason, since every cache should get a copy of it.
        """
        if not (length := self.match(tokens, salt, boundaries)):
            return 0
        common = self._tracker.common_length(tokens, salt, boundaries)
        return length if length >= common + self.spec.page_size else 0

    def claim(self, tokens: Ints, salt: str = "", boundaries: Boundaries = ANYWHERE) -> Claim:
        """Have a queued request's hit evicted last, until the returned claim is called."""
        match = max(self._matches(tokens, salt, boundaries), key=lambda one: one.length)
        if (point := match.node.point if match.node else None) is None:
            return Claim(match.length)
        self._tracker.claim(point)
        return Claim(match.length, point, partial(self._tracker.claim, point, -1))

    def take_ops(self) -> list[Op]:
        ops = self.tiers.ops.copy()
        self.tiers.ops.clear()
        return ops

    def transferred(self, report: Transferred) -> None:
        exchange = self.tiers.exchange
        (exchange if report.id in exchange else self.tiers.transfers).finish(report)

    def resize(self, tier: TierName, budget_bytes: int) -> None:
        """Raises ConfigError, and changes nothing, if what is held would not fit."""
        self.tiers.resize(tier, budget_bytes)

    def clear(self, prefix: Ints | None = None, salt: str = "") -> None:
        """Drop from every tier what no lease holds, or only what shares pages with `prefix`."""
        for tier in self.tiers.all:
            if prefix is None:
                tier.clear()
            else:
                tier.remove_below(tier.tree.nodes_on(prefix, salt))
        if prefix is None:
            self._tracker.clear()

    def restore(self, records: Iterable[Record]) -> None:
        """Make the snapshots that an earlier run left on disk available as hits."""
        self.tiers.restore(records)

    def flush(self) -> None:
        """Start writing to disk everything that fits, best first."""
        self.tiers.flush()

    def usage(self) -> dict[str, dict[str, int]]:
        """Bytes by tier. Active ones are held by a lease or for a peer; others can be evicted."""
        by_kind = zip(self._held_by_leases(), *self.tiers.exchange.held, strict=True)
        held = (len(np.unique(np.concatenate([*own, *moving]))) for own, *moving in by_kind)
        return self.tiers.usage(sum(self._memory.sizes.bytes_of(*held)))

    def domain_usage(self) -> list[dict[str, int]]:
        pools, usage = self._memory.pools, []
        for domain, live in enumerate(self._resumer.placement.live):
            kv, state = self._memory.sizes.bytes_of(*(p.regions[domain].num_used for p in pools))
            usage.append({"running_requests": live, "kv_bytes": kv, "state_bytes": state})
        return usage

    def check(self) -> None:
        """Assert every invariant. Slow: for tests."""
        self.tiers.check(self._held_by_leases())

    def _held_by_leases(self) -> tuple[list[Ints], list[Ints]]:
        pages, states = [NO_IDS], [NO_IDS]
        for lease in self._holding:
            pages.append(lease.pages)
            states += lease.state, lease.source, *lease.snapshots.values()
        return pages, states
