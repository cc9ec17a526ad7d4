"""Another engine on top of `plait.cache`, in numpy, with a toy model.

The model's KV is the token itself and its state a running checksum, so any fault in reuse
changes the reply. Run it with `python examples/own_engine.py`.
"""

import numpy as np

from plait.cache import CacheArray, CacheManager, CacheSpec, Copy, Kind

PAGE_SIZE, BUDGET_BYTES = 32, 16 << 10
SPEC = CacheSpec(
    (
        CacheArray("kv", Kind.PAGE, (1,), "float32"),
        CacheArray("checksum", Kind.STATE, (256,), "float32"),
    ),
    PAGE_SIZE,
)


class ToyEngine:
    def __init__(self, reuse: bool = True) -> None:
        self.cache = CacheManager(SPEC, BUDGET_BYTES, chunk_bytes=1024, reuse=reuse)
        # Each pool may come to fill the budget. A real engine reserves addresses, and backs only
        # the chunks that the latest `Partition` gives to that pool.
        self.pools = {
            kind: np.zeros((1 + BUDGET_BYTES // size, size // 4), np.float32)
            for kind in Kind
            for size in [SPEC.slot_bytes(kind)]
        }

    def generate(self, prompt: list[int], count: int) -> tuple[list[int], int]:
        """The reply, and how many prompt tokens came from the cache."""
        cache, tokens = self.cache, np.array(prompt, np.int32)
        lease = cache.open(tokens)
        if not cache.acquire(lease, tokens):
            cache.release(lease)
            raise MemoryError("the prompt does not fit")
        start = lease.hit_length
        for _ in range(count):
            if not cache.extend(lease, len(tokens)):
                break
            cache.reserve_snapshots(lease, start, len(tokens))
            for op in cache.take_ops():
                if isinstance(op, Copy):
                    self.pools[op.kind][op.targets] = self.pools[op.kind][op.sources]
            token = self._forward(lease, tokens, start)
            cache.commit(lease, tokens)
            start, tokens = len(tokens), np.append(tokens, np.int32(token))
        cache.release(lease, tokens[:start])
        return tokens[len(prompt) :].tolist(), lease.hit_length

    def _forward(self, lease, tokens, start: int) -> int:
        """Slots are looked up only now, because the operations may have moved them."""
        kv, states = self.pools[Kind.PAGE], self.pools[Kind.STATE]
        pages, state_slots = self.cache.page_slots(lease.pages), self.cache.state_slots
        source = lease.source if start == lease.hit_length else lease.state
        checksum = int(states[state_slots(source)[0], 0]) if len(source) else 0
        for position in range(start, len(tokens)):
            kv[pages[position // PAGE_SIZE], position % PAGE_SIZE] = tokens[position]
            checksum = (checksum * 31 + int(tokens[position])) % 65521
            if position + 1 in lease.snapshots:
                states[state_slots(lease.snapshots[position + 1]), 0] = checksum
        states[state_slots(lease.state), 0] = checksum
        return (checksum + int(kv[pages].ravel()[: len(tokens)].sum())) % 100


if __name__ == "__main__":
    engine, history = ToyEngine(), []
    for turn in range(1, 4):
        prompt = history + [turn] * 100
        reply, cached = engine.generate(prompt, 5)
        print(f"turn {turn}: {cached} of {len(prompt)} prompt tokens cached, reply {reply}")
        history = prompt + reply
