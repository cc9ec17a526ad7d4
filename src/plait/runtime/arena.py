"""The device tier's memory: one fixed virtual range for each pool.

A slot is at `base + size * slot` for the engine's whole life, so captured graphs stay valid
however memory moves. Slot 0, the sink, sits just below the budgeted part of its range.
"""

import mmap
from typing import Protocol

import torch
from torch import Tensor

from plait.cache.ops import Copy, Partition
from plait.cache.spec import CacheSpec, Kind


class Backing(Protocol):
    """Physical memory behind the two ranges."""

    ranges: list[Tensor]
    """Bytes: the sink's part, then room for the largest budget."""

    def partition(self, op: Partition, chunk_bytes: int) -> None: ...

    def close(self) -> None: ...


class HostBacking:
    """Anonymous mappings, which take RAM only where they are written."""

    granularity_bytes = mmap.PAGESIZE

    def __init__(self, sink_bytes: list[int], max_budget_bytes: int) -> None:
        self._sink_bytes = sink_bytes
        self._maps = [
            mmap.mmap(-1, sink + max_budget_bytes, flags=mmap.MAP_PRIVATE) for sink in sink_bytes
        ]
        self._pool_bytes = [0, 0]
        self.ranges = [torch.frombuffer(mapping, dtype=torch.uint8) for mapping in self._maps]

    def partition(self, op: Partition, chunk_bytes: int) -> None:
        for kind in Kind:
            pool_bytes = op.pool_chunks[kind] * chunk_bytes
            lost_bytes = self._pool_bytes[kind] - pool_bytes
            if lost_bytes > 0:
                start = self._sink_bytes[kind] + pool_bytes
                self._maps[kind].madvise(mmap.MADV_DONTNEED, start, lost_bytes)
            self._pool_bytes[kind] = pool_bytes

    def close(self) -> None:
        for mapping in self._maps:
            mapping.madvise(mmap.MADV_DONTNEED)


def granularity_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return HostBacking.granularity_bytes
    from plait.runtime.cuda_memory import CudaBacking

    return CudaBacking.granularity_bytes(device)


class Arena:
    """Views of the pools, and the execution of cache operations on them."""

    def __init__(self, spec: CacheSpec, device: torch.device, max_budget_bytes: int) -> None:
        self.spec, self.max_budget_bytes, self.mapped_bytes = spec, max_budget_bytes, 0
        self.chunk_bytes = unit = granularity_bytes(device)
        """Set this before the first `Partition`."""
        sink_bytes = [-(-max(spec.slot_bytes(kind), 1) // unit) * unit for kind in Kind]
        max_budget_bytes = -(-max_budget_bytes // unit) * unit
        self._backing: Backing
        if device.type == "cpu":
            self._backing = HostBacking(sink_bytes, max_budget_bytes)
        else:
            from plait.runtime.cuda_memory import CudaBacking

            self._backing = CudaBacking(sink_bytes, max_budget_bytes, device)
        self.slots: dict[Kind, Tensor] = {}
        """[slots, bytes], for each kind that the model has."""
        self.arrays: dict[str, Tensor] = {}
        for kind, memory, sink in zip(Kind, self._backing.ranges, sink_bytes, strict=True):
            slot_bytes = spec.slot_bytes(kind)
            if slot_bytes:
                count = 1 + max_budget_bytes // slot_bytes
                self.slots[kind] = memory[sink - slot_bytes :][: count * slot_bytes].view(count, -1)
                self._view_arrays(kind)

    def apply(self, op: Copy | Partition) -> None:
        if isinstance(op, Copy):
            slots = self.slots[op.kind]
            for source, target in zip(op.sources.tolist(), op.targets.tolist(), strict=True):
                slots[target].copy_(slots[source])
        else:
            self._backing.partition(op, self.chunk_bytes)
            self.mapped_bytes = op.total_chunks * self.chunk_bytes

    def close(self) -> None:
        self._backing.close()

    def _view_arrays(self, kind: Kind) -> None:
        tokens = (self.spec.page_size,) if kind is Kind.PAGE else ()
        for array, offset in self.spec.offsets(kind).items():
            own = self.slots[kind][:, offset:][:, : array.num_bytes * (tokens or (1,))[0]]
            typed = own.view(getattr(torch, array.dtype))
            self.arrays[array.name] = typed.unflatten(1, (*tokens, *array.shape))
