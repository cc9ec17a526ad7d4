"""The model's work in one step, in phases that can each be a CUDA graph."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, cast

import torch
from torch import Tensor, nn

from plait.kernels.interface import Kernels
from plait.kernels.layout import Layout, Streams
from plait.layers.base import Step
from plait.layers.moe import Moe
from plait.layers.shards import DpGather
from plait.layers.sparse import Sparse
from plait.models.decoder import Decoder
from plait.runtime.communicators import Communicators
from plait.runtime.drafters import Drafter, Drafting, MtpDrafter
from plait.runtime.images import Embeddings
from plait.runtime.sampler import Sampler
from plait.runtime.state_logs import StateLogs
from plait.scheduler.plan import Lockstep

Phase = Literal["draft", "forward", "postprocess"]

_LAYOUT_ARRAYS = {field.name for field in fields(Layout)}


@dataclass(frozen=True)
class Workspace:
    """The buffers that outlive a step. CUDA graphs hold their addresses."""

    decoder: Decoder
    kernels: Kernels
    sampler: Sampler
    drafters: list[Drafter]
    """They guess before a step."""
    head: MtpDrafter | None
    """The one that follows the model."""
    drafts_ahead: bool
    """Whether it guesses after a step, for the next."""
    logs: StateLogs
    page_table: Tensor
    logits: Tensor
    guesses: Tensor
    """[decodes, width], in a step with drafts: each one's last token, and then its drafts."""
    longest_run: int
    domain_streams: Streams | None
    comms: Communicators
    stage_input: Tensor
    """In a pipeline, the hidden states received from the previous stage."""
    stage_output: Tensor

    def dp_gather(self, counts: list[int]) -> DpGather | None:
        return DpGather(self.comms.dp, counts) if self.comms.dp else None

    def run_experts_only(self, stack: nn.Module | None, counts: list[int], passes: int = 1) -> None:
        """Run this rank's experts in `stack` for other groups' tokens, having none itself."""
        step = Step(self.kernels, cast(Layout, None), None, dp_gather=self.dp_gather(counts))
        modules = stack.modules() if stack else ()
        for mixture in [one for one in modules if isinstance(one, Moe)] * passes:
            mixture.routed(self.decoder.embedding[:0], step)


