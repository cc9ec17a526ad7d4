"""Products with stacks of matrices, which may be 8-bit: every expert in one launch."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import has_room
from plait.kernels.gpu.matmul import dot
from plait.kernels.gpu.routing import Tiles, tiles_by_expert
from plait.kernels.interface import FP8_BLOCK, Choices, Matrices

_FP8_BLOCK = tl.constexpr(FP8_BLOCK)
# For one row of a tile, in registers.
_MAX_TOTALS = 256


class Blocking(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    """Divides `FP8_BLOCK`, so that one scale covers a step."""
    stages: int
    warps: int = 4


# With few rows to a matrix only reading it takes time; with many, the arithmetic does.
FEW_ROWS, MANY_ROWS = Blocking(16, 64, 128, 3), Blocking(64, 128, 64, 3)
# A long prompt gives each expert so many rows that smaller tiles would wait for the L2 cache.
MOST_ROWS = Blocking(128, 256, 64, 4, 8)
# float32 products run without tensor cores, where large tiles only spill.
_FLOAT32 = Blocking(16, 64, 32, 2)


@triton.jit
def _accumulate(total, x, weights, inside, scales, scale_at, real):
    tile = tl.trans(tl.load(weights, inside, other=0.0).to(x.dtype))
    if scales is None:
        total = dot(x, tile, total)
    else:
        total += dot(x, tile) * tl.load(scales + scale_at, real, other=0.0)[None, :]
    return total


@triton.jit(do_not_specialize=["num_rows"])
def _project(
    x, values, scales, out, order, spans, shares, num_rows,
    ROWS_PER_INPUT: tl.constexpr, ACTIVATE: tl.constexpr, PARTS: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS_PER_SCALE: tl.constexpr,
    BLOCK_ROWS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
):  # fmt: skip
    """Without `spans` there is one matrix, and the rows come in their own order."""
    blocks: tl.constexpr = (OUTPUTS + BLOCK_OUTPUTS - 1) // BLOCK_OUTPUTS
    tile, offsets = tl.program_id(0) // blocks, tl.arange(0, BLOCK_ROWS)
    outputs = tl.program_id(0) % blocks * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)
    if spans is None:
        matrix = 0
        rows = tile.to(tl.int64) * BLOCK_ROWS + offsets
        live = rows < num_rows
    else:
        matrix = tl.load(spans + 3 * tile).to(tl.int64) * PARTS
        begin, end = tl.load(spans + 3 * tile + 1), tl.load(spans + 3 * tile + 2)
        if begin >= end:
            return
        live = begin + offsets < end
        rows = tl.load(order + begin + offsets, live, other=0).to(tl.int64)

    scale_rows: tl.constexpr = (OUTPUTS + OUTPUTS_PER_SCALE - 1) // OUTPUTS_PER_SCALE
    scale_columns: tl.constexpr = (INPUTS + _FP8_BLOCK - 1) // _FP8_BLOCK
    inputs, real = tl.arange(0, BLOCK_INPUTS)[None, :], outputs < OUTPUTS
    own_x = x + (rows // ROWS_PER_INPUT * INPUTS)[:, None] + inputs
    weights = values + matrix * OUTPUTS * INPUTS + (outputs[:, None] * INPUTS + inputs)
    own_scales = (matrix * scale_rows + outputs // OUTPUTS_PER_SCALE) * scale_columns
    total = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    gated = tl.zeros([BLOCK_ROWS, BLOCK_OUTPUTS], tl.float32)
    for first in range(0, INPUTS, BLOCK_INPUTS):
        left = inputs < INPUTS - first
        part = tl.load(own_x + first, live[:, None] & left, other=0.0)
        inside, scale_at = real[:, None] & left, own_scales + first // _FP8_BLOCK
        total = _accumulate(total, part, weights + first, inside, scales, scale_at, real)
        if PARTS == 2:
            second, second_at = weights + OUTPUTS * INPUTS, scale_at + scale_rows * scale_columns
            gated = _accumulate(gated, part, second + first, inside, scales, second_at, real)
    if ACTIVATE:
        total *= tl.sigmoid(total) * gated if PARTS == 2 else tl.maximum(total, 0.0)
    if shares is not None:
        total *= tl.load(shares + rows, live, other=0.0)[:, None]
    tl.store(out + rows[:, None] * OUTPUTS + outputs[None, :], total, live[:, None] & real[None, :])


def _blocking(x: Tensor, rows_per_matrix: float, *used: Matrices) -> Blocking:
    if x.dtype == torch.float32:
        return _FLOAT32
    if rows_per_matrix <= FEW_ROWS.rows:
        return FEW_ROWS
    # 8-bit weights need registers for a second set of totals.
    fits = all(one.scales is None for one in used) and has_room(x.device)
    return MOST_ROWS if fits and rows_per_matrix > MANY_ROWS.rows else MANY_ROWS


def _multiply(
    x: Tensor,
    matrices: Matrices,
    blocking: Blocking,
    tiles: Tiles | None = None,
    shares: Tensor | None = None,
    activate: bool = False,
) -> Tensor:
    assert x.is_contiguous()
    *stack, outputs, inputs = matrices.values.shape
    num_rows = len(tiles.order if tiles else x)
    num_tiles = len(tiles.spans) if tiles else triton.cdiv(num_rows, blocking.rows)
    out, parts = x.new_empty(num_rows, outputs), stack[-1] if stack else 1
    blocking = blocking._replace(outputs=min(blocking.outputs, _MAX_TOTALS // parts))
    _project[(num_tiles * triton.cdiv(outputs, blocking.outputs),)](
        x, *matrices, out, *(tiles or (None, None)), shares, num_rows, num_rows // len(x), activate,
        parts, outputs, inputs, matrices.outputs_per_scale, *blocking[:3],
        num_warps=blocking.warps, num_stages=blocking.stages,
    )  # fmt: skip
    return out


def expert_mlp(x: Tensor, choices: Choices, up: Matrices, down: Matrices, hits: Tensor) -> Tensor:
    rows_each = choices.experts.numel() / (len(hits) + choices.elsewhere)
    blocking = _blocking(x, rows_each, up, down)
    tiles = tiles_by_expert(choices, hits, blocking.rows)
    inner = _multiply(x, up, blocking, tiles, activate=True)
    each = _multiply(inner, down, blocking, tiles, choices.shares).unflatten(0, (len(x), -1))
    if choices.elsewhere:
        each.masked_fill_((choices.experts == len(hits))[..., None], 0)
    return each.sum(1)


def fp8_linear(x: Tensor, matrix: Matrices) -> Tensor:
    return _multiply(x, matrix, _blocking(x, len(x), matrix))
