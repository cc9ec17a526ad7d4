"""Where drafts come from. A wrong draft costs time, and can never change a reply."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from plait.layers.base import Step
from plait.models.decoder import Decoder


class Drafting(NamedTuple):
    """The decodes of one step."""

    guesses: Tensor
    """[decodes, width]: each row's last token, and then its drafts."""
    rows: Tensor
    lags: Tensor | None
    """How far each row is behind the place that the plan gives it."""
    copies: Tensor
    """As in the plan."""
    step_at: Callable[[int], Step]
    """A step with one token for each row, at the position before that of a column of `guesses`."""


class Drafter(Protocol):
    """It runs inside CUDA graphs."""

    def draft(self, drafting: Drafting) -> None:
        """Write drafts into `guesses`, over those of earlier drafters."""


class MtpDrafter:
    """The checkpoint's multi-token-prediction head."""

    def __init__(self, decoder: Decoder, num_rows: int) -> None:
        self._decoder, table = decoder, decoder.embedding
        self._hidden = table.new_zeros(num_rows, decoder.stream_width)
        """For each row, the model's output at its latest token."""
        self._zeros = table.new_zeros(num_rows, 2, dtype=torch.int32)

    def draft(self, drafting: Drafting) -> None:
        guesses, keys = drafting.guesses, self._zeros[: len(drafting.rows)]
        hidden = self._hidden.index_select(0, drafting.rows)
        greedy = keys.view(torch.float32).flatten()[: len(keys)]
        for index in range(guesses.shape[1] - 1):
            step = drafting.step_at(index)
            hidden = self._decoder.mtp_forward(guesses[:, index], hidden, step)
            logits = self._decoder.draft_logits(hidden, step)
            guesses[:, index + 1] = step.kernels.pick_tokens(logits, greedy, greedy, keys)[0]

    def follow(
        self, hidden: Tensor, following: Tensor, rows: Tensor, ends: Tensor | None, step: Step
    ) -> None:
        """Take in a step that has run: each token's `hidden` state, and the token `following` it.

        `ends` has the last token that counts for each of `rows`, unless each has just one.
        """
        self._decoder.mtp_store(following, hidden, step)
        last = hidden if ends is None else hidden.index_select(0, ends)
        self._hidden.index_copy_(0, rows.long(), last)


class CopyDrafter:
    """What the scheduler has found earlier in the row's text, if the row has kept to it since."""

    def draft(self, drafting: Drafting) -> None:
        guesses, copies = drafting.guesses, drafting.copies
        width = guesses.shape[1]
        own = copies[:, -width:]
        if drafting.lags is not None:
            places = torch.arange(width - 1, 2 * width - 1, device=copies.device)
            own = copies.gather(1, (places - drafting.lags[:, None]).clamp_(min=0))
        guesses.copy_(own.where(own[:, :1] == guesses[:, :1], guesses))
