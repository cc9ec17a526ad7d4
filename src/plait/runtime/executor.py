"""Runs plans on one device."""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from plait.cache.ops import Op, TierName, Transferred, WriteBack
from plait.cache.pool import NO_IDS
from plait.config.settings import Settings
from plait.engine.engine import PendingMasks, PendingResult
from plait.kernels.interface import Kernels
from plait.kernels.planning import Splitting
from plait.layers.attention import Attention
from plait.layers.indexer import Indexer
from plait.layers.mla import LatentAttention
from plait.layers.sparse import Pruned, Rocket, Sparse
from plait.models.decoder import Decoder
from plait.runtime.arena import Arena
from plait.runtime.communicators import Communicators
from plait.runtime.domain_streams import AttentionShape, DomainStreams
from plait.runtime.drafters import CopyDrafter, Drafter, MtpDrafter
from plait.runtime.graphs import Phases, StepGraphs
from plait.runtime.images import ImageEncoder
from plait.runtime.inputs import Inputs
from plait.runtime.passes import Pass, Workspace
from plait.runtime.sampler import Decoding, Sampler
from plait.runtime.scoring import score
from plait.runtime.shapes import Shapes
from plait.runtime.staging import download, upload
from plait.runtime.state_logs import StateLogs
from plait.runtime.stores.transfers import TransferRunner
from plait.runtime.unified_memory import gpu_memory, is_unified
from plait.scheduler.plan import Logprobs, Masks, Plan, StepResult
from plait.sizes import ramps


