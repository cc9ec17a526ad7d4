"""Products with weights: plain, gated, and block-scaled 8-bit."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.kernels.reference.pointwise import silu_gate


def dequantized(matrices: Matrices, dtype: torch.dtype) -> Tensor:
    values, scales = matrices
    if scales is None:
        return values.to(dtype)
    outputs, inputs = values.shape[-2:]
    scales = scales.repeat_interleave(matrices.outputs_per_scale, dim=-2)[..., :outputs, :]
    return (values.float() * scales.repeat_interleave(FP8_BLOCK, dim=-1)[..., :inputs]).to(dtype)


def fp8_linear(x: Tensor, matrix: Matrices) -> Tensor:
    return F.linear(x, dequantized(matrix, x.dtype))


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.T, out=out)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    return silu_gate(F.linear(x, weight))
