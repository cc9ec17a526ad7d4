"""The chosen layers on a device, with random weights, inputs and cache contents."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from plait.bench.layers.cases import MAX_WIDTH, Case
from plait.bench.layers.leases import Slots, leased
from plait.bench.layers.part import Part
from plait.cache import CacheManager, Copy, Kind, Partition
from plait.cache.spec import Ints
from plait.kernels.interface import Kernels, StateLog
from plait.kernels.layout import Layout
from plait.kernels.planning import Splitting, plan_layout
from plait.layers.base import Step
from plait.layers.shards import DpGather, SingleRank
from plait.runtime.arena import Arena
from plait.runtime.domain_streams import DomainStreams
from plait.runtime.executor import attention_shape
from plait.runtime.loading import sparse_for
from plait.runtime.staging import upload
from plait.runtime.state_logs import StateLogs
from plait.weights.loader import load_dummy_weights

# Random layers make hidden states alike. Inputs this large keep tokens apart, and so their experts.
_INPUT_STD = 16.0
_FILL_ITEMS = 1 << 24

Forward = Callable[[Kernels], Tensor]


class _LoneDpGather(DpGather):
    """The first group's tokens, with `others` where the other groups' would arrive."""

    others: Tensor

    def gather(self, x: Tensor) -> Tensor:
        return torch.cat([x, self.others])


class LayerRunner:
    def __init__(self, part: Part, cache: CacheManager, arena: Arena, longest: int) -> None:
        self.decoder, self.device = part.design.decoder, arena.device
        self._cache, self._arena, self._settings = cache, arena, part.design.settings
        self._random = torch.Generator(self.device).manual_seed(1)
        self.decoder.allocate(self.device, longest)
        load_dummy_weights(self.decoder.weights(), self.device)
        self.decoder.bind_cache(arena.arrays)
        self._sparse = sparse_for(part.options, self.device)
        self._shape = attention_shape(self.decoder, 1 if self._sparse else MAX_WIDTH)
        topology = self._settings.topology
        self._domain_streams = None
        if topology.domains > 1 and self._shape:
            self._domain_streams = DomainStreams(
                arena, self._shape, topology.bound, topology.forced_batch
            )

    @contextmanager
    def staged(self, case: Case) -> Iterator[Forward]:
        """The step of `case`, to run any number of times."""
        with leased(self._cache, case) as slots:
            for op in self._cache.take_ops():
                assert isinstance(op, Copy | Partition)
                self._arena.apply(op)
            # Refill for each case: memory that has changed pools holds another dtype's bits.
            self._fill(Kind.PAGE, slots.pages)
            self._fill(Kind.STATE, slots.states)
            for array in StateLogs(self.decoder, self._arena, case.batch, case.width).arrays:
                array.uniform_(-0.1, 0, generator=self._random)
            layout = self._layout(case, slots)
            if case.decodes:
                layout.log_spans = self._log_spans(case)
            yield self._forward(case, layout)

    def close(self) -> None:
        if self._domain_streams:
            self._domain_streams.close()

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random, device=self.device)

    def _fill(self, kind: Kind, slots: Ints) -> None:
        ordered = np.sort(slots, axis=None)
        runs = np.split(ordered, np.flatnonzero(np.diff(ordered) != 1) + 1)
        for array in self._arena.spec.offsets(kind):
            pool = self._arena.arrays[array.name]
            step = max(1, _FILL_ITEMS // math.prod(pool.shape[1:]))
            for run in runs:
                for some in pool[int(run[0]) : int(run[-1]) + 1].split(step):
                    some.copy_(self._normal(*some.shape))

    def _log_spans(self, case: Case) -> Tensor:
        """The requests are spread evenly over the steps from one write of a state to the next."""
        width, rows = case.width, np.arange(case.batch)
        steps = StateLog.tokens_for(width) // width - 1
        counts = (1 + (rows + steps // 2) % steps) * width
        spans = np.stack([rows, 0 * rows, counts, counts == steps * width], 1)
        return upload({"": spans}, self.device)[""]

    def _layout(self, case: Case, slots: Slots) -> Layout:
        rows, width = np.arange(case.batch, dtype=np.int32), case.width
        starts, counts = np.full_like(rows, case.cached), np.full_like(rows, case.new)
        splitting = self._shape.splitting(self.device) if self._shape else Splitting(1)
        domain_streams = self._domain_streams if case.decodes else None
        if domain_streams and domain_streams.pays(starts + 1, slots.domains):
            splitting = domain_streams.splitting(slots.domains)
        else:
            domain_streams = None
        stepped, no_snapshots = case.batch * case.decodes, np.zeros((3, 0), np.int32)
        splitting = splitting._replace(longest_run=min(splitting.longest_run, width))
        arrays = plan_layout(rows, starts, counts, no_snapshots, stepped, splitting, width > 1)
        arrays |= {"sources": slots.states * bool(case.cached), "targets": slots.states}
        table, sent = upload({"": slots.pages}, self.device)[""], upload(arrays, self.device)
        return Layout(
            table,
            stepped * width,
            case.length,
            **sent,
            width=width,
            longest_run=splitting.longest_run,
            domain_streams=domain_streams,
        )

    def _forward(self, case: Case, layout: Layout) -> Forward:
        parallel, like = self._settings.parallel, self.decoder.embedding
        x = self._normal(case.num_tokens, self.decoder.stream_width).mul_(_INPUT_STD).to(like.dtype)
        vocab = self.decoder.vocab_size
        tokens = torch.randint(vocab, (len(x),), generator=self._random, device=self.device)
        dp_gather = None
        if parallel.dp > 1:
            dp_gather = _LoneDpGather(SingleRank(parallel.dp), [len(x)] * parallel.dp)
            dp_gather.others = self._normal((parallel.dp - 1) * len(x), like.shape[1]).to(x.dtype)

        def forward(kernels: Kernels) -> Tensor:
            comm = SingleRank(parallel.tp)
            step = Step(kernels, layout, self._sparse, comm, dp_gather, tokens)
            # The stack overwrites its input, and every run must route alike.
            return self.decoder.stack(x.clone(), step)

        return forward
