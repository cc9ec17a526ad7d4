"""Projections: chooses the fastest product for each encoding and each count of tokens."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.gpu.device import current_gpu, has_gluon
from plait.kernels.gpu.long_gated import is_long, project_long
from plait.kernels.gpu.matmul import in_bands
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.pointwise import silu_gate
from plait.kernels.gpu.product import multiply, store_tile
from plait.kernels.gpu.quantize import as_input, cells_of, empty_quantized, empty_result
from plait.kernels.gpu.tiles import FEW_TOKENS, Tiles, for_projection
from plait.kernels.gpu.weights import form_of, load_tile, pointers_of, scale_rows
from plait.kernels.interface import FP8_BLOCK, Activations, Matrix, Quantized, unquantized

# Past this, widening the weights once for cuBLAS costs less than doing it for each tile.
_MAX_TOKENS_UNWIDENED = 512
# An output head would take gigabytes.
_MAX_WIDENED_OUTPUTS = 1 << 16
_MAX_TAIL_OUTPUTS = 512
# A small, deep matrix is split along its inputs, and cuBLAS adds many tokens' parts faster.
_MAX_SPLIT_TOKENS, _SMALL_BYTES, _DEEP_INPUTS = 32, 48 << 20, 2048


@triton.jit(do_not_specialize=["num_tokens"])
def _project(
    x, weights, bias, out, num_tokens,
    FORM: tl.constexpr, TILES: tl.constexpr, GATED: tl.constexpr, STRIDE: tl.constexpr,
):  # fmt: skip
    await_inputs()
    OUTPUTS: tl.constexpr = FORM.outputs // (1 + GATED)
    ACROSS: tl.constexpr = (OUTPUTS + TILES.outputs - 1) // TILES.outputs
    down, across = in_bands(tl.program_id(0), tl.cdiv(num_tokens, TILES.tokens), ACROSS)
    tokens = down.to(tl.int64) * TILES.tokens + tl.arange(0, TILES.tokens)
    first_row, live = across * TILES.outputs, tokens < num_tokens
    result, lower = multiply(x, tokens, live, weights, 0, first_row, FORM, TILES, GATED)
    let_next_start()
    if GATED:
        result *= tl.sigmoid(result) * lower
    if bias is not None:
        columns = first_row + tl.arange(0, TILES.outputs)[None, :]
        result += tl.load(bias + columns, columns < OUTPUTS)
    store_tile(out, result, tokens, live, first_row, OUTPUTS, STRIDE)


def project(
    x: Activations, matrix: Matrix, tiles: Tiles, out: Activations, bias: Tensor | None, gated: bool
) -> None:
    into = cells_of(out)
    tokens, outputs = into[0].shape
    _project[(triton.cdiv(tokens, tiles.tokens) * triton.cdiv(outputs, tiles.outputs),)](
        cells_of(x), pointers_of(matrix), bias, into, tokens, form_of(matrix), tiles, gated,
        into[0].stride(0), num_warps=tiles.warps, **early(),
    )  # fmt: skip


@triton.jit
def _widen(weights, out, FORM: tl.constexpr, ROWS: tl.constexpr, COUNT: tl.constexpr):
    rows, first = tl.program_id(1) * ROWS + tl.arange(0, ROWS), tl.program_id(0) * COUNT
    own, columns = tl.minimum(rows, FORM.outputs - 1), first + tl.arange(0, COUNT)[None, :]
    tile = load_tile(weights, 0, own, first, FORM, COUNT, True, out.dtype.element_ty)
    tile = scale_rows(tile, weights, 0, own[:, None], FORM)
    inside = (rows < FORM.outputs)[:, None] & (columns < FORM.inputs)
    tl.store(out + rows[:, None].to(tl.int64) * FORM.inputs + columns, tile, inside)


def _for_cublas(x: Activations, matrix: Matrix) -> Tensor | None:
    """The weights in the dtype of `x`, unless a product of ours is faster."""
    if isinstance(x, Quantized):
        return None
    if matrix.encoding == "dense":
        is_split = matrix.values.nbytes <= _SMALL_BYTES and matrix.shape[1] >= _DEEP_INPUTS
        is_slower = is_split and len(x) > _MAX_SPLIT_TOKENS
        return None if _suits_few_hopper(x, matrix) and not is_slower else matrix.values
    if len(x) <= _MAX_TOKENS_UNWIDENED or matrix.shape[0] > _MAX_WIDENED_OUTPUTS:
        return None
    wide, (outputs, inputs) = x.new_empty(matrix.shape), matrix.shape
    grid = triton.cdiv(inputs, FP8_BLOCK), triton.cdiv(outputs, 64)
    _widen[grid](pointers_of(matrix), wide, form_of(matrix), 64, FP8_BLOCK)
    return wide


def _suits_few_hopper(x: Activations, matrix: Matrix) -> bool:
    """Hopper's copies need rows that begin on a 16-byte edge."""
    (outputs, inputs), values = matrix.shape, cells_of(x)[0]
    aligned = inputs % 16 == outputs % 8 == values.data_ptr() % 16 == 0
    widens_fp8 = matrix.encoding == "fp8" and not matrix.quantized_input
    few = len(values) <= FEW_TOKENS and x.dtype.itemsize == 2
    return few and aligned and not (widens_fp8 or form_of(matrix).has_fine_scales) and has_gluon()


