"""One tier's index: a tree of what it holds, and the order of eviction."""

import secrets
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from plait.cache.boundaries import NOWHERE, Boundaries
from plait.cache.ops import Discard, Op, Record, TierName
from plait.cache.policy.point import Point
from plait.cache.policy.ranking import Ranking
from plait.cache.spec import CacheSpec, Ints, Kind
from plait.cache.tree import Node, PrefixTree, RefCounts

# What a file system adds to a file, at most: the unused end of its last block, and its name.
_FILE_BYTES = 4096 + 256


class Tier:
    def __init__(
        self, name: TierName, spec: CacheSpec, pages: RefCounts, states: RefCounts, ranking: Ranking
    ) -> None:
        self.name, self.ranking = name, ranking
        self.tree = PrefixTree(spec, pages, states)
        self.nodes: dict[Point, Node] = {}

    def publish(
        self,
        point: Point,
        tokens: Ints,
        salt: str,
        pages: Ints,
        state: Ints,
        boundaries: Boundaries = NOWHERE,
    ) -> None:
        if point not in self.nodes:
            # A lower tier's records name their pages, so its nodes must keep their pages.
            node = self.tree.insert(
                tokens, salt, pages, state, boundaries, adopt=self.name == "device"
            )
            # Only colliding hashes give one prefix a second point.
            if node.point is None:
                node.point, self.nodes[point] = point, node
                point.copies += 1
                point.was_stored = True
        self.touch(point)

    def touch(self, point: Point) -> None:
        if point in self.nodes:
            self.ranking.touch(point)

    def remove(self, point: Point) -> None:
        node = self.nodes.pop(point)
        node.point = None
        point.copies -= 1
        self.ranking.remove(point)
        self.tree.remove_snapshot(node)

    def remove_below(self, nodes: list[Node]) -> None:
        """Remove the snapshots that need the pages of any of `nodes`."""
        for node in [below for top in nodes for below in top.subtree()]:
            if node.point:
                self.remove(node.point)

    def evict_until(self, enough: Callable[[], bool]) -> bool:
        while not enough():
            if not self.nodes:
                return False
            self.remove(self.ranking.victim())
        return True

    def clear(self) -> None:
        for point in list(self.nodes):
            self.remove(point)

    def check(self) -> None:
        self.tree.check()
        snapshots = {node for node in self.tree.nodes() if node.snapshot is not None}
        assert snapshots == set(self.nodes.values())
        assert set(self.ranking.best_first()) == self.nodes.keys()


class Keys:
    """Reference counts of one kind of entry in a lower tier. A key is never used twice."""

    def __init__(self, tier: TierName, ops: list[Op]) -> None:
        self.holders: Counter[int] = Counter()
        self.num_bytes = 0
        self._sizes: dict[int, int] = {}
        self._tier, self._ops = tier, ops

    def add(self, keys: Ints, bytes_each: int) -> None:
        """Hold `keys`, and charge for those that are new."""
        new = {key: bytes_each for key in keys.tolist() if key not in self._sizes}
        self._sizes |= new
        self.num_bytes += len(new) * bytes_each
        self.hold(keys)

    def hold(self, ids: Ints) -> None:
        self.holders.update(ids.tolist())

    def drop(self, ids: Ints) -> None:
        freed = []
        for key in ids.tolist():
            self.holders[key] -= 1
            if not self.holders[key]:
                self.holders.pop(key)
                self.num_bytes -= self._sizes.pop(key)
                freed.append(key)
        if freed:
            self._ops.append(Discard(self._tier, freed))


class LowerTier(Tier):
    """Host memory or disk. Every snapshot here has a key, even for a model without state."""

    def __init__(
        self,
        name: TierName,
        spec: CacheSpec,
        ranks: Sequence[CacheSpec],
        budget_bytes: int,
        ranking: Ranking,
        ops: list[Op],
    ) -> None:
        """Each entry is charged what it takes on the rank where it is largest."""
        self.pages, self.states = Keys(name, ops), Keys(name, ops)
        super().__init__(name, spec, self.pages, self.states, ranking)
        self.budget_bytes = budget_bytes
        # Random, so that no file from another run can pass for one of this run's.
        self._next_key = secrets.randbits(62)
        self.page_bytes, self._state_bytes = (
            max(self._bytes_of(rank, kind) for rank in ranks) for kind in Kind
        )

    @property
    def used_bytes(self) -> int:
        return self.pages.num_bytes + self.states.num_bytes

    def snapshot_bytes(self, record: Record) -> int:
        described = record.tokens.size * 4 + record.pages.size * 8 + len(record.salt.encode())
        return self._state_bytes + (described + _FILE_BYTES) * (self.name == "disk")

    def new_keys(self, count: int) -> Ints:
        self._next_key += count
        return np.arange(self._next_key - count, self._next_key, dtype=np.int64)

    def add(self, point: Point, record: Record) -> None:
        key = np.array([record.key], np.int64)
        self.pages.add(record.pages, self.page_bytes)
        self.states.add(key, self.snapshot_bytes(record))
        self.publish(point, record.tokens, record.salt, record.pages, key)
        self.pages.drop(record.pages)
        self.states.drop(key)

    def drop_damaged(self, tokens: Ints, salt: str, keys: frozenset[int]) -> None:
        """Remove each snapshot that needs one of `keys`, which lie on the path of `tokens`."""
        nodes = self.tree.nodes_on(tokens, salt)
        self.remove_below([node for node in nodes if not keys.isdisjoint(node.pages.tolist())])
        for node in nodes:
            if node.point and node.snapshot is not None and int(node.snapshot[0]) in keys:
                self.remove(node.point)

    def _bytes_of(self, spec: CacheSpec, kind: Kind) -> int:
        if self.name == "disk":
            return spec.slot_bytes(kind) + _FILE_BYTES
        return spec.host_units_for(kind) * spec.host_unit_bytes
