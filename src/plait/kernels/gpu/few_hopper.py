"""Projections of a few tokens on Hopper, in Gluon. Only reading the weights takes time.

A program fills its shared memory with weights while the kernels before it still run. Memory is
then so busy that any other load takes microseconds, so the loop has none.
"""

from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.ampere import mma_v2
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from plait.kernels.gpu.four_bits import groups_of, widened
from plait.kernels.gpu.hopper import barrier
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.quantize import BLOCK_SIDE, cells_of
from plait.kernels.gpu.turns import MIN_SCALED_TOKENS, ROWS, Turns, turns_for, turns_with_tail
from plait.kernels.gpu.weights import form_of, load_fp8_scales, pointers_of, scale_rows
from plait.kernels.interface import FP8_BLOCK, Activations, Matrix, unquantized

_ROWS = gl.constexpr(ROWS)
_ANY = gl.constexpr(gl.AutoLayout())
# A layout in which every warp has the whole vector.
_IN_EACH_WARP = gl.constexpr(gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [4, 1], [1, 0])))
_BY_WARP = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
_MAX_TILES = 1 << 14


@gluon.jit
def _first_row(tile, HALF: gl.constexpr, FORM: gl.constexpr):
    return tile * _ROWS + HALF * (FORM.outputs // 2)


@gluon.jit
def _buffers(sources, COUNT: gl.constexpr):
    buffers = ()
    for index in gl.static_range(len(sources)):
        own = sources[index]
        buffers += (
            gl.allocate_shared_memory(own.dtype, _stacked(COUNT, own.block_type), own.layout),
        )
    return buffers


@gluon.constexpr_function
def _by_warpgroup(tokens, depth):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, tokens, depth])


@gluon.constexpr_function
def _stacked(count, block):
    return [count, *block.shape]


@gluon.constexpr_function
def _bytes_of(sources):
    return sum(one.block_type.nbytes for one in sources.types)


