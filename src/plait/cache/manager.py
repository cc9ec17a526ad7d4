"""The one manager of KV pages and recurrent state."""

from dataclasses import dataclass, field

import numpy as np

from plait.cache.memory import Memory
from plait.cache.ops import Copy, Op
from plait.cache.policy import LruPolicy
from plait.cache.pool import NO_IDS
from plait.cache.spec import CacheSpec, Ints, Kind
from plait.cache.tree import Match, PrefixTree


@dataclass(eq=False, slots=True)
class Lease:
    """Everything that one sequence holds. States are arrays of one id, or of none."""

    salt: str
    hit_length: int
    """Tokens that came from the cache: computing starts here."""
    pages: Ints
    state: Ints
    """The live state, which every step writes."""
    source: Ints
    """The snapshot that the first step reads. With none, that step starts from zero."""
    room: int
    """Tokens that `pages` can hold."""
    snapshots: dict[int, Ints] = field(default_factory=dict)
    """States that steps are writing, by position. Nobody else can see them yet."""


class CacheManager:
    """Hands out leases within one byte budget, and keeps what they computed for reuse.

    A sequence goes `acquire`, then `extend`, `reserve_snapshot` and `commit` as it advances,
    then `release`. Before each step the caller runs `take_ops()` and only then looks up slots.
    """

    def __init__(
        self, spec: CacheSpec, budget_bytes: int, chunk_bytes: int, *, reuse: bool = True
    ) -> None:
        self.spec = spec
        self.reuse = reuse
        self.memory = Memory(spec, budget_bytes, chunk_bytes)
        self._pages, self._states = self.memory.pools
        self._tree = PrefixTree(spec.page_size, self._pages, self._states)
        self._policy = LruPolicy()
        self._leases: set[Lease] = set()
        self._states_each = int(spec.state_bytes > 0)

    def bytes_for(self, num_tokens: int) -> int:
        """The smallest budget in which one sequence can compute `num_tokens`."""
        return self.memory.bytes_for(self._pages_for(num_tokens), self._states_each)

    def max_tokens(self, limit: int) -> int:
        """The most tokens, up to `limit`, that one sequence can compute with the whole budget."""
        spare_bytes = self.memory.total_chunks * self.memory.chunk_bytes - self.bytes_for(0)
        if spare_bytes < 0:
            return 0
        if not self._pages.slot_bytes:
            return limit
        return min(limit, spare_bytes // self._pages.slot_bytes * self.spec.page_size)

    def match(self, tokens: Ints, salt: str = "") -> Match:
        """Where `tokens` could resume, leaving at least one to compute. Changes nothing."""
        return self._tree.match(tokens[:-1], salt)

    def acquire(
        self, match: Match, num_tokens: int, salt: str = "", *, spare_pages: int = 0
    ) -> Lease | None:
        """Resume from `match` with room for `num_tokens`, or change nothing and return None.

        `spare_pages` more must fit as well, but are not taken.
        """
        node = match.node
        found = self._tree.pages_of(node, match.length)
        source = node.snapshot if node is not None and node.snapshot is not None else NO_IDS
        num_whole = match.length // self.spec.page_size
        shared, partial = found[:num_whole], found[num_whole:]
        num_new = self._pages_for(num_tokens) - len(shared)
        if not self.memory.fits_beside_active(
            self._pages.count_idle(found) + num_new + spare_pages,
            self._states.count_idle(source) + self._states_each,
        ):
            return None
        if node is not None and node.snapshot is not None:
            self._policy.touch(node)
        self._pages.lease(found)
        self._states.lease(source)
        new, state = self._allocate(num_new, self._states_each)
        if len(partial):
            # Another sequence may be writing the rest of this page.
            slot_of = self._pages.slot_of
            self.memory.ops.append(Copy(Kind.PAGE, slot_of[partial], slot_of[new[:1]]))
            self._pages.unlease(partial)
        room = self.spec.pages_for(num_tokens) * self.spec.page_size
        lease = Lease(salt, match.length, np.concatenate([shared, new]), state, source, room)
        self._leases.add(lease)
        return lease

    def extend(self, lease: Lease, num_tokens: int) -> bool:
        """Give `lease` room for `num_tokens` in all, or change nothing and return False."""
        num_new = self._pages_for(num_tokens) - len(lease.pages)
        if num_new > 0:
            if not self.memory.fits_beside_active(num_new, 0):
                return False
            lease.pages = np.concatenate([lease.pages, self._allocate(num_new, 0)[0]])
        lease.room = max(lease.room, self.spec.pages_for(num_tokens) * self.spec.page_size)
        return True

    def reserve_snapshot(self, lease: Lease, position: int) -> bool:
        """Find a slot for the state after `position` tokens. No room is never an error."""
        if not self.reuse or not self.memory.fits_beside_active(0, self._states_each):
            return False
        lease.snapshots[position] = self._allocate(0, self._states_each)[1]
        return True

    def commit(self, lease: Lease, tokens: Ints) -> None:
        """The steps that compute `tokens` have finished: publish the snapshots among them."""
        self._states.unlease(lease.source)
        lease.source = NO_IDS
        for position in sorted(lease.snapshots):
            if position <= len(tokens):
                state = lease.snapshots.pop(position)
                self._publish(lease, tokens[:position], state)
                self._states.unlease(state)

    def release(self, lease: Lease, tokens: Ints = NO_IDS) -> None:
        """Give up `lease`. If its live state is exactly that of `tokens`, pass them to keep it."""
        if self.reuse and len(tokens) > lease.hit_length:
            self._publish(lease, tokens, lease.state)
        self._leases.remove(lease)
        self._pages.unlease(lease.pages)
        for state in (lease.state, lease.source, *lease.snapshots.values()):
            self._states.unlease(state)

    def clear(self) -> None:
        """Drop everything that no lease holds."""
        while self._policy:
            self._evict()

    def emptied(self) -> "CacheManager":
        """A new manager for the same memory, to replace one that was interrupted in a call."""
        memory = self.memory
        return CacheManager(self.spec, memory.budget_bytes, memory.chunk_bytes, reuse=self.reuse)

    def take_ops(self) -> list[Op]:
        ops, self.memory.ops = self.memory.ops, []
        return ops

    def page_slots(self, pages: Ints) -> Ints:
        return self._pages.slot_of[pages]

    def state_slots(self, states: Ints) -> Ints:
        return self._states.slot_of[states]

    def usage(self) -> dict[str, dict[str, int]]:
        """Bytes by tier. Active bytes are held by a lease; cached bytes can be evicted."""
        memory = self.memory
        device = {
            "budget_bytes": memory.budget_bytes,
            "active_bytes": memory.active_bytes,
            "cached_bytes": memory.used_bytes - memory.active_bytes,
            "kv_bytes": self._pages.num_used * self._pages.slot_bytes,
            "state_bytes": self._states.num_used * self._states.slot_bytes,
            "snapshots": len(self._policy),
        }
        return {"device": device}

    def check(self) -> None:
        """Assert every invariant. Slow: for tests."""
        self._tree.check()
        nodes = list(self._tree.nodes())
        snapshots = [node.snapshot for node in nodes if node.snapshot is not None]
        assert len(snapshots) == len(self._policy)
        leased_states = [
            state
            for lease in self._leases
            for state in (lease.state, lease.source, *lease.snapshots.values())
        ]
        self._pages.check([node.pages for node in nodes], [lease.pages for lease in self._leases])
        self._states.check(snapshots, leased_states)
        capacity_bytes = self.memory.bytes_for(self._pages.capacity, self._states.capacity)
        assert capacity_bytes <= self.memory.budget_bytes

    def _pages_for(self, num_tokens: int) -> int:
        return self.spec.pages_for(num_tokens) if self._pages.slot_bytes else 0

    def _allocate(self, num_pages: int, num_states: int) -> tuple[Ints, Ints]:
        while not self.memory.make_room(num_pages, num_states):
            self._evict()
        pages = self._pages.allocate(num_pages) if num_pages else NO_IDS
        return pages, self._states.allocate(num_states) if num_states else NO_IDS

    def _evict(self) -> None:
        self._tree.remove_snapshot(self._policy.pop_victim())

    def _publish(self, lease: Lease, tokens: Ints, state: Ints) -> None:
        self._policy.touch(self._tree.insert(tokens, lease.salt, lease.pages, state))
