"""Routing, and the mixture of experts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import Choices, Matrices, Routing
from plait.kernels.reference.pointwise import silu_gate
from plait.kernels.reference.projection import dequantized


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
    scores = logits.float().softmax(-1) if bias is None else logits.float().sigmoid()
    ranks = scores if bias is None else scores + bias
    if routing.kept_groups < routing.groups:
        grouped = ranks.unflatten(1, (routing.groups, -1))
        kept = _best(grouped.topk(2).values.sum(-1), routing.kept_groups)
        dropped = torch.ones_like(grouped[..., 0], dtype=torch.bool).scatter_(1, kept, False)
        ranks = grouped.masked_fill(dropped[..., None], -torch.inf).flatten(1)
    experts = _best(ranks, routing.top_k)
    shares = scores.gather(1, experts)
    if routing.normalise:
        shares /= shares.sum(-1, keepdim=True) + 1e-20
    return Choices(experts.int(), shares * routing.scale)


def _best(ranks: Tensor, count: int) -> Tensor:
    """Unlike `topk`, this settles a tie: for the lower index."""
    return ranks.argsort(dim=-1, descending=True, stable=True)[:, :count]


def expert_mlp(x: Tensor, choices: Choices, up: Matrices, down: Matrices, hits: Tensor) -> Tensor:
    def project(inputs: Tensor, matrices: Matrices, expert: int) -> Tensor:
        values, scales = matrices
        own = Matrices(values[expert], None if scales is None else scales[expert])
        return F.linear(inputs, dequantized(own, x.dtype).flatten(0, 1))

    out, used = torch.zeros_like(x, dtype=torch.float32), choices.experts.unique()
    used = used[used < len(hits)]
    hits[used] += 1
    for expert in used.tolist():
        tokens, places = torch.where(choices.experts == expert)
        inner = project(x[tokens], up, expert)
        inner = silu_gate(inner) if up.values.shape[1] == 2 else inner.relu().square()
        update = project(inner, down, expert) * choices.shares[tokens, places, None]
        out.index_add_(0, tokens, update)
    return out.to(x.dtype)