@gluon.jit
def _fetch_weights(ring, turn, at, wanted, FORM: gl.constexpr, TURNS: gl.constexpr):
    """The values, and the scales and zeros of packed ones. Past an edge they read as 0."""
    tokens, weights, _, buffers, filled = ring
    HALVES: gl.constexpr = TURNS.halves
    first, own = turn % TURNS.per_tile * TURNS.inputs, filled.index(at)
    mbarrier.expect(own, _bytes_of(tokens.type) + HALVES * _bytes_of(weights.type), wanted)
    for half in gl.static_range(HALVES):
        row = _first_row(turn // TURNS.per_tile, half, FORM)
        for index in gl.static_range(len(weights)):
            if index:
                place = first // (FORM.group * FORM.scale_shape[2]), row
            else:
                place = row, first // 8 if FORM.bits == 4 else first
            into = buffers[index].index(HALVES * at + half)
            tma.async_copy_global_to_shared(weights[index], place, own, into, pred=wanted)


@gluon.jit
def _fetch_tokens(ring, turn, at, own, wanted, TURNS: gl.constexpr):
    """The values, and the scales of quantized ones."""
    tokens, _, buffers, _, _ = ring
    first = turn % TURNS.per_tile * TURNS.inputs
    for index in gl.static_range(len(tokens)):
        place = [first // BLOCK_SIDE, 0] if index else [0, first]
        tma.async_copy_global_to_shared(
            tokens[index], place, own, buffers[index].index(at), pred=wanted
        )


@gluon.jit
def _start(tokens, weights, begin, end, FORM: gl.constexpr, TURNS: gl.constexpr):
    STAGES: gl.constexpr = TURNS.stages
    filled = gl.allocate_shared_memory(gl.int64, [STAGES + 1, 1], mbarrier.MBarrierLayout())
    for at in gl.static_range(STAGES + 1):
        mbarrier.init(filled.index(at), 1)
    ring = (
        tokens,
        weights,
        _buffers(tokens, STAGES),
        _buffers(weights, TURNS.halves * STAGES),
        filled,
    )
    # A descriptor's first copy is slow, so warm it up. This copy's data is overwritten.
    mbarrier.expect(filled.index(STAGES), _bytes_of(tokens.type))
    _fetch_tokens(ring, begin, 0, filled.index(STAGES), True, TURNS)
    for at in range(gl.minimum(STAGES, end - begin)):
        _fetch_weights(ring, begin + at, at, True, FORM, TURNS)
    mbarrier.wait(filled.index(STAGES), 0)
    await_inputs()
    for at in range(gl.minimum(STAGES, end - begin)):
        _fetch_tokens(ring, begin + at, at, filled.index(at), True, TURNS)
    return ring


@gluon.jit
def _block_scales(pointers, begin, HALF: gl.constexpr, FORM: gl.constexpr, TURNS: gl.constexpr):
    """The scales of all FP8 blocks that a program takes from one half of its tiles."""
    STEPS: gl.constexpr = TURNS.inputs // BLOCK_SIDE
    blocks = gl.arange(0, triton.next_power_of_2(max(32, TURNS.per_program * STEPS)), _IN_EACH_WARP)
    turns = begin + blocks // STEPS
    rows = gl.minimum(_first_row(turns // TURNS.per_tile, HALF, FORM), FORM.outputs - 1)
    first = turns % TURNS.per_tile * TURNS.inputs + blocks % STEPS * BLOCK_SIDE
    return load_fp8_scales(pointers, 0, rows, first, FORM)


@gluon.jit
def _pick(scales, index):
    """`scales[index]`, as a masked integer sum, which takes a warp one instruction."""
    own = gl.arange(0, scales.shape[0], _IN_EACH_WARP) == index
    return gl.sum(gl.where(own, scales.to(gl.int32, bitcast=True), 0)).to(gl.float32, bitcast=True)


@gluon.jit
def _add_fp8(total, tokens, token_scales, values, block_scales, done):
    """The tensor cores add FP8 products with few bits, so each block starts from zero."""
    STEPS: gl.constexpr = values.shape[1] // BLOCK_SIDE
    products = ()
    for step in gl.static_range(STEPS):
        left, right = (
            values.slice(step * BLOCK_SIDE, BLOCK_SIDE, 1),
            tokens.slice(step * BLOCK_SIDE, BLOCK_SIDE, 1),
        )
        products += (
            hopper.warpgroup_mma(left, right.permute((1, 0)), total, use_acc=False, is_async=True),
        )
    for step in gl.static_range(STEPS):
        scales = token_scales.slice(step, 1, 0).slice(0, total.shape[1], 1).load(total.type.layout)
        if block_scales is not None:
            scales *= _pick(block_scales, done * STEPS + step)
        total += hopper.warpgroup_mma_wait(STEPS - 1 - step, [products[step]]) * scales
    return total


@gluon.jit
def _start_product(tile, tokens, total, ADD: gl.constexpr):
    """Multiply widened weights, with the MMA instruction that suits the layout of `total`."""
    LAYOUT: gl.constexpr = total.type.layout
    left, right = (
        gl.set_auto_layout(tile, gl.DotOperandLayout(0, LAYOUT, 2)),
        tokens.permute((1, 0)),
    )
    if LAYOUT.version[0] == 2:
        right = right.load(gl.DotOperandLayout(1, LAYOUT, 2))
        product = mma_v2(left, right, total if ADD else gl.zeros_like(total))
    else:
        product = hopper.warpgroup_mma(left, right, total, use_acc=ADD, is_async=True)
    return product


@gluon.jit
def _finish_product(product, LAYOUT: gl.constexpr, LATER: gl.constexpr):
    return product if LAYOUT.version[0] == 2 else hopper.warpgroup_mma_wait(LATER, [product])


@gluon.jit
def _add_packed(total, tokens, buffers, at, first, FORM: gl.constexpr):
    """Widening takes the time. Where groups are large, scaling the products saves a part of it."""
    LAYOUT: gl.constexpr = total.type.layout
    values, scales = buffers[0].index(at), buffers[1].index(at).load(_ANY).permute(1, 0)
    zeros = buffers[2].index(at).load(_ANY).permute(1, 0) if FORM.has_zeros else None
    if FORM.group < BLOCK_SIDE and FORM.group < FORM.inputs:
        tile = widened(values.load(_ANY), scales, zeros, first, FORM, tokens.dtype)
        total = _finish_product(_start_product(tile, tokens, total, True), LAYOUT, 0)
    else:
        STEPS: gl.constexpr = tokens.shape[1] // BLOCK_SIDE
        products = ()
        for step in gl.static_range(STEPS):
            words = values.slice(step * BLOCK_SIDE // 8, BLOCK_SIDE // 8, 1).load(_ANY)
            tile = widened(words, None, zeros, first + step * BLOCK_SIDE, FORM, tokens.dtype)
            right = tokens.slice(step * BLOCK_SIDE, BLOCK_SIDE, 1)
            products += (_start_product(tile, right, total, False),)
        for step in gl.static_range(STEPS):
            own = groups_of(scales, first + step * BLOCK_SIDE, FORM, BLOCK_SIDE, tokens.dtype)
            total += _finish_product(products[step], LAYOUT, STEPS - 1 - step) * own.to(gl.float32)
    return total


@gluon.jit
def _add(
    total,
    ring,
    block_scales,
    at,
    done,
    first,
    HALF: gl.constexpr,
    FORM: gl.constexpr,
    TURNS: gl.constexpr,
):
    """One turn's product with one half of a tile."""
    _, _, tokens, weights, _ = ring
    x, own = tokens[0].index(at), TURNS.halves * at + HALF
    if FORM.quantized_input:
        scales = block_scales[HALF] if len(block_scales) else None
        total = _add_fp8(total, x, tokens[1].index(at), weights[0].index(own), scales, done)
    elif FORM.bits == 4:
        total = _add_packed(total, x, weights, own, first, FORM)
    else:
        total = hopper.warpgroup_mma(weights[0].index(own), x.permute((1, 0)), total)
    return total


@gluon.jit
def _sum_parts(upper, lower, workspace, program, tile, at, live, TURNS: gl.constexpr):
    """The last program to arrive adds all parts, in their own order, so timing changes no bit."""
    parts, arrivals = workspace
    HALF: gl.constexpr = upper.numel
    MOST: gl.constexpr = (TURNS.per_tile - 2) // TURNS.per_program + 2
    # The parts that are loaded at once may take two thirds of the registers.
    TOGETHER: gl.constexpr = max(
        1, min(MOST, 4 * TURNS.registers // (3 * TURNS.halves * TURNS.tokens))
    )
    first = tile * TURNS.per_tile // TURNS.per_program
    others = ((tile + 1) * TURNS.per_tile - 1) // TURNS.per_program - first
    if others > 0:
        # No other pair of a program and a tile has this sum.
        cells = parts + (program + tile) * TURNS.halves * HALF + at
        gl.store(cells, upper)
        if TURNS.halves == 2:
            gl.store(cells + HALF, lower)
        barrier()
        is_last = gl.atomic_add(arrivals + tile, 1) == others
        live &= is_last
        if is_last:
            gl.store(arrivals + tile, 0)
            upper, lower = gl.zeros_like(upper), gl.zeros_like(lower)
            for done in range(0, others + 1 if TOGETHER < MOST else 1, TOGETHER):
                for part in gl.static_range(TOGETHER):
                    cells = parts + (first + done + part + tile) * TURNS.halves * HALF + at
                    there = done + part <= others
                    upper += gl.load(cells, there, 0.0, cache_modifier=".cg")
                    if TURNS.halves == 2:
                        lower += gl.load(cells + HALF, there, 0.0, cache_modifier=".cg")
    return upper, lower, live


@gluon.jit
def _row_scales(pointers, rows, FORM: gl.constexpr):
    own, scales = gl.minimum(rows, FORM.outputs - 1), 1.0
    if FORM.quantized_input and FORM.scale_shape[1] == 1:
        scales = load_fp8_scales(pointers, 0, own, 0, FORM)
    return scale_rows(scales, pointers, 0, own, FORM)


@gluon.jit
def _run(
    program, tokens, weights, pointers, bias, out, workspace, num_tokens,
    FORM: gl.constexpr, TURNS: gl.constexpr, STRIDE: gl.constexpr,
):  # fmt: skip
    TOKENS: gl.constexpr = TURNS.tokens
    OUTPUTS: gl.constexpr = FORM.outputs // TURNS.halves
    DEPTH: gl.constexpr = 32 if FORM.quantized_input else 16
    layout: gl.constexpr = _BY_WARP if TURNS.by_warp else _by_warpgroup(TOKENS, DEPTH)
    within = gl.arange(0, _ROWS, gl.SliceLayout(1, layout))[:, None]
    own_tokens = gl.arange(0, TOKENS, gl.SliceLayout(0, layout))[None, :]
    begin, block_scales = program * TURNS.per_program, ()
    end = gl.minimum(begin + TURNS.per_program, TURNS.tiles * TURNS.per_tile)
    if FORM.quantized_input and FORM.scale_shape[1] > 1:
        block_scales = [_block_scales(pointers, begin, half, FORM, TURNS) for half in (0, 1)]
    ring = _start(tokens, weights, begin, end, FORM, TURNS)
    let_next_start()
    for tile in range(begin // TURNS.per_tile, gl.cdiv(end, TURNS.per_tile)):
        rows = [_first_row(tile, half, FORM) + within for half in (0, 1)]
        scales = [_row_scales(pointers, rows[half], FORM) for half in (0, 1)]
        upper = gl.zeros([_ROWS, TOKENS], gl.float32, layout)
        lower, top = upper, tile * TURNS.per_tile
        for turn in range(gl.maximum(begin, top), gl.minimum(end, top + TURNS.per_tile)):
            done, first, ahead = turn - begin, (turn - top) * TURNS.inputs, turn + TURNS.stages
            at = done % TURNS.stages
            mbarrier.wait(ring[4].index(at), done // TURNS.stages % 2)
            upper = _add(upper, ring, block_scales, at, done, first, 0, FORM, TURNS)
            if TURNS.halves == 2:
                lower = _add(lower, ring, block_scales, at, done, first, 1, FORM, TURNS)
            barrier()
            _fetch_weights(ring, ahead, at, ahead < end, FORM, TURNS)
            _fetch_tokens(ring, ahead, at, ring[4].index(at), ahead < end, TURNS)
        live = (own_tokens < num_tokens) & (rows[0] < OUTPUTS)
        if TURNS.per_program % TURNS.per_tile:
            places = within * TOKENS + own_tokens
            upper, lower, live = _sum_parts(
                upper, lower, workspace, program, tile, places, live, TURNS
            )
        result = upper * scales[0]
        if TURNS.halves == 2:
            result *= lower * scales[1] / (1 + gl.exp(-result))
        if bias is not None:
            result += gl.load(bias + rows[0], rows[0] < OUTPUTS)
        gl.store(out + own_tokens * STRIDE + rows[0], result, live)


@gluon.jit(do_not_specialize=["num_tokens"])
def _project_few(
    x, x_scales, values, scales, zeros, pointers, bias, out, parts, arrivals, tail_x, tail,
    num_tokens,
    FORM: gl.constexpr, TURNS: gl.constexpr, STRIDE: gl.constexpr, TAIL_FORM: gl.constexpr,
    TAIL_TURNS: gl.constexpr,
):  # fmt: skip
    """The last programs take a small dense `tail`, which would be slow in a launch of its own."""
    program = gl.program_id(0)
    if tail is None or program < TURNS.programs:
        tokens, workspace = (x,) if x_scales is None else (x, x_scales), (parts, arrivals)
        weights = (values,) if scales is None else (values, scales)
        weights += () if zeros is None else (zeros,)
        _run(
            program,
            tokens,
            weights,
            pointers,
            bias,
            out,
            workspace,
            num_tokens,
            FORM,
            TURNS,
            STRIDE,
        )
    else:
        USED: gl.constexpr = (TURNS.programs + TURNS.tiles) * _ROWS * TURNS.tokens
        _run(
            program - TURNS.programs, (tail_x,), (tail,), None, None, out + FORM.outputs,
            (parts + USED, arrivals + TURNS.tiles), num_tokens, TAIL_FORM, TAIL_TURNS, STRIDE,
        )  # fmt: skip


@cache
def _arrivals(device: torch.device, stream: int) -> Tensor:
    """Counters that each launch leaves zero. Each stream has its own, as engines may overlap."""
    return torch.zeros(_MAX_TILES, dtype=torch.int32, device=device)


def _described(array: Tensor, rows: int, columns: int, swizzle: int = 0) -> Any:
    layout = gl.NVMMASharedLayout(swizzle, 8 * array.itemsize)
    return TensorDescriptor(array, array.shape, [array.shape[1], 1], [rows, columns], layout)


def _sources(x: Activations, matrix: Matrix, turns: Turns) -> list[Any]:
    """Descriptors of the tokens and their scales, and of the values, their scales and zeros."""
    (values, scales, _), form = cells_of(x), form_of(matrix)
    blocks, count = turns.inputs // FP8_BLOCK, max(turns.tokens, MIN_SCALED_TOKENS)
    columns = turns.inputs * form.bits // (8 * matrix.values.itemsize)

    def words(groups: Tensor | None) -> Any:
        if groups is None or form.bits > 4 or groups.ndim < 3:
            return None
        return _described(
            groups.view(torch.int32)[..., 0], form.words_of_scales(turns.inputs), ROWS
        )

    return [
        _described(values, turns.tokens, turns.inputs, 128),
        None if scales is None else _described(scales, blocks, count),
        _described(matrix.values, ROWS, columns, 128),
        *map(words, matrix.scaling),
    ]


def project_few(
    x: Activations,
    matrix: Matrix,
    out: Tensor,
    bias: Tensor | None,
    gated: bool,
    tail: Matrix | None = None,
) -> None:
    form, tokens = form_of(matrix), max(8, triton.next_power_of_2(len(out)))
    shares, tail_x, tail_values = [turns_for(form, tokens, gated)], None, None
    if tail:
        shares = list(turns_with_tail(form, form_of(tail), tokens))
        tail_x, _, tail_values, *_ = _sources(unquantized(x), tail, shares[1])
    cells = sum((one.programs + one.tiles) * one.halves * ROWS * tokens for one in shares)
    arrivals = _arrivals(
        out.device, triton.runtime.driver.active.get_current_stream(out.device.index)
    )
    _project_few[(sum(one.programs for one in shares),)](
        *_sources(x, matrix, shares[0]), pointers_of(matrix), bias, out,
        out.new_empty(cells, dtype=torch.float32), arrivals, tail_x, tail_values,
        len(out), form, shares[0], out.stride(0), tail and form_of(tail), tail and shares[1],
        maxnreg=shares[0].registers, **early(),
    )  # fmt: skip
