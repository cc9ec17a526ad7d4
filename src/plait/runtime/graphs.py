"""CUDA graphs of the decode step, for each padded batch size and width, forked and not."""

import bisect
import gc
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from plait.runtime.inputs import Inputs
from plait.runtime.passes import Pass, Phase, Workspace
from plait.runtime.transfer import packed_size, upload
from plait.scheduler.plan import Plan

Phases = dict[Phase, Callable[[], None]]


def graph_sizes(max_rows: int) -> list[int]:
    """Padding rows skip the cache and weights dominate small steps, so gaps can be wide."""
    sizes = [1, 2, 4, 8, *range(16, 129, 16), *range(160, max_rows, 32)]
    return [size for size in sizes if size < max_rows] + [max_rows]


class DecodeGraphs:
    """All share one pool of memory, so a step's phases must run with no other graph between."""

    def __init__(
        self,
        max_rows: dict[int, int],
        inputs: Inputs,
        workspace: Workspace,
        start_pass: Callable[[dict[str, Tensor], int], Pass],
    ) -> None:
        """`max_rows` is by width."""
        self.sizes = {width: graph_sizes(most) for width, most in max_rows.items()}
        self._inputs, self._device = inputs, workspace.logits.device
        blank = {
            (size, width, fork): inputs.of(replace(Plan.empty(), width=width), size, fork)
            for width, sizes in self.sizes.items()
            for size in sizes
            for fork in {False, bool(inputs.lanes and size >= inputs.lanes.min_batch)}
        }
        self._sent = workspace.page_table.new_empty(max(map(packed_size, blank.values())))
        self._graphs: dict[tuple[int, int, bool], Phases] = {}
        # Collecting an old engine frees GPU memory, which would break a capture.
        gc.collect()
        pool, stream = torch.cuda.graph_pool_handle(), torch.cuda.Stream(self._device)
        stream.wait_stream(torch.cuda.current_stream(self._device))
        with torch.cuda.stream(stream):
            # Largest first, so that the others fit in its memory.
            for shape in sorted(blank, key=lambda shape: -shape[0] * shape[1]):
                width, sent = shape[1], upload(blank[shape], self._device, self._sent)
                # Compiling and cuBLAS's set-up cannot happen during a capture.
                own = start_pass(sent, width)
                for phase in workspace.phases(width):
                    getattr(own, phase)()
                own, self._graphs[shape] = start_pass(sent, width), {}
                for phase in workspace.phases(width):
                    graph = torch.cuda.CUDAGraph()
                    graph.capture_begin(pool, capture_error_mode="thread_local")
                    getattr(own, phase)()
                    graph.capture_end()
                    self._graphs[shape][phase] = graph.replay
        stream.synchronize()

    def load(self, plan: Plan) -> Phases:
        sizes = self.sizes[plan.width]
        rows = max(plan.lockstep.tokens) // plan.width if plan.lockstep else plan.num_decodes
        size = sizes[bisect.bisect_left(sizes, rows)]
        fork = self._inputs.forks(plan)
        upload(self._inputs.of(plan, size - plan.num_decodes, fork), self._device, self._sent)
        return self._graphs[size, plan.width, fork]