class LocalExecutor:
    """Everything is queued on one stream, which gives plans and their operations their order."""

    def __init__(
        self,
        decoder: Decoder,
        kernels: Kernels,
        arena: Arena,
        settings: Settings,
        sparse: Sparse | None = None,
        comms: Communicators | None = None,
    ) -> None:
        self.comms = comms or Communicators()
        self.decoder, self.arena, self.sparse = decoder, arena, sparse
        self.device = decoder.embedding.device
        self.graphs: StepGraphs | None = None
        self.transfers = TransferRunner(arena, self.device)
        self.encoder = ImageEncoder(decoder.vision) if decoder.vision else None
        self.reserve_bytes = 0
        """Free GPU memory that the cache must leave."""
        self._stream = (
            torch.cuda.current_stream(self.device) if self.device.type == "cuda" else None
        )
        limits, spec = settings.limits, arena.spec
        self._max_seq_len = limits.max_seq_len
        self.max_rows, width, max_draws = {1: limits.num_rows}, 1, limits.num_rows
        """The largest batch for each mean width."""
        # One row more than the scheduler has: padding rows use it, and it points at slot 0.
        rows, table, drafters = limits.num_rows + 1, decoder.embedding, list[Drafter]()
        head, ahead = None, False
        if speculation := settings.speculation:
            self.max_rows |= speculation.max_rows(limits)
            width = speculation.width
            max_draws = max(max_draws, min(speculation.max_tokens(limits), limits.num_rows * width))
            head = MtpDrafter(decoder, rows) if decoder.mtp else None
            ahead = speculation.drafts_ahead(limits)
            drafters = [head, CopyDrafter()] if head and not ahead else [CopyDrafter()]
        longest = limits.max_seq_len + limits.extra_tokens(limits.max_seq_len, spec.page_size)
        vocab_size = decoder.vocab_size if decoder.is_last else 1
        may_lag = bool(speculation) and settings.depth > 1 and limits.stages == 1
        self.sampler = Sampler(
            kernels, rows, vocab_size, self.device, self.comms.tp, max_draws, may_lag=may_lag
        )
        # Sparse attention chooses for each token what it attends to.
        shape, topology = attention_shape(decoder, 1 if sparse else width), settings.topology
        self.domain_streams = None
        if topology.domains > 1 and shape:
            self.domain_streams = DomainStreams(arena, shape, topology.bound, topology.forced_batch)
        splits = shape.splitting(self.device) if shape else Splitting(1)
        hidden_size, step_tokens = decoder.stream_width, limits.max_batch_tokens
        decoder.bind_cache(arena.arrays)
        self._workspace = Workspace(
            decoder,
            kernels,
            self.sampler,
            drafters,
            head,
            ahead,
            StateLogs(decoder, arena, limits.num_rows, width),
            page_table=table.new_zeros(rows, spec.pages_for(longest), dtype=torch.int32),
            logits=table.new_empty(max_draws, vocab_size),
            guesses=table.new_zeros(rows, width, dtype=torch.int32),
            longest_run=splits.longest_run,
            domain_streams=self.domain_streams,
            comms=self.comms,
            stage_input=table.new_zeros(0 if decoder.is_first else step_tokens, hidden_size),
            stage_output=table.new_zeros(0 if decoder.is_last else step_tokens, hidden_size),
        )
        ahead_until = limits.max_seq_len if ahead else 0
        self._inputs = Inputs(
            limits.num_rows, splits, width, max_draws, self.domain_streams, ahead_until
        )
        # Sparse attention's work follows the longest context, which a graph cannot know. And a
        # pipeline passes on only real tokens, which padding would move.
        indexed = any(isinstance(module, Indexer) for module in decoder.modules())
        unsuited = sparse or indexed or self.comms.dp or self.comms.pp
        fork_batch = self.domain_streams.min_batch if self.domain_streams else None
        self._shapes = Shapes(limits, self.max_rows, fork_batch, prefills=not unsuited)

    def submit(self, plan: Plan, masks: PendingMasks | None = None) -> PendingResult:
        self.apply(plan.ops)
        # A caller's autocast would hand the kernels dtypes that they were not made for.
        own_dtypes = torch.autocast(self.device.type, enabled=False)
        began = time.monotonic()
        with torch.inference_mode(), own_dtypes, self._on_own_stream():
            result = self._run(plan, masks)
        seconds = time.monotonic() - began
        return result if self._stream else lambda: replace(result(), seconds=seconds)

    def apply(self, ops: list[Op]) -> None:
        if ops:
            with self._on_own_stream():
                for op in ops:
                    if isinstance(op, WriteBack):
                        self._workspace.logs.write_back(self._workspace.kernels, op)
                    else:
                        self.transfers.apply(op)

    def poll(self, wait_seconds: float) -> list[Transferred]:
        return self.transfers.poll(wait_seconds)

    def settle(self) -> None:
        self.transfers.settle()

    def max_budget_bytes(self, tier: TierName) -> int:
        if tier == "host" and is_unified(self.device):
            return self.transfers.host.num_bytes + max(0, self._spare_gpu_bytes())
        if tier != "device":
            return self.transfers.max_budget_bytes(tier, self.comms.on_machine)
        if self.device.type == "cpu":
            return self.arena.max_budget_bytes
        return max(0, self.arena.mapped_bytes + self._spare_gpu_bytes())

    def reserve(self, budget_bytes: int) -> bool:
        with self._on_own_stream():
            return self.arena.reserve(budget_bytes)

    @torch.inference_mode()
    def capture_graphs(self) -> None:
        start = partial(Pass, self._workspace, longest=self._max_seq_len, sparse=self.sparse)
        self.graphs = StepGraphs(self._shapes, self._inputs, self._workspace, start)

    def close(self) -> None:
        self.transfers.close()
        self.arena.close()
        self.graphs = self.encoder = None
        if self.domain_streams:
            self.domain_streams.close()
        self.decoder.release()
        del self.sampler, self._workspace
        if self._stream:
            torch.cuda.empty_cache()

    def _spare_gpu_bytes(self) -> int:
        """This rank's share of what is free, less its reserve. It may be negative."""
        return gpu_memory(self.device)[0] // self.comms.on_device - self.reserve_bytes

    def _on_own_stream(self) -> AbstractContextManager[object]:
        """Switch to the executor's device and stream, whichever the caller has made current."""
        return torch.cuda.stream(self._stream) if self._stream else nullcontext()

    def _run(self, plan: Plan, masks: PendingMasks | None) -> PendingResult:
        if plan.admissions:
            self._workspace.logs.admit(plan.admissions)
            if self.decoder.is_last:
                self.sampler.admit(plan.admissions)
        if plan.table_updates.size:
            rows, indices, slots = upload({"all": plan.table_updates}, self.device)["all"]
            self._workspace.page_table[rows, indices] = slots
        workspace, lockstep = self._workspace, plan.lockstep
        if not workspace.drafts_ahead:
            self._join_drafts(plan)
        result: PendingResult
        if len(plan.rows):
            result = self._step(plan, masks)
        else:
            result = partial(StepResult, NO_IDS)
            if lockstep:
                workspace.run_experts_only(self.decoder.stack, lockstep.tokens)
        if workspace.drafts_ahead:
            self._join_drafts(plan)
        return result

    def _join_drafts(self, plan: Plan) -> None:
        """Run the head's experts for other groups' drafts, in a step that has none itself."""
        if (lockstep := plan.lockstep) and plan.width == 1:
            passes = lockstep.drafting, lockstep.draft_passes
            self._workspace.run_experts_only(self.decoder.mtp, *passes)

    def _step(self, plan: Plan, masks: PendingMasks | None) -> PendingResult:
        workspace, decoder = self._workspace, self.decoder
        if plan.last_tokens is not None and not decoder.is_last:
            arrays = {"rows": plan.rows[: plan.num_decodes], "tokens": plan.last_tokens}
            sent = upload(arrays, self.device)
            self.sampler.last_tokens[sent["rows"]] = sent["tokens"]
        eager, phases = self._start(plan)
        guesses = self._draft(plan, phases) if plan.width > 1 else None
        drafts = None
        if masks and guesses is not None:
            drafts = download([guesses[:, 1:].contiguous()], self.device)
        self._forward(phases, int(plan.counts.sum()))
        if not decoder.is_last:
            return partial(StepResult, NO_IDS)
        scores = [download(own, self.device) for own in self._score(plan, eager)] if eager else []
        allowed = masks(drafts()[0] if drafts else None) if masks else None
        outputs = self._sample(plan, allowed, guesses) if len(plan.sampled) else []
        if guesses is not None:
            outputs.append(self.sampler.kept[: plan.num_decodes].clone())
        if unsampled := len(plan.rows) - len(plan.sampled):
            outputs.append(workspace.logits[plan.draws.sum() :][:unsampled].amax(1).float())
        # Download first, so that postprocessing runs while the next step is planned.
        fetch = download(outputs, self.device)
        if "postprocess" in phases:
            phases["postprocess"]()
        ahead = None
        if guesses is not None and workspace.drafts_ahead:
            ahead = download(
                [guesses[:, 1:].clone(memory_format=torch.contiguous_format)], self.device
            )

        def result() -> StepResult:
            found = _result(plan, fetch(), [Logprobs(*own()) for own in scores])
            return replace(found, next_drafts=ahead()[0]) if ahead else found

        return result

    def _forward(self, phases: Phases, num_tokens: int) -> None:
        if self.comms.pp and not self.decoder.is_first:
            self.comms.pp.receive_from_previous(self._workspace.stage_input[:num_tokens])
        phases["forward"]()
        if self.comms.pp and not self.decoder.is_last:
            self.comms.pp.send_to_next(self._workspace.stage_output[:num_tokens])

    def _start(self, plan: Plan) -> tuple[Pass | None, Phases]:
        if len(plan.sampled) < len(plan.rows):
            # A chunk that samples nothing gets logits too. If finite, it may be cached.
            plan = replace(plan, sampled=np.concatenate([plan.sampled, plan.unsampled]))
        if self.graphs and (phases := self.graphs.load(plan)):
            return None, phases
        arrays = self._inputs.of(plan)
        sent, sparse = upload(arrays, self.device), self.sparse
        lengths, ends = plan.starts + plan.counts, np.cumsum(plan.counts)
        if isinstance(sparse, Rocket):
            pruned = [
                Pruned(int(plan.rows[at]), int(lengths[at]), int(ends[at])) for at in plan.pruned
            ]
            sparse = replace(sparse, pruned=pruned)
        longest = int(lengths.max())
        if self._inputs.ahead_until:
            longest = min(longest + plan.width - 1, self._max_seq_len)
        own = Pass(self._workspace, sent, longest, sparse, plan.lockstep)
        if plan.spans and self.encoder:
            own.embeddings = self.encoder.embed(plan)
        return own, own.phases()

    def _draft(self, plan: Plan, phases: Phases) -> Tensor:
        guesses = self._workspace.guesses[: plan.num_decodes]
        phases["draft"]()
        self.comms.tp.broadcast(guesses, 0)
        return guesses

    def _sample(self, plan: Plan, masks: Masks | None, guesses: Tensor | None) -> list[Tensor]:
        rows, positions = plan.rows[plan.sampled], (plan.starts + plan.counts)[plan.sampled]
        if guesses is not None:
            draws = plan.draws
            rows, positions = (
                rows.repeat(draws),
                (positions - draws + 1).repeat(draws) + ramps(draws),
            )
        decodes = slice(plan.num_decodes)
        decoding = Decoding(plan.starts[decodes], plan.counts[decodes], plan.max_lag, guesses)
        logits = self._workspace.logits[: len(rows)]
        return self.sampler.sample(logits, rows, positions, masks, decoding)

    def _score(self, plan: Plan, eager: Pass) -> list[list[Tensor]]:
        scores, firsts = [], np.cumsum(plan.counts) - plan.counts
        for sequence, tokens, alternatives in plan.scorings:
            own = eager.hidden[firsts[sequence] :][: len(tokens)]
            following = upload({"tokens": tokens}, self.device)["tokens"]
            # The warm-up measured the memory of this many rows of logits.
            scores.append(score(own, eager.logits, following, alternatives, self.max_rows[1]))
        return scores


