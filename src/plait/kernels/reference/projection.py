"""Products with weights: plain, gated, and block-scaled 8-bit."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.kernels.reference.pointwise import silu_gate

_HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# A call to oneDNN takes longer to set up than a product with fewer weights takes to run.
_MIN_ONEDNN_WEIGHTS = 1 << 18
_FEW_TOKENS = 64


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
    if not _suits_onednn(x, weight):
        return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.T, out=out)
    product = _onednn_product(x, weight)
    if out is not None:
        return out.copy_(product)
    return product.contiguous() if bias is None else product.contiguous().add_(bias)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    return silu_gate(linear(x, weight))


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """torch gives float32 to MKL, which on AMD's processors has as little as half the speed."""
    large = weight.numel() >= _MIN_ONEDNN_WEIGHTS and x.numel() > 0
    return _HAS_ONEDNN and large and x.is_cpu and x.dtype == torch.float32


def _onednn_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`. oneDNN repacks its second operand, so a few tokens go there instead."""
    product = torch.ops.mkldnn._linear_pointwise.default
    if x.shape[0] <= _FEW_TOKENS:
        return product(weight, x.contiguous(), None, "none", [], "").T
    return product(x, weight, None, "none", [], "")
