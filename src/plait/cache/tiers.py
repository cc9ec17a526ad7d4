"""The three tiers together: their budgets, their use, and the disk's life across runs."""

import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from plait.cache.boundaries import Boundaries
from plait.cache.device import Device
from plait.cache.lease import Lease
from plait.cache.memory import Memory
from plait.cache.ops import Op, Record, Resize, TierName
from plait.cache.peer_transfers import PeerTransfers
from plait.cache.policy.point import Point, Role
from plait.cache.policy.ranking import LruRanking, Ranking, ValueRanking
from plait.cache.policy.tracker import Policy, ReuseTracker
from plait.cache.spec import CacheSpec, Ints, Kind
from plait.cache.tier import LowerTier
from plait.cache.tier_transfers import TierTransfers
from plait.cache.tree import Match, Node
from plait.errors import ConfigError
from plait.sizes import format_size


def too_small(budget_bytes: int, needed_bytes: int) -> ConfigError:
    return ConfigError(
        f"{format_size(budget_bytes)} ({budget_bytes} bytes) is too small: the device tier needs "
        f"{format_size(needed_bytes)} ({needed_bytes} bytes) for the requests that it must serve."
    )


class Tiers:
    """Each tier has a tree of its own, and a lower one keeps its copy of what is above it."""

    def __init__(
        self,
        spec: CacheSpec,
        memory: Memory,
        budgets: tuple[int, int | None],
        ops: list[Op],
        tracker: ReuseTracker,
        policy: Policy,
    ) -> None:
        """`budgets` are the host's and the disk's. None means that there is no disk tier."""

        def ranking() -> Ranking:
            return LruRanking() if policy.eviction == "lru" else ValueRanking(tracker.rates)

        self._spec = spec
        self._tracker, self.memory, self.ops = tracker, memory, ops
        self.device = Device(spec, memory, ranking, ops)
        ranks = memory.sizes.ranks
        self.lower = {"host": LowerTier("host", spec, ranks, budgets[0], ranking(), ops)}
        if budgets[1] is not None:
            self.lower["disk"] = LowerTier("disk", spec, ranks, budgets[1], ranking(), ops)
        self.all = [*self.device.tiers, *self.lower.values()]
        ids = itertools.count()
        self.transfers = TierTransfers(
            spec, self.device, list(self.lower.values()), tracker, ops, ids
        )
        self.exchange = PeerTransfers(memory.pools, tracker, ops, ids)
        self.ops += [Resize(t.name, t.budget_bytes) for t in self.lower.values() if t.budget_bytes]
        self._fit_history()

    @property
    def num_transfers(self) -> int:
        return self.num_local_transfers + len(self.exchange)

    @property
    def num_local_transfers(self) -> int:
        """Transfers between tiers. They are sure to end soon, as they wait for no peer."""
        return len(self.transfers.in_flight)

    def transfer_stats(self) -> dict[str, Any]:
        stats = {"transfers": self.num_transfers, "peers": dict(self.exchange.totals)}
        several = len(self.device.tiers) > 1
        return stats | ({"domain_copy_bytes": self.device.copied_bytes} if several else {})

    def best_below(
        self, tokens: Ints, salt: str, boundaries: Boundaries, least: int
    ) -> tuple[LowerTier | None, Match]:
        """The lower tier with the longest hit of at least `least`. The faster one wins a tie."""
        best: tuple[LowerTier | None, Match] = None, Match()
        for tier in self.lower.values():
            match = tier.tree.match(tokens, salt, boundaries)
            if match.length >= least:
                best, least = (tier, match), match.length + 1
        return best

    def expect(self, away: Iterable[Sequence[Point]], leases: Iterable[Lease]) -> None:
        """Until the next call, evict last where these conversations' next turns will resume."""
        rates = self._tracker.rates
        rates.expected[:] = 0
        for points in away:
            rates.expect([point.row for point in points if point.copies], 1)
        for lease in leases:
            rates.expect(
                [point.row for point in lease.tracked.siblings] if lease.tracked else [], 2
            )

    def spare_tokens(self, needed: Iterable[Sequence[Point]], leases: Collection[Lease]) -> float:
        """Tokens of a new prompt that fit beside `leases`, and a snapshot from each of `needed`.

        Tiers are inclusive, so the largest decides. It is infinite if none of `needed` is there.
        """
        spec, lower = self._spec, max(self.lower.values(), key=lambda tier: tier.budget_bytes)
        on_device = lower.budget_bytes <= self.memory.budget_bytes
        tiers = self.device.tiers if on_device else [lower]
        seen: dict[Node, None] = {}

        def gather(points: Iterable[Point]) -> bool:
            ends = [tier.nodes[point] for tier in tiers for point in points if point in tier.nodes]
            for node in ends:
                while node.parent and node not in seen:
                    seen[node], node = None, node.parent
            return bool(ends)

        if not (num_states := sum(map(gather, needed))):
            return math.inf
        if on_device:
            idle = np.unique(np.concatenate([node.pages for node in seen]))
            num_pages = sum(self.memory.pages.count_idle(idle))
            spare_bytes = self.memory.budget_bytes - self.memory.active_bytes
        else:
            num_pages, spare_bytes = 0, lower.budget_bytes
            for lease in leases:
                own = list(lease.tracked.points.values()) if lease.tracked else []
                stored = max((one.position for one in own if one in lower.nodes), default=0)
                num_pages += max(0, len(lease.pages) - spec.pages_for(stored))
                num_states += gather(own)
            num_pages += sum(len(node.pages) for node in seen)
        spare_bytes -= num_pages * spec.slot_bytes(Kind.PAGE) + (num_states + 2) * spec.state_bytes
        return spare_bytes / spec.kv_bytes_per_token

    def held_by_transfers(self, name: TierName, budget_bytes: int) -> bool:
        """Whether transfers may keep a tier from shrinking to `budget_bytes`."""
        if not any(pending.holder.name == name for pending in self.transfers.in_flight.values()):
            return False
        if name != "device":
            return self.lower[name].used_bytes > budget_bytes
        return not self.memory.holds_active(budget_bytes)

    def check_resize(self, name: TierName, budget_bytes: int) -> None:
        if name == "device":
            if not self.memory.holds_active(budget_bytes):
                raise too_small(budget_bytes, self.memory.least_budget(self.memory.holds_active))
        elif name not in self.lower:
            raise ConfigError("There is no disk tier to resize: start with --disk-cache DIR.")

    def resize(self, name: TierName, budget_bytes: int) -> None:
        self.check_resize(name, budget_bytes)
        if name == "device":
            self.device.resize(budget_bytes)
        else:
            tier = self.lower[name]
            grows, tier.budget_bytes = budget_bytes > tier.budget_bytes, budget_bytes
            fits = tier.evict_until(lambda: tier.used_bytes <= budget_bytes)
            assert fits, "let the transfers that read from a tier end before shrinking it"
            self.ops.append(Resize(name, budget_bytes))
            if grows:
                self.transfers.fill(tier, self.device.best_first())
        self._fit_history()

    def restore(self, records: Iterable[Record]) -> None:
        disk = self.lower["disk"]
        # A fixed order, whatever the file system's, in which the longest count as the newest.
        for record in sorted(records, key=lambda one: len(one.tokens)):
            with self._tracker.passing(record.tokens, record.salt, Role.REPLY) as point:
                disk.add(point, record)
        disk.evict_until(lambda: disk.used_bytes <= disk.budget_bytes)

    def flush(self) -> None:
        if "disk" in self.lower:
            self.transfers.flush(self.lower["disk"], self.device.best_first(self.lower["host"]))

    def usage(self, active_bytes: int) -> dict[str, dict[str, int]]:
        def row(budget: int, active: int, kv: int, state: int, snapshots: int) -> dict[str, int]:
            return {
                "budget_bytes": budget,
                "active_bytes": active,
                "cached_bytes": kv + state - active,
                "kv_bytes": kv,
                "state_bytes": state,
                "snapshots": snapshots,
            }

        kv_bytes, state_bytes = self.memory.sizes.bytes_of(*(p.num_used for p in self.memory.pools))
        device = self.memory.budget_bytes, active_bytes, kv_bytes, state_bytes
        usage = {"device": row(*device, sum(len(tier.nodes) for tier in self.device.tiers))}
        usage |= dict.fromkeys(("host", "disk"), row(0, 0, 0, 0, 0))
        for name, tier in self.lower.items():
            used = tier.pages.num_bytes, tier.states.num_bytes
            usage[name] = row(tier.budget_bytes, 0, *used, len(tier.nodes))
        return usage

    def check(self, leased: tuple[list[Ints], list[Ints]]) -> None:
        on_device: tuple[list[Ints], list[Ints]] = [], []
        for tier in self.all:
            tier.check()
            nodes = list(tier.tree.nodes())
            pages = [node.pages for node in nodes]
            held = pages, [node.snapshot for node in nodes if node.snapshot is not None]
            transfers = self.transfers.in_flight.values()
            in_flight = [pending.held for pending in transfers if pending.holder is tier]
            for kind, own in enumerate(held):
                moving = [ids[kind] for ids in in_flight]
                if isinstance(tier, LowerTier):
                    counts = Counter(np.concatenate([np.zeros(0, int), *own, *moving]).tolist())
                    assert counts == (tier.pages, tier.states)[kind].holders
                    assert tier.used_bytes <= tier.budget_bytes
                else:
                    on_device[kind].extend(own)
                    leased[kind].extend(moving)
        for kind, pool in enumerate(self.memory.pools):
            pool.check(on_device[kind], leased[kind] + [ids[kind] for ids in self.exchange.held])
        self.memory.check()

    def _fit_history(self) -> None:
        budgets = (tier.budget_bytes for tier in self.lower.values())
        self._tracker.fit_to(max(self.memory.budget_bytes, *budgets))
