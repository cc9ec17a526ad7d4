"""One tile of a product with weights in any encoding. Projections and experts both build on it."""

import triton
import triton.language as tl

from plait.kernels.gpu.matmul import dot, finish_dots
from plait.kernels.gpu.quantize import BLOCK_SIDE, store_blocks
from plait.kernels.gpu.weights import (
    load_fp8_scales,
    load_tile,
    load_values,
    scale_rows,
)


@triton.jit
def _add(total, part, part_scales, weights, expert, rows, top, first, FORM, TILES, RAGGED):
    LEFT: tl.constexpr = TILES.weights_left
    if FORM.quantized_input:
        tile = load_values(weights, expert, rows, first, FORM, TILES.inputs, RAGGED)
        # The tensor cores add FP8 products with few bits, so each block starts from zero.
        product = dot(tile, part.T) if LEFT else dot(part, tile.T)
        if FORM.scale_shape[0] < FORM.outputs and TILES.outputs <= BLOCK_SIDE:
            both = part_scales * load_fp8_scales(weights, expert, top, first, FORM)
            total += product * (both[None, :] if LEFT else both[:, None])
        else:
            own = load_fp8_scales(weights, expert, rows, first, FORM)
            left, right = (own, part_scales) if LEFT else (part_scales, own)
            total += product * left[:, None] * right[None, :]
    else:
        tile = load_tile(weights, expert, rows, first, FORM, TILES.inputs, RAGGED, part.dtype)
        total = dot(tile, part.T, total) if LEFT else dot(part, tile.T, total)
    return total


@triton.jit
def multiply(
    x, tokens, live, weights, expert, first_row,
    FORM: tl.constexpr, TILES: tl.constexpr, GATED: tl.constexpr,
):  # fmt: skip
    """Two totals of [tokens, outputs]. The second is of the matrix's lower half, if GATED."""
    values, scales, scale_stride = x
    LEFT: tl.constexpr = TILES.weights_left
    HALF: tl.constexpr = FORM.outputs // 2
    STEPS: tl.constexpr = TILES.steps
    RAGGED: tl.constexpr = FORM.inputs % (STEPS * TILES.inputs) > 0
    # Rows past the end repeat the last, so that the weights need no mask.
    rows = tl.minimum(first_row + tl.arange(0, TILES.outputs), FORM.outputs // (1 + GATED) - 1)
    starts = values + tokens * FORM.inputs
    SHAPE: tl.constexpr = (TILES.outputs, TILES.tokens) if LEFT else (TILES.tokens, TILES.outputs)
    upper, lower = tl.zeros(SHAPE, tl.float32), tl.zeros(SHAPE, tl.float32)
    for done in tl.range(0, FORM.inputs, STEPS * TILES.inputs, num_stages=TILES.stages):
        for step in tl.static_range(STEPS):
            first = done + step * TILES.inputs
            columns, inside = first + tl.arange(0, TILES.inputs)[None, :], live[:, None]
            if RAGGED:
                inside &= columns < FORM.inputs
            part, own = tl.load(starts[:, None] + columns, inside, 0.0), None
            if FORM.quantized_input:
                block = tl.minimum(first // BLOCK_SIDE, (FORM.inputs - 1) // BLOCK_SIDE)
                own = tl.load(scales + block * scale_stride + tokens, live, 0.0)
            upper = _add(
                upper, part, own, weights, expert, rows, first_row, first, FORM, TILES, RAGGED
            )
            if GATED:
                lower = _add(
                    lower, part, own, weights, expert, rows + HALF, first_row + HALF, first, FORM,
                    TILES, RAGGED,
                )  # fmt: skip
        if LEFT and FORM.encoding != "dense" and not FORM.quantized_input:
            finish_dots()
    upper = scale_rows(upper.T if LEFT else upper, weights, expert, rows[None, :], FORM)
    lower = lower.T if LEFT else lower
    if GATED:
        lower = scale_rows(lower, weights, expert, rows[None, :] + HALF, FORM)
    return upper, lower


@triton.jit
def store_tile(
    out, result, tokens, live, first_column, COLUMNS: tl.constexpr, STRIDE: tl.constexpr
):
    """`out` has scales only if a tile is one block wide."""
    columns = first_column + tl.arange(0, result.shape[1])[None, :]
    if out[1] is None:
        cells = out[0] + tokens[:, None] * STRIDE + columns
        tl.store(cells, result, live[:, None] & (columns < COLUMNS))
    else:
        blocks = tl.full([result.shape[0]], 0, tl.int32) + first_column // BLOCK_SIDE
        store_blocks(out, tl.where(columns < COLUMNS, result, 0.0), tokens, blocks, live, COLUMNS)
