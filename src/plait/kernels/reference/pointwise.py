"""Norms and gates."""

import torch
from torch import Tensor
from torch.nn import functional as F


def normalised(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    x = x.float()
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps) * gain


def rms_norm(x: Tensor, gain: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
    if update is not None:
        x += update
    return normalised(x, gain, eps).to(x.dtype)


def gated_rms_norm(
    x: Tensor, gate: Tensor, gain: Tensor, eps: float, gate_first: bool = False
) -> Tensor:
    gate = F.silu(gate.float())
    out = normalised(x * gate, gain, eps) if gate_first else normalised(x, gain, eps) * gate
    return out.to(x.dtype)


def silu_gate(x: Tensor) -> Tensor:
    gate, value = x.float().chunk(2, dim=-1)
    return (F.silu(gate) * value).to(x.dtype)
