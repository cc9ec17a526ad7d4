"""Products with weights: plain, gated, and block-scaled 8-bit."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.kernels.reference.pointwise import silu_gate

_X86_WITH_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    and hasattr(torch.ops.mkldnn, "_linear_pointwise")
)
# A call to oneDNN takes longer to set up than a product with fewer weights takes to run.
_MIN_WEIGHTS = 1 << 18
_FEW_TOKENS, _VERY_FEW_TOKENS = 64, 8
# With only AVX2, oneDNN takes half as long again over a weight that is stored by column.
_BY_COLUMN = torch.backends.cpu.get_cpu_capability() == "AVX512"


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
    if not (_avoids_mkl(weight) and x.numel()):
        return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.T, out=out)
    product = _product(x, weight)
    if out is not None:
        return out.copy_(product)
    return product.contiguous() if bias is None else product.contiguous().add_(bias)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    # The product may come transposed, and the gate halves what there is to turn back.
    product = _product(x, weight) if _avoids_mkl(weight) and x.numel() else F.linear(x, weight)
    return silu_gate(product).contiguous()


def laid_out(empty: Tensor) -> Tensor:
    """The memory of a weight that is yet to be filled, in the order that `linear` reads fastest."""
    return empty.view(empty.shape[::-1]).T if _BY_COLUMN and _avoids_mkl(empty) else empty


def _avoids_mkl(weight: Tensor) -> bool:
    """torch gives float32 to MKL, which on AMD's processors has as little as half the speed."""
    large = weight.numel() >= _MIN_WEIGHTS
    return _X86_WITH_ONEDNN and large and weight.is_cpu and weight.dtype == torch.float32


def _product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, by whichever routine reads `weight` where it lies."""
    onednn, by_row = torch.ops.mkldnn._linear_pointwise.default, weight.stride(1) == 1
    if by_row and x.shape[0] <= _VERY_FEW_TOKENS and not _BY_COLUMN:
        # One product this narrow would be left to one thread, but a batch is shared out.
        outputs, inputs = weight.shape
        count = math.gcd(outputs, 4 * torch.get_num_threads())
        return (
            torch.bmm(weight.view(count, -1, inputs), x.T.expand(count, -1, -1)).view(outputs, -1).T
        )
    if by_row and x.shape[0] <= _FEW_TOKENS:
        # oneDNN would repack rows that came as its second operand.
        return onednn(weight, x.contiguous(), None, "none", [], "").T
    if x.shape[0] > 1:
        return onednn(x, weight, None, "none", [], "")
    # One token's product is a weighted sum of columns, which a bag takes at the speed of memory.
    threads = torch.get_num_threads()
    columns, firsts = _bags(x.shape[1], threads)
    sums = torch.embedding_bag(weight.T, columns, firsts, per_sample_weights=x[0])[0]
    return sums if threads == 1 else sums.sum(0, keepdim=True)


@cache
def _bags(columns: int, count: int) -> tuple[Tensor, Tensor]:
    """Every column, and where each bag begins. Threads share out only whole bags."""
    return torch.arange(columns), torch.arange(count) * columns // count