def _suits_fp8_hopper(x: Activations, matrix: Matrix, out_stride: int) -> bool:
    form, tokens = form_of(matrix), triton.next_power_of_2(len(cells_of(x)[0]))
    aligned = form.inputs % 16 == out_stride % 16 == form.outputs % 32 == 0
    tiles = triton.cdiv(tokens, 128) * triton.cdiv(form.outputs, 256)
    if not (form.quantized_input and tokens > FEW_TOKENS and aligned and has_gluon()):
        return False
    return 2 * tiles > current_gpu().processors and not form.has_fine_scales


def _tiles(x: Activations, matrix: Matrix, gated: bool) -> Tiles:
    tokens = triton.next_power_of_2(len(cells_of(x)[0]))
    return for_projection(form_of(matrix), tokens, x.dtype.itemsize, gated)


def _linear(x: Activations, matrix: Matrix, bias: Tensor | None, out: Tensor) -> None:
    if (weight := _for_cublas(x, matrix)) is not None:
        if bias is None:
            torch.mm(unquantized(x), weight.T, out=out)
        else:
            torch.addmm(bias, unquantized(x), weight.T, out=out)
    elif _suits_few_hopper(x, matrix):
        from plait.kernels.gpu.few_hopper import project_few

        project_few(x, matrix, out, bias, False)
    elif bias is None and out.data_ptr() % 16 == 0 and _suits_fp8_hopper(x, matrix, out.stride(0)):
        from plait.kernels.gpu.fp8_hopper import project_fp8

        project_fp8(x, matrix, out, False)
    else:
        project(x, matrix, _tiles(x, matrix, False), out, bias, False)


def linear(
    x: Activations,
    matrices: Sequence[Matrix],
    bias: Tensor | None = None,
    out: Tensor | None = None,
) -> Tensor:
    like, sizes = cells_of(x)[0], [matrix.shape[0] for matrix in matrices]
    out = like.new_empty(len(like), sum(sizes), dtype=x.dtype) if out is None else out
    if not len(like):
        return out
    first, last = matrices[0], matrices[-1]
    has_tail = len(sizes) == 2 and last.encoding == "dense" and sizes[1] <= _MAX_TAIL_OUTPUTS
    if len(sizes) == 1:
        _linear(as_input(x, first), first, bias, out)
    elif has_tail and bias is None and _suits_few_hopper(x, first) and _suits_few_hopper(x, last):
        from plait.kernels.gpu.few_hopper import project_few

        project_few(as_input(x, first), first, out, None, False, last)
    else:
        biases = [None] * len(sizes) if bias is None else bias.split(sizes)
        for matrix, own, into in zip(matrices, biases, out.split(sizes, 1), strict=True):
            _linear(as_input(x, matrix), matrix, own, into)
    return out


def gated_linear(x: Activations, matrix: Matrix, quantize: bool = False) -> Activations:
    x = as_input(x, matrix)
    like, outputs = cells_of(x)[0], matrix.shape[0] // 2
    if (weight := _for_cublas(x, matrix)) is not None:
        if is_long(like, weight):
            return project_long(like, weight)
        return silu_gate(F.linear(like, weight))
    if _suits_few_hopper(x, matrix):
        from plait.kernels.gpu.few_hopper import project_few

        project_few(
            x, matrix, wide := like.new_empty(len(like), outputs, dtype=x.dtype), None, True
        )
        return wide
    if quantize and _suits_fp8_hopper(x, matrix, outputs):
        from plait.kernels.gpu.fp8_hopper import project_fp8

        project_fp8(x, matrix, narrow := empty_quantized(like, len(like), outputs, x.dtype), True)
        return narrow
    tiles = _tiles(x, matrix, True)
    out = empty_result(like, len(like), outputs, x.dtype, quantize and tiles.outputs == FP8_BLOCK)
    project(x, matrix, tiles, out, None, True)
    return out
