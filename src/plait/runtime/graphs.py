"""CUDA graphs of the decode step, one for each padded batch size."""

import bisect
import gc
from collections.abc import Callable
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.runtime.transfer import packed_size, upload

Arrays = dict[str, NDArray[Any]]


def graph_sizes(max_rows: int) -> list[int]:
    """Padding rows skip the cache and weights dominate small steps, so gaps can be wide."""
    sizes = [1, 2, 4, 8, *range(16, 129, 16), *range(160, max_rows, 32)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class DecodeGraphs:
    def __init__(
        self,
        max_rows: int,
        padding: Callable[[int], Arrays],
        forward: Callable[[dict[str, Tensor]], object],
        device: torch.device,
    ) -> None:
        """`padding(size)` gives the inputs of a step that has only padding rows."""
        self.sizes = graph_sizes(max_rows)
        self._device = device
        self._inputs = torch.empty(packed_size(padding(max_rows)), dtype=torch.int32, device=device)
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}
        # Collecting an old engine frees GPU memory, which would break a capture.
        gc.collect()
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(device)
        stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in its memory.
            for size in reversed(self.sizes):
                sent = upload(padding(size), device, self._inputs)
                forward(sent)  # Compiling and cuBLAS's set-up cannot happen during a capture.
                graph = self._graphs[size] = torch.cuda.CUDAGraph()
                graph.capture_begin(pool, capture_error_mode="thread_local")
                forward(sent)
                graph.capture_end()
        stream.synchronize()

    def size_for(self, num_rows: int) -> int:
        return self.sizes[bisect.bisect_left(self.sizes, num_rows)]

    def replay(self, size: int, arrays: Arrays) -> None:
        upload(arrays, self._device, self._inputs)
        self._graphs[size].replay()
