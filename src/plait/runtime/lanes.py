"""Where decode attention runs: across the whole device, or forked onto its domains."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from plait.cache.spec import CacheArray, Ints
from plait.kernels.layout import partial_rows
from plait.runtime.arena import Arena

# Decode attention aims for this many programs on each multiprocessor.
PROGRAMS_PER_SM = 4
_SPLITS_ON_A_CPU = 8

# Measured with `plait bench attention`: below either, the fork and join cost over 3% of a layer.
MIN_FORK_BATCH = 16
MIN_FORK_BYTES = 1 << 30
# The join waits for the busiest domain.
_MAX_IMBALANCE = 1.1


@dataclass(frozen=True)
class AttentionShape:
    kv_heads: int
    token_bytes: int
    """What one layer reads of each token."""
    result_floats: int
    """For all heads of one split: the result and its weight."""

    @classmethod
    def of(cls, heads: int, keys: CacheArray, values: CacheArray) -> "AttentionShape":
        kv_heads, size = values.shape
        return cls(kv_heads, keys.num_bytes + values.num_bytes, heads * (size + 1))


def wanted_splits(device: torch.device, shape: AttentionShape, processors: int = 0) -> int:
    if device.type == "cpu":
        return _SPLITS_ON_A_CPU
    processors = processors or torch.cuda.get_device_properties(device).multi_processor_count
    return max(1, PROGRAMS_PER_SM * processors // shape.kv_heads)


class DomainLanes:
    """For each domain, a stream on its multiprocessors and a workspace in its memory.

    On a CPU the domains take turns.
    """

    def __init__(
        self, arena: Arena, shape: AttentionShape, bound: bool, forced_batch: int | None = None
    ) -> None:
        """From `forced_batch` on, every step forks, whether or not that pays."""
        self.count, self.min_batch = arena.domains.count, forced_batch or MIN_FORK_BATCH
        self._forced, self._shape, self._green = bool(forced_batch), shape, None
        if arena.device.type == "cuda":
            from plait.runtime.cuda_domains import GreenStreams

            self._green = GreenStreams(arena.device, self.count, bound)
        processors = self._green.processors if self._green else 0
        self.wanted_splits = wanted_splits(arena.device, shape, processors)
        num_bytes = 4 * partial_rows(self.wanted_splits) * shape.result_floats
        self._workspaces = [
            arena.local(domain, num_bytes).view(torch.float32) for domain in range(self.count)
        ]

    def pays(self, lengths: Ints, domains: Ints) -> bool:
        """Whether to fork for decodes of these lengths."""
        if len(lengths) < self.min_batch or self._forced:
            return len(lengths) >= self.min_batch
        tokens = np.bincount(domains, lengths, self.count)
        long_enough = tokens.sum() * self._shape.token_bytes >= MIN_FORK_BYTES
        return bool(long_enough and tokens.max() <= _MAX_IMBALANCE * tokens.mean())

    def fork(self, work: Callable[[int, Tensor], object]) -> None:
        if self._green is None:
            for domain, workspace in enumerate(self._workspaces):
                work(domain, workspace)
            return
        main = torch.cuda.current_stream()
        ready = main.record_event()
        for domain, stream in enumerate(self._green.streams):
            stream.wait_event(ready)
            with torch.cuda.stream(stream):
                work(domain, self._workspaces[domain])
        for stream in self._green.streams:
            main.wait_stream(stream)

    def close(self) -> None:
        if self._green:
            self._green.close()
