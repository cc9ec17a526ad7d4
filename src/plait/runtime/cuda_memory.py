"""GPU memory behind the pools, through the CUDA driver's virtual memory calls."""

import contextlib
from types import SimpleNamespace
from typing import Any

import torch
from cuda.bindings import driver

from plait.cache.ops import Partition
from plait.cache.spec import Kind
from plait.errors import EngineDeadError
from plait.sizes import format_size


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The CUDA driver answered {status.name}.")
    return values[0] if values else None


def _properties(device: torch.device) -> Any:
    properties = driver.CUmemAllocationProp()
    properties.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    properties.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    properties.location.id = device.index
    return properties


class CudaBacking:
    """Maps every chunk twice: in order under the pages, and in reverse under the states.

    The pools grow towards each other, and the cache never lets them meet. So moving memory
    between them takes no driver call and no wait; only a new budget changes the mappings.
    """

    def __init__(self, sink_bytes: list[int], max_budget_bytes: int, device: torch.device) -> None:
        self._device = device
        torch.cuda.synchronize(device)  # Makes torch's context current for the driver.
        self._properties = _properties(device)
        self._access = driver.CUmemAccessDesc()
        self._access.location.type = self._properties.location.type
        self._access.location.id = device.index
        self._access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        self._sink_bytes = sink_bytes
        self._sizes = [sink + max_budget_bytes for sink in sink_bytes]
        self._bases = [int(_checked(driver.cuMemAddressReserve(n, 0, 0, 0))) for n in self._sizes]
        self._chunks: list[Any] = []
        self._chunk_bytes = self._page_chunks = 0
        self._sinks = [self._create(size) for size in sink_bytes]
        self.ranges = []
        for base, size, sink, own in zip(
            self._bases, self._sizes, self._sinks, sink_bytes, strict=True
        ):
            self._map(base, own, [sink])
            interface = {"shape": (size,), "typestr": "|u1", "data": (base, False), "version": 3}
            view = SimpleNamespace(__cuda_array_interface__=interface)
            memory = torch.as_tensor(view, device=device)
            memory[:own].zero_()
            self.ranges.append(memory)

    @staticmethod
    def granularity_bytes(device: torch.device) -> int:
        torch.cuda.synchronize(device)
        minimum = driver.CUmemAllocationGranularity_flags.CU_MEM_ALLOC_GRANULARITY_MINIMUM
        return int(_checked(driver.cuMemGetAllocationGranularity(_properties(device), minimum)))

    def partition(self, op: Partition, chunk_bytes: int) -> None:
        if op.total_chunks != len(self._chunks):
            self._chunk_bytes = chunk_bytes
            # The pages end by the smaller of their two shares, and the states begin after it.
            self._resize(op.total_chunks, min(self._page_chunks, op.pool_chunks[Kind.PAGE]))
        self._page_chunks = op.pool_chunks[Kind.PAGE]

    def close(self) -> None:
        if not self._sinks:
            return
        # After a fault every call fails, and raising here would hide the fault itself.
        with contextlib.suppress(RuntimeError), torch.cuda.device(self._device):
            self._free_everything()
        self._sinks = []

    def _free_everything(self) -> None:
        self._resize(0, 0)
        for base, size, sink, own in zip(
            self._bases, self._sizes, self._sinks, self._sink_bytes, strict=True
        ):
            _checked(driver.cuMemUnmap(base, own))
            _checked(driver.cuMemRelease(sink))
            _checked(driver.cuMemAddressFree(base, size))

    def _resize(self, total_chunks: int, divide: int) -> None:
        """Add or remove chunks at index `divide`, where neither pool has anything."""
        torch.cuda.synchronize(self._device)
        chunks, size = self._chunks, self._chunk_bytes
        new: list[Any] = []
        try:
            while len(chunks) + len(new) < total_chunks:
                new.append(self._create(size))
        except RuntimeError as error:
            for handle in new:
                driver.cuMemRelease(handle)
            raise EngineDeadError(
                f"The GPU has no room for a cache of {format_size(total_chunks * size)}; another "
                f"process may have just taken it. Lower --cache-memory. {error}"
            ) from error
        starts = [base + sink for base, sink in zip(self._bases, self._sink_bytes, strict=True)]
        for start in starts:
            for index in range(len(chunks)):
                _checked(driver.cuMemUnmap(start + index * size, size))
        while len(chunks) > total_chunks:
            _checked(driver.cuMemRelease(chunks.pop(divide)))
        chunks[divide:divide] = new
        if chunks:
            self._map(starts[Kind.PAGE], size, chunks)
            self._map(starts[Kind.STATE], size, chunks[::-1])

    def _create(self, size: int) -> Any:
        return _checked(driver.cuMemCreate(size, self._properties, 0))

    def _map(self, start: int, size: int, handles: list[Any]) -> None:
        for index, handle in enumerate(handles):
            _checked(driver.cuMemMap(start + index * size, size, 0, handle, 0))
        _checked(driver.cuMemSetAccess(start, size * len(handles), [self._access], 1))
