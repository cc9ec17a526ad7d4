"""Snapshots on their way between tiers, each with the KV that it needs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from plait.cache.boundaries import Boundaries
from plait.cache.device import Device
from plait.cache.ops import Op, Record, Transfer, Transferred
from plait.cache.policy.point import SPECULATIVE, Point, Role
from plait.cache.policy.tracker import ReuseTracker
from plait.cache.spec import CacheSpec, Ints
from plait.cache.tier import LowerTier, Tier

Ids = tuple[Ints, Ints]
"""Page ids, and an array with one state id or none."""

# A write in flight pins its source. Past these amounts, writes wait in a queue and pin nothing,
# so a slow tier may miss snapshots but cannot pin all of the tier above it.
_MAX_WRITING_BYTES = {"host": 4 << 30, "disk": 512 << 20}
# Unlikely to be used after a restart, so they wear the disk only at shutdown.
_NOT_FOR_DISK = SPECULATIVE | {Role.REPEAT, Role.REWRITTEN_REPLY}


@dataclass(eq=False, slots=True)
class PendingTransfer:
    """A transfer that has not reported back."""

    tier: LowerTier
    """The lower of its two tiers."""
    holder: Tier
    """The upper tier, in which `held` cannot be freed."""
    held: Ids
    tokens: Ints
    salt: str
    writing_bytes: int | None
    """None for a load."""
    done: bool = False


class TierTransfers:
    """Writes each snapshot through to the lower tiers at once, so that eviction takes no copy.

    A lower tier lists a snapshot from the moment its write is issued: a read of it queues behind
    that write, and fails if the write did.
    """

    def __init__(
        self,
        spec: CacheSpec,
        device: Device,
        lower: list[LowerTier],
        tracker: ReuseTracker,
        ops: list[Op],
        ids: Iterator[int],
    ) -> None:
        self._spec, self._memory, self._devices = spec, device.memory, device.tiers
        self._lower = lower
        self._tracker, self._ops, self._ids = tracker, ops, ids
        self.in_flight: dict[int, PendingTransfer] = {}
        self._queues: dict[LowerTier, dict[Point, None]] = {tier: {} for tier in lower}
        self._writing_bytes = dict.fromkeys(lower, 0)
        self._flushed: set[Point] | None = None

    def offer(self, point: Point) -> None:
        for tier in self._lower:
            if tier.budget_bytes and not (tier.name == "disk" and point.role in _NOT_FOR_DISK):
                self._queues[tier][point] = None
        self._start_writes()

    def fill(self, tier: LowerTier, best_first: Iterable[Point]) -> None:
        """Queue writes of existing snapshots to a tier that has grown."""
        self._queues[tier] = dict.fromkeys(reversed(list(best_first))) | self._queues[tier]
        self._start_writes()

    def flush(self, tier: LowerTier, best_first: Iterable[Point]) -> None:
        self._flushed, self._queues[tier] = set(), {}
        self.fill(tier, best_first)

    def load_of(self, tokens: Ints, salt: str) -> PendingTransfer | None:
        loads = (t for t in self.in_flight.values() if t.writing_bytes is None and t.salt == salt)
        return next((pending for pending in loads if np.array_equal(pending.tokens, tokens)), None)

    def load(
        self,
        tier: LowerTier,
        into: Tier,
        tokens: Ints,
        salt: str,
        shared: Ints,
        keys: Ids,
        new: Ids,
    ) -> PendingTransfer:
        """Copy `keys` into `new`. Takes over the caller's hold on those and on `shared`."""
        pages, states = (
            np.stack([own[: len(ids)], pool.slot_of[ids]])
            for own, ids, pool in zip(keys, new, self._memory.pools, strict=True)
        )
        held = np.concatenate([shared, new[0]]), new[1]
        transfer = Transfer(next(self._ids), tier.name, "device", pages, states)
        return self._send(transfer, PendingTransfer(tier, into, held, tokens.copy(), salt, None))

    def finish(self, report: Transferred) -> None:
        pending = self.in_flight.pop(report.id)
        pending.done = True
        self._writing_bytes[pending.tier] -= pending.writing_bytes or 0
        if report.failed_keys:
            pending.tier.drop_damaged(pending.tokens, pending.salt, report.failed_keys)
        elif pending.writing_bytes is None:
            with self._tracker.passing(pending.tokens, pending.salt, Role.INNER) as point:
                pending.holder.publish(point, pending.tokens, pending.salt, *pending.held)
                self.offer(point)
        if isinstance(pending.holder, LowerTier):
            pending.holder.pages.drop(pending.held[0])
            pending.holder.states.drop(pending.held[1])
        else:
            self._memory.pages.unlease(pending.held[0])
            self._memory.states.unlease(pending.held[1])
        self._start_writes()

    def _send(self, transfer: Transfer, pending: PendingTransfer) -> PendingTransfer:
        self._ops.append(transfer)
        self.in_flight[transfer.id] = pending
        self._writing_bytes[pending.tier] += pending.writing_bytes or 0
        return pending

    def _start_writes(self) -> None:
        for level, tier in enumerate(self._lower):
            queue = self._queues[tier]
            most_bytes = _MAX_WRITING_BYTES[tier.name]
            if level:
                above_bytes = self._lower[0].budget_bytes or most_bytes * 2
                most_bytes = min(most_bytes, above_bytes // 2, self._memory.budget_bytes // 2)
            # Newest first: what has waited longest is the likeliest to be superseded by now.
            while queue and self._writing_bytes[tier] <= most_bytes:
                point, _ = queue.popitem()
                above = [*self._lower[:level], *self._devices]
                source = next((one for one in above if point in one.nodes), None)
                if point not in tier.nodes and source is not None:
                    self._write(point, source, tier)
                tier.touch(point)
                if self._flushed is not None:
                    self._flushed.add(point)
            if len(queue) > 2 * sum(len(one.nodes) for one in (*self._devices, *self._lower)):
                self._queues[tier] = {point: None for point in queue if point.copies}

    def _write(self, point: Point, source: Tier, target: LowerTier) -> None:
        node = source.nodes[point]
        assert node.snapshot is not None
        tokens, salt = node.prefix(), node.salt
        there = target.tree.match(tokens, salt, Boundaries(open_from=len(tokens)))
        shared = target.tree.pages_of(there.known_node, there.known_length)
        if there.known_length < len(tokens):
            shared = shared[: there.known_length // self._spec.page_size]
        pages = source.tree.pages_of(node, len(tokens))[len(shared) :]
        keys = target.new_keys(len(pages) + 1)
        record = Record(int(keys[0]), salt, tokens, np.concatenate([shared, keys[1:]]))
        new_bytes = len(pages) * target.page_bytes + target.snapshot_bytes(record)
        if len(shared) * target.page_bytes + new_bytes > target.budget_bytes:
            return
        target.pages.hold(shared)
        if self._make_room(target, point, new_bytes):
            target.add(point, record)
            held = pages, node.snapshot[: bool(self._spec.state_bytes)]
            places = self._hold(source, held)
            transfer = Transfer(
                next(self._ids),
                source.name,
                target.name,
                np.stack([places[0], keys[1:]]),
                np.stack([places[1], keys[: len(held[1])]]),
                record if target.name == "disk" else None,
            )
            self._send(transfer, PendingTransfer(target, source, held, tokens, salt, new_bytes))
        target.pages.drop(shared)

    def _make_room(self, tier: LowerTier, point: Point, new_bytes: int) -> bool:
        # A paused request is sure to come back.
        optional = self._flushed is not None or point.role is not Role.CONFIGURED
        held_bytes = sum(
            one.writing_bytes or 0 for one in self.in_flight.values() if one.holder is tier
        )
        if held_bytes and held_bytes + new_bytes > tier.budget_bytes:
            return False
        while tier.used_bytes + new_bytes > tier.budget_bytes:
            if not tier.nodes:
                return False
            victim = tier.ranking.victim()
            # A flush goes best first, so it must not evict what it has already passed.
            if victim in (self._flushed or ()) or (optional and not tier.ranking.prefers(point)):
                return False
            tier.remove(victim)
        return True

    def _hold(self, source: Tier, ids: Ids) -> Ids:
        """Keep a write's source from being freed. Returns its places."""
        if isinstance(source, LowerTier):
            source.pages.hold(ids[0])
            source.states.hold(ids[1])
            return ids
        pages, states = self._memory.pools
        pages.lease(ids[0])
        states.lease(ids[1])
        return pages.slot_of[ids[0]], states.slot_of[ids[1]]
