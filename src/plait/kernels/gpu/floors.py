"""Top-k and top-p without a sort: the floor's bits are found four at a time, from the highest.

Each pass weighs the scores against 16 candidates. Sums are made in a fixed order, with no atomics.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

_BLOCK = 2048
_LOG2_E = tl.constexpr(math.log2(math.e))
_BITS, _WAYS = tl.constexpr(4), tl.constexpr(16)
_MINUS_INFINITY = tl.constexpr(-0x7F800001)
# The leading bits of a float32 that tell the values of each type apart.
_SIGNIFICANT_BITS = {torch.bfloat16: 16, torch.float16: 20, torch.float32: 32}


@triton.jit
def _ordered(bits):
    """Turns a float's bits into an int32 that sorts as the float does, and back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _least_float(ordered):
    """The least number that sorts at or above `ordered`, or NaN if there is none."""
    bits = _ordered(tl.maximum(ordered, _MINUS_INFINITY))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _peaks(scores, rows, peaks, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    at, tokens = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    own = scores + tl.load(rows + at).to(tl.int64) * VOCAB + tokens
    best = tl.max(tl.load(own, tokens < VOCAB, other=-float("inf")).to(tl.float32))
    tl.store(peaks + at * tl.num_programs(1) + tl.program_id(1), best)


@triton.jit(do_not_specialize=["shift"])
def _weigh(
    scores, floors, rows, temperatures, peaks, lows, weights, shift,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """What one block's scores weigh at or above each candidate."""
    at, block, count = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, low = tl.load(rows + at), tl.load(lows + at)
    out = weights + (at * count + block) * _WAYS + tl.arange(0, _WAYS)
    # Most blocks of a real model's logits lie wholly below the first pass's answer.
    if _ordered(tl.load(peaks + at * count + block).to(tl.int32, bitcast=True)) < low:
        tl.store(out, 0.0)
        return
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(scores + row.to(tl.int64) * VOCAB + tokens, tokens < VOCAB).to(tl.float32)
    weight = tl.full([BLOCK], 1.0, tl.float32)
    if temperatures is not None:
        blocks = tl.arange(0, BLOCKS)
        peak = tl.max(tl.load(peaks + at * count + blocks, blocks < count, other=-float("inf")))
        weight = tl.exp2((own - peak) * (_LOG2_E / tl.load(temperatures + row)))
    weight = tl.where((tokens < VOCAB) & (own >= tl.load(floors + row)), weight, 0.0)
    ways, sums = tl.arange(0, _WAYS), tl.zeros([_WAYS], tl.float32)
    for way in tl.static_range(_WAYS):
        # The sum wraps around as intended when `low` is the least int32.
        reached = own >= _least_float(low + (way << shift))
        sums = tl.where(ways == way, tl.sum(reached.to(tl.float32) * weight), sums)
    tl.store(out, sums)


@triton.jit(do_not_specialize=["shift", "last_shift"])
def _choose(
    floors, rows, limits, lows, needed, weights, shift, last_shift,
    SHARES: tl.constexpr, COUNT: tl.constexpr, BLOCKS: tl.constexpr,
):  # fmt: skip
    """The highest candidate at or above which the scores weigh enough."""
    at, blocks, ways = tl.program_id(0), tl.arange(0, BLOCKS)[:, None], tl.arange(0, _WAYS)
    cells = weights + (at * COUNT + blocks) * _WAYS + ways[None, :]
    sums = tl.sum(tl.load(cells, blocks < COUNT, other=0.0), 0)
    if shift == 32 - _BITS:
        total, limit = tl.max(sums), tl.load(limits + at)
        enough = limit * total if SHARES else tl.minimum(limit, total)
        tl.store(needed + at, enough)
    else:
        enough = tl.load(needed + at)
    way = tl.max(tl.where((sums >= enough) & (sums > 0), ways, 0))
    low = tl.load(lows + at) + (way << shift)
    # Every thread must have read it before one writes.
    tl.debug_barrier()
    tl.store(lows + at, low)
    if shift == last_shift:
        bits = _ordered(low) >> shift << shift
        tl.store(floors + tl.load(rows + at), bits.to(tl.float32, bitcast=True))


def raise_floors(
    scores: Tensor, floors: Tensor, rows: Tensor, limits: Tensor, temperatures: Tensor | None
) -> None:
    assert scores.is_contiguous()
    count, vocab = len(rows), scores.shape[1]
    blocks, last_shift = triton.cdiv(vocab, _BLOCK), 32 - _SIGNIFICANT_BITS[scores.dtype]
    padded_blocks, grid = triton.next_power_of_2(blocks), (count, blocks)
    peaks, weights = floors.new_empty(grid), floors.new_empty(*grid, _WAYS.value)
    lows, needed = rows.new_full((count,), -(2**31)), floors.new_empty(count)
    _peaks[grid](scores, rows, peaks, vocab, _BLOCK)
    for shift in range(32 - _BITS.value, last_shift - 1, -_BITS.value):
        _weigh[grid](
            scores, floors, rows, temperatures, peaks, lows, weights, shift, vocab, _BLOCK,
            padded_blocks, num_warps=1,
        )  # fmt: skip
        _choose[(count,)](
            floors, rows, limits, lows, needed, weights, shift, last_shift,
            temperatures is not None, blocks, padded_blocks, num_warps=1,
        )  # fmt: skip
