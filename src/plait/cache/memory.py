"""One byte budget, shared by the page pool and the state pool."""

from plait.cache.ops import Copy, Op, Partition
from plait.cache.pool import Pool
from plait.cache.spec import CacheSpec, Kind

# Rounding each pool up to whole chunks then strands well under 1% of the budget.
_MIN_CHUNKS = 512
_MAX_CHUNK_BYTES = 64 << 20
# A pool that must grow takes up to this share of the budget extra, so it asks less often.
_SLACK_SHARE = 1 / 128


def choose_chunk_bytes(budget_bytes: int, granularity_bytes: int) -> int:
    chunk_bytes = granularity_bytes
    while chunk_bytes < _MAX_CHUNK_BYTES and 2 * chunk_bytes * _MIN_CHUNKS <= budget_bytes:
        chunk_bytes *= 2
    return chunk_bytes


class Memory:
    """Divides a budget of equal chunks between two pools, and moves the divide on demand.

    Each pool is one dense run of slots. The pool that gives way copies its highest slots into
    its holes, so whether something fits depends only on counts, never on fragmentation.
    """

    def __init__(self, spec: CacheSpec, budget_bytes: int, chunk_bytes: int, ops: list[Op]) -> None:
        self.chunk_bytes = chunk_bytes
        self.budget_bytes = budget_bytes
        self.pools = self.pages, self.states = (
            Pool(spec.slot_bytes(Kind.PAGE)),
            Pool(spec.slot_bytes(Kind.STATE)),
        )
        self._ops = ops
        self.page_moves = 0
        """Goes up whenever a page changes slot, which outdates page tables."""
        self._partition(self.total_chunks // 2 if self.states.slot_bytes else self.total_chunks)

    @property
    def total_chunks(self) -> int:
        return self.budget_bytes // self.chunk_bytes

    @property
    def active_bytes(self) -> int:
        return sum(pool.num_active * pool.slot_bytes for pool in self.pools)

    @property
    def used_bytes(self) -> int:
        return sum(pool.num_used * pool.slot_bytes for pool in self.pools)

    def bytes_for(self, num_pages: int, num_states: int) -> int:
        """The smallest budget that holds this many slots."""
        chunks = self._chunks(self.pages, num_pages) + self._chunks(self.states, num_states)
        return chunks * self.chunk_bytes

    def fits_beside_active(self, num_pages: int, num_states: int) -> bool:
        """Whether this many more slots would fit once everything idle was evicted."""
        pages, states = self.pages.num_active + num_pages, self.states.num_active + num_states
        return self.bytes_for(pages, states) <= self.budget_bytes

    def make_room(self, num_pages: int, num_states: int) -> bool:
        """Have this many free slots in the pools, if that takes no eviction."""
        pages, states = self.pages.num_used + num_pages, self.states.num_used + num_states
        if pages <= self.pages.capacity and states <= self.states.capacity:
            return True
        spare = (self.budget_bytes - self.bytes_for(pages, states)) // self.chunk_bytes
        if spare < 0:
            return False
        extra = min(spare // 2, int(self.total_chunks * _SLACK_SHARE))
        page_chunks = self._chunks(self.pages, pages)
        self._partition(page_chunks + (extra if pages > self.pages.capacity else spare - extra))
        return True

    def resize(self, budget_bytes: int) -> None:
        """Everything in use must already fit."""
        self.budget_bytes = budget_bytes
        least = self._chunks(self.pages, self.pages.num_used)
        most = self.total_chunks - self._chunks(self.states, self.states.num_used)
        assert least <= most
        self._partition((least + most) // 2)

    def _chunks(self, pool: Pool, num_slots: int) -> int:
        return -(-num_slots * pool.slot_bytes // self.chunk_bytes)

    def _partition(self, page_chunks: int) -> None:
        pool_chunks = page_chunks, self.total_chunks - page_chunks
        for kind, pool, chunks in zip(Kind, self.pools, pool_chunks, strict=True):
            if not pool.slot_bytes:
                continue
            capacity = chunks * self.chunk_bytes // pool.slot_bytes
            if capacity >= pool.capacity:
                pool.grow(capacity)
                continue
            sources, targets = pool.shrink(capacity)
            if len(sources):
                self._ops.append(Copy(kind, sources, targets, is_move=True))
                self.page_moves += kind is Kind.PAGE
        self._ops.append(Partition(self.total_chunks, pool_chunks))