class Pass:
    """One step through the model. `sent` holds the arrays of `Inputs`, on the device."""

    def __init__(
        self,
        workspace: Workspace,
        sent: dict[str, Tensor],
        longest: int,
        sparse: Sparse | None,
        lockstep: Lockstep | None = None,
    ) -> None:
        """Without `lockstep`, all data-parallel groups run steps of the same shape."""
        self._workspace, self._sent, self._rows = workspace, sent, sent["sequence_rows"]
        self.embeddings: Embeddings = []
        """Of the step's images."""
        self._has_drafts = "decode_offsets" in sent
        arrays: dict[str, Any] = {name: sent[name] for name in sent.keys() & _LAYOUT_ARRAYS}
        if self._has_drafts:
            arrays |= {"width": workspace.guesses.shape[1], "longest_run": workspace.longest_run}
        num_decodes = len(sent["owners" if self._has_drafts else "starts"])
        layout = Layout(workspace.page_table, num_decodes, longest, **arrays)
        if len(layout.splits) > 1:
            layout.domain_streams = workspace.domain_streams
        groups = workspace.comms.dp.size if workspace.comms.dp else 1
        tokens, rows = [len(layout.positions)] * groups, [len(sent.get("copies", ()))] * groups
        tokens, self._drafting = lockstep[:2] if lockstep else (tokens, rows)
        comm, dp_gather = workspace.comms.tp, workspace.dp_gather(tokens)
        self._step = Step(workspace.kernels, layout, sparse, comm, dp_gather)

    def phases(self) -> dict[Phase, Callable[[], None]]:
        """In order. Sampling comes after "forward"."""
        own, phases = self._workspace, dict[Phase, Callable[[], None]]()
        if self._has_drafts:
            phases["draft"] = self._draft
        phases["forward"] = self._forward
        if own.head:
            phases["postprocess"] = self._postprocess
        return phases

    def logits(self, hidden: Tensor, out: Tensor | None = None) -> Tensor:
        return self._workspace.decoder.logits(hidden, self._step, out)

    def _take_off_lags(self) -> Tensor | None:
        """The plan was made before the step in front of it came back, as if no draft would fail."""
        layout, starts = self._step.layout, self._sent["starts"]
        if not (self._workspace.sampler.may_lag and len(starts)):
            return None
        lags = self._workspace.sampler.lags(self._rows[: len(starts)], starts)
        by_token = lags.index_select(0, self._sent["owners"]) if self._has_drafts else lags
        for positions in (layout.positions, layout.text_positions):
            positions[: len(by_token)] -= by_token
        starts -= lags
        return lags

    def _draft(self) -> None:
        self._guess(self._workspace.drafters, self._take_off_lags())

    def _guess(self, drafters: list[Drafter], lags: Tensor | None) -> None:
        own, copies = self._workspace, self._sent["copies"]
        rows, guesses = self._rows[: len(copies)], own.guesses[: len(copies)]
        lags = None if lags is None else lags[: len(rows)]
        guesses[:, 0] = own.sampler.last_tokens.index_select(0, rows)
        for drafter in drafters:
            drafter.draft(
                Drafting(guesses, rows, lags, copies, partial(self._draft_step, rows, lags))
            )

    def _draft_step(self, rows: Tensor, lags: Tensor | None, index: int) -> Step:
        sent, layout = self._sent, self._step.layout
        positions, rotations_at = (
            sent[name] if lags is None else sent[name] - lags
            for name in (f"draft_positions_{index}", f"draft_rotations_at_{index}")
        )
        layout = replace(
            layout,
            num_decodes=len(rows),
            rows=rows,
            positions=positions,
            rotations_at=rotations_at,
            rotations=None,
            splits=sent["draft_splits"],
            merges=sent["draft_merges"],
            token_offsets=layout.token_offsets[:1],
            decode_offsets=None,
            width=1,
            run_lengths=None,
            longest_run=1,
        )
        dp_gather, sparse = self._workspace.dp_gather(self._drafting), self._step.sparse
        sparse = sparse and sparse.for_decodes()
        return self._step._replace(layout=layout, sparse=sparse, dp_gather=dp_gather)

    def _forward(self) -> None:
        """Leaves every token's `hidden` state, and the logits to sample from in the workspace."""
        own, layout, sent = self._workspace, self._step.layout, self._sent
        rows = self._rows[: layout.num_stepped]
        layout.targets[: len(rows)].masked_fill_(own.sampler.stopped.index_select(0, rows), 0)
        if self._has_drafts:
            tokens = own.guesses.view(-1).index_select(0, sent["guessed_at"])
        else:
            self._take_off_lags()
            tokens = own.sampler.last_tokens.index_select(0, rows)
        own.logs.open(own.kernels, rows, sent["starts"], layout)
        if layout.num_prefills:
            tokens = torch.cat([tokens, sent["tokens"]])
        decoder, count, self._step = own.decoder, len(tokens), self._step._replace(tokens=tokens)
        if "axis_offsets" in sent:
            layout.rotations = decoder.rope.three_axis(sent["axis_offsets"] + layout.text_positions)
            layout.rotations_at = torch.arange(count, dtype=torch.int32, device=tokens.device)
        if decoder.is_first:
            self.hidden = decoder(tokens, self._step, self.embeddings)
        else:
            # A copy, so that padding rows start from the same values in every step.
            self.hidden = decoder.stack(own.stage_input[:count].clone(), self._step)
        if not decoder.is_last:
            own.stage_output[:count] = self.hidden
            return
        last = self.hidden.index_select(0, sent["wanted"]) if layout.num_prefills else self.hidden
        self.logits(last, own.logits[: len(last)])

    def _postprocess(self) -> None:
        """Advance the head to the last accepted token."""
        own, layout, sent = self._workspace, self._step.layout, self._sent
        stepped, ends = layout.num_stepped, None
        if layout.decode_offsets is not None:
            # A padding row's count is left over from another step, and nothing reads its result.
            kept = own.sampler.kept[:stepped]
            ends = (layout.decode_offsets[:-1] + kept - 1).clamp_(0, layout.num_decodes - 1)
        following = own.sampler.picked[: layout.num_decodes]
        if layout.num_prefills:
            known, last = sent["next_tokens"], sent["prefill_ends"]
            after = own.sampler.last_tokens.index_select(0, self._rows[stepped:])
            following = torch.cat([following, sent["tokens"].roll(-1)])
            following.index_copy_(0, last.long(), after.where(known < 0, known))
            if ends is None:
                ends = torch.arange(stepped, dtype=last.dtype, device=last.device)
            ends = torch.cat([ends, last])
        assert own.head
        own.head.follow(self.hidden, following, self._rows, ends, self._step)
        if own.drafts_ahead and layout.decode_offsets is not None:
            self._guess([own.head], (layout.decode_offsets.diff() - kept).clamp_(min=0))
