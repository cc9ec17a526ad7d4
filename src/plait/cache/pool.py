"""Reference-counted ids for pages or states, and the slot where each one lives."""

import numpy as np

from plait.cache.spec import Ints

NO_IDS: Ints = np.zeros(0, np.int32)


def _grown(array: Ints, size: int) -> Ints:
    return np.concatenate([array, np.zeros(size - len(array), array.dtype)])


class _FreeList:
    """A stack of integers. Recently freed ones come back first, while their memory is warm."""

    def __init__(self) -> None:
        # numpy converts any other integer type each time that it is used as an index.
        self._items: Ints = np.zeros(0, np.intp)
        self._size = 0

    def __len__(self) -> int:
        return self._size

    def push(self, items: Ints) -> None:
        end = self._size + len(items)
        if end > len(self._items):
            self._items = _grown(self._items, 2 * end)
        self._items[self._size : end] = items[::-1]
        self._size = end

    def pop(self, count: int) -> Ints:
        assert count <= self._size
        self._size -= count
        return self._items[self._size : self._size + count][::-1].copy()


class Pool:
    """Slots 1 to `capacity`, all of one size. Id 0 means "none", and maps to the sink, slot 0.

    Holders keep ids, which never change, so a slot can move without anyone being told.
    An id is active while a lease holds it, and free once nothing does.
    """

    def __init__(self, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self.capacity = 0
        self.num_used = 0
        self.num_active = 0
        self.slot_of: Ints = np.zeros(1, np.int32)
        self.holders: Ints = np.zeros(1, np.int32)
        self.leases: Ints = np.zeros(1, np.int32)
        self._id_in: Ints = np.zeros(1, np.intp)
        self._free_ids = _FreeList()
        self._free_slots = _FreeList()

    def allocate(self, count: int) -> Ints:
        """New ids, each held by one lease."""
        ids, slots = self._free_ids.pop(count), self._free_slots.pop(count)
        self.slot_of[ids], self._id_in[slots] = slots, ids
        self.holders[ids] = self.leases[ids] = 1
        self.num_used += count
        self.num_active += count
        return ids

    def hold(self, ids: Ints) -> None:
        if len(ids):
            self.holders[ids] += 1

    def drop(self, ids: Ints) -> None:
        if not len(ids):
            return
        left = self.holders[ids] = self.holders.take(ids) - 1
        freed = ids[left == 0]
        if len(freed):
            slots = self.slot_of[freed]
            self.slot_of[freed] = self._id_in[slots] = 0
            self._free_ids.push(freed)
            self._free_slots.push(slots)
            self.num_used -= len(freed)

    def lease(self, ids: Ints) -> None:
        if len(ids):
            self.num_active += self.count_idle(ids)
            self.leases[ids] += 1
            self.hold(ids)

    def unlease(self, ids: Ints) -> None:
        if len(ids):
            left = self.leases[ids] = self.leases.take(ids) - 1
            self.num_active -= len(ids) - int(np.count_nonzero(left))
            self.drop(ids)

    def count_idle(self, ids: Ints) -> int:
        return len(ids) - int(np.count_nonzero(self.leases[ids]))

    def grow(self, capacity: int) -> None:
        known = len(self.slot_of)
        if capacity >= known:
            size = max(capacity + 1, 2 * known)
            self.slot_of, self._id_in = _grown(self.slot_of, size), _grown(self._id_in, size)
            self.holders, self.leases = _grown(self.holders, size), _grown(self.leases, size)
            self._free_ids.push(np.arange(known, size, dtype=np.int32))
        self._free_slots.push(np.arange(self.capacity + 1, capacity + 1, dtype=np.int32))
        self.capacity = capacity

    def shrink(self, capacity: int) -> tuple[Ints, Ints]:
        """Empty the slots above `capacity` into free ones below. Returns the copies to make."""
        free = self._free_slots.pop(len(self._free_slots))
        self._free_slots.push(free[free <= capacity])
        above = np.flatnonzero(self._id_in[capacity + 1 : self.capacity + 1])
        sources = (above + capacity + 1).astype(np.int32)
        targets = self._free_slots.pop(len(sources))
        ids = self._id_in[sources]
        self.slot_of[ids], self._id_in[targets], self._id_in[sources] = targets, ids, 0
        self.capacity = capacity
        return sources, targets

    def check(self, held: list[Ints], leased: list[Ints]) -> None:
        """Assert that the counts are those of `held` (by trees) and `leased`, and no more."""

        def count(groups: list[Ints]) -> Ints:
            ids = np.concatenate([NO_IDS, *groups])
            return np.bincount(ids, minlength=len(self.holders)).astype(np.int32)

        assert np.array_equal(self.leases, count(leased)), "lease counts are off"
        assert np.array_equal(self.holders, count(held + leased)), "holder counts are off"
        used = np.flatnonzero(self.holders)
        slots = self.slot_of[used]
        assert self.num_active == np.count_nonzero(self.leases)
        assert self.num_used == len(used) == self.capacity - len(self._free_slots)
        assert np.all((slots >= 1) & (slots <= self.capacity)), "a slot is outside its pool"
        assert np.array_equal(self._id_in[slots], used), "two ids share a slot"
