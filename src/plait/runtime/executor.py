"""Runs plans on one device."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.cache.ops import Op, TierName, Transferred
from plait.cache.pool import NO_IDS
from plait.cache.spec import Kind
from plait.engine.engine import PendingMasks, PendingResult
from plait.kernels.interface import Kernels
from plait.kernels.layout import Layout, plan_layout
from plait.layers.base import Step
from plait.models.decoder import Decoder
from plait.runtime.arena import Arena
from plait.runtime.graphs import DecodeGraphs
from plait.runtime.sampler import Sampler
from plait.runtime.scoring import score
from plait.runtime.stores.mover import Mover
from plait.runtime.transfer import download, upload
from plait.scheduler.plan import Logprobs, Plan, StepResult
from plait.scheduler.scheduler import Limits

# Decode attention aims for this many programs on each multiprocessor.
_PROGRAMS_PER_SM = 4


class LocalExecutor:
    """Everything is queued on one stream, which gives plans and their operations their order."""

    def __init__(self, decoder: Decoder, kernels: Kernels, arena: Arena, limits: Limits) -> None:
        self.decoder, self.arena = decoder, arena
        self.device = decoder.embedding.device
        self.graphs: DecodeGraphs | None = None
        self.mover = Mover(arena, self.device)
        self.reserve_bytes = 0
        """Free GPU memory that the cache must leave."""
        self._kernels = kernels
        self._stream = (
            torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        )
        # One row more than the scheduler has: padding reads and writes the sinks through it.
        self._padding_row = limits.num_rows
        shape = limits.num_rows + 1, arena.spec.pages_for(limits.max_seq_len)
        self._page_table = torch.zeros(shape, dtype=torch.int32, device=self.device)
        self.sampler = Sampler(kernels, limits.num_rows + 1, len(decoder.head), self.device)
        self._logits = decoder.head.new_empty(limits.num_rows, len(decoder.head))
        self._wanted_splits = self._count_splits()
        decoder.bind_cache(arena.arrays)

    def submit(self, plan: Plan, masks: PendingMasks | None = None) -> PendingResult:
        self.apply(plan.ops)
        with torch.inference_mode(), self._on_own_stream():
            return self._run(plan, masks)

    def apply(self, ops: list[Op]) -> None:
        if ops:
            with self._on_own_stream():
                for op in ops:
                    self.mover.apply(op)

    def poll(self, wait_seconds: float) -> list[Transferred]:
        return self.mover.poll(wait_seconds)

    def settle(self) -> None:
        self.mover.settle()

    def max_budget_bytes(self, tier: TierName) -> int:
        if tier != "device":
            return self.mover.max_budget_bytes(tier)
        if self.device.type == "cpu":
            return self.arena.max_budget_bytes
        free_bytes = torch.cuda.mem_get_info(self.device)[0]
        return max(0, self.arena.mapped_bytes + free_bytes - self.reserve_bytes)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        def padding(size: int) -> dict[str, NDArray[Any]]:
            return self._arrays(Plan.empty(), size)

        self.graphs = DecodeGraphs(self._padding_row, padding, self._forward, self.device)

    def close(self) -> None:
        self.mover.close()
        self.arena.close()
        self.graphs = None
        self.decoder.to_empty(device="meta")
        del self.sampler, self._logits
        if self._stream:
            torch.cuda.empty_cache()

    def _on_own_stream(self) -> AbstractContextManager[object]:
        """Whatever device and stream the caller has made current."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _run(self, plan: Plan, masks: PendingMasks | None) -> PendingResult:
        if plan.admissions:
            self.sampler.admit(plan.admissions)
        if plan.table_updates.size:
            rows, indices, slots = upload({"all": plan.table_updates}, self.device)["all"]
            self._page_table[rows, indices] = slots
        outputs, scores = [], []
        if self.graphs and plan.num_decodes == len(plan.rows) > 0:
            size = self.graphs.size_for(plan.num_decodes)
            self.graphs.replay(size, self._arrays(plan, size - plan.num_decodes))
        elif len(plan.rows):
            hidden = self._forward(upload(self._arrays(plan), self.device))
            scores = self._score(plan, hidden)
        if len(plan.sampled):
            logits, lengths = self._logits[: len(plan.sampled)], plan.starts + plan.counts
            outputs = self.sampler.sample(
                logits, plan.rows[plan.sampled], lengths[plan.sampled], masks() if masks else None
            )
        fetch, fetch_scores = (
            download(outputs, self.device),
            [download(own, self.device) for own in scores],
        )

        def result() -> StepResult:
            tokens, *logprobs = fetch() or [NO_IDS]
            scored = [Logprobs(*own()) for own in fetch_scores]
            return StepResult(tokens, Logprobs(*logprobs) if logprobs else None, scored)

        return result

    def _score(self, plan: Plan, hidden: Tensor) -> list[list[Tensor]]:
        scores, firsts = [], np.cumsum(plan.counts) - plan.counts
        for sequence, tokens, alternatives in plan.scorings:
            own = hidden[firsts[sequence] :][: len(tokens)]
            following = upload({"tokens": tokens}, self.device)["tokens"]
            # The warm-up measured the memory of this many rows of logits.
            scores.append(score(own, self.decoder.head, following, alternatives, len(self._logits)))
        return scores

    def _arrays(self, plan: Plan, padding: int = 0) -> dict[str, NDArray[Any]]:
        """What `_forward` reads. Only a plan of decodes alone may be padded."""

        def padded(array: NDArray[np.int32], fill: int) -> NDArray[np.int32]:
            return np.concatenate([array, np.full(padding, fill, np.int32)]) if padding else array

        rows, starts = padded(plan.rows, self._padding_row), padded(plan.starts, 0)
        num_decodes = plan.num_decodes + padding
        arrays = plan_layout(
            rows, starts, plan.counts, plan.snapshots, num_decodes, self._wanted_splits
        )
        arrays |= {"sources": padded(plan.sources, 0), "targets": padded(plan.targets, 0)}
        if len(plan.tokens):
            last_tokens = np.cumsum(plan.counts, dtype=np.int32) - 1
            arrays |= {"tokens": plan.tokens, "wanted": last_tokens[plan.sampled]}
        return arrays

    def _forward(self, sent: dict[str, Tensor]) -> Tensor:
        """Returns every token's hidden state, and leaves the sampled ones' logits in `_logits`."""
        fields = dict(sent)
        prefill_tokens, wanted = fields.pop("tokens", None), fields.pop("wanted", None)
        layout = Layout(self._page_table, len(sent["split_offsets"]) - 1, **fields)
        decode_rows = layout.rows[: layout.num_decodes]
        stopped = self.sampler.stopped.index_select(0, decode_rows)
        layout.targets[: layout.num_decodes].masked_fill_(stopped, 0)
        tokens = self.sampler.last_tokens.index_select(0, decode_rows)
        if prefill_tokens is not None:
            tokens = torch.cat([tokens, prefill_tokens])
        hidden = self.decoder(tokens, Step(self._kernels, layout))
        last = hidden if wanted is None else hidden.index_select(0, wanted)
        torch.mm(last, self.decoder.head.T, out=self._logits[: len(last)])
        return hidden

    def _count_splits(self) -> int:
        paged = [array for array in self.arena.spec.arrays if array.kind is Kind.PAGE]
        if self.device.type == "cpu" or not paged:
            return 8
        processors = torch.cuda.get_device_properties(self.device).multi_processor_count
        return max(1, _PROGRAMS_PER_SM * processors // paged[0].shape[0])
