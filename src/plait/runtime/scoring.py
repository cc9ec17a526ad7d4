"""Log-probabilities of given tokens: those just sampled, or a prompt's own."""

from collections.abc import Callable

import torch
from torch import Tensor


def logprobs_of(logits: Tensor, tokens: Tensor, alternatives: int) -> list[Tensor]:
    """The three arrays of a `Logprobs`."""
    logprobs = logits.log_softmax(dim=1, dtype=torch.float32)
    top, top_ids = logprobs.topk(min(alternatives, logits.shape[1]))
    return [logprobs.gather(1, tokens.long()[:, None])[:, 0], top_ids.int(), top]


def score(
    hidden: Tensor, logits: Callable[[Tensor], Tensor], tokens: Tensor, alternatives: int, rows: int
) -> list[Tensor]:
    """Takes `rows` tokens at a time: logits for a whole step would need gigabytes."""
    parts = [
        logprobs_of(logits(own), following, alternatives)
        for own, following in zip(hidden.split(rows), tokens.split(rows), strict=True)
    ]
    return [torch.cat(arrays) for arrays in zip(*parts, strict=True)]