def _result(plan: Plan, outputs: list[NDArray[Any]], scores: list[Logprobs]) -> StepResult:
    not_finite = [
        np.array([one.sequence])
        for one, found in zip(plan.scorings, scores, strict=True)
        if np.isnan(found.chosen).any()
    ]
    if len(plan.sampled) < len(plan.rows):
        not_finite.append(plan.unsampled[~(outputs.pop() < np.inf)])
    kept = None
    if plan.width > 1:
        kept = np.ones(len(plan.sampled), np.int32)
        kept[: plan.num_decodes] = outputs.pop()
    (tokens, flags), *logprobs = outputs or [np.zeros((2, 0), np.int32)]
    if flags.any():
        draws = plan.draws
        counted = ramps(draws) < (1 if kept is None else kept.repeat(draws))
        not_finite.append(plan.sampled.repeat(draws)[counted & (flags != 0)])
    failed = np.unique(np.concatenate(not_finite)).tolist() if not_finite else []
    return StepResult(tokens, Logprobs(*logprobs) if logprobs else None, scores, kept, failed)


def attention_shape(decoder: Decoder, width: int = 1) -> AttentionShape | None:
    for layer in decoder.modules():
        if isinstance(layer, Attention | LatentAttention):
            keys, values, *_ = layer.cache_arrays()
            heads = layer.heads if isinstance(layer, Attention) else layer.shape.heads
            return AttentionShape.of(heads, keys, values, isinstance(layer, LatentAttention), width)
    return None
