"""Sampling in one pass over the logits: the best of each block, then the best of those."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra import libdevice

from plait.kernels.gpu.device import COMPILED

_BLOCK = 4096


@triton.jit
def _mix(x):
    x = (x ^ (x >> 16)) * tl.full([], 0x85EBCA6B, tl.uint32)
    x = (x ^ (x >> 13)) * tl.full([], 0xC2B2AE35, tl.uint32)
    return x ^ (x >> 16)


@triton.jit
def _log(x):
    """Good to about 22 bits, in a tenth of the instructions."""
    return libdevice.fast_logf(x) if COMPILED else tl.log(x)


@triton.jit
def _race(
    logits, temperatures, floors, keys, best_scores, best_tokens,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row, block = tl.program_id(0), tl.program_id(1)
    tokens = block * BLOCK + tl.arange(0, BLOCK)
    own = tl.load(logits + row.to(tl.int64) * VOCAB + tokens, tokens < VOCAB, other=-float("inf"))
    scores, temperature = own.to(tl.float32), tl.load(temperatures + row)
    if temperature > 0:
        bits = _mix((tokens ^ tl.load(keys + 2 * row)).to(tl.uint32, bitcast=True))
        bits = _mix(bits + tl.load(keys + 2 * row + 1).to(tl.uint32, bitcast=True))
        uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        # Unlikely tokens win only on the shortest waits, where 1 - uniform would round to 1.
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3)))
        wait = tl.where(uniform < 1e-2, series, -_log(1 - uniform))
        allowed = scores >= tl.load(floors + row)
        scores = tl.where(allowed, scores - temperature * _log(wait), -float("inf"))
    # NaN is not below infinity either. Nothing finite scores this, so the row's best shows it.
    scores = tl.where(own.to(tl.float32) < float("inf"), scores, float("inf"))
    score, index = tl.max(scores, 0, return_indices=True)
    tl.store(best_scores + row * tl.num_programs(1) + block, score)
    tl.store(best_tokens + row * tl.num_programs(1) + block, block * BLOCK + index)


@triton.jit
def _finish(
    best_scores, best_tokens, out, VOCAB: tl.constexpr, BLOCKS: tl.constexpr, BLOCK: tl.constexpr
):
    row, blocks = tl.program_id(0), tl.arange(0, BLOCK)
    scores = tl.load(best_scores + row * BLOCKS + blocks, blocks < BLOCKS, other=-float("inf"))
    best, winner = tl.max(scores, 0, return_indices=True)
    # If every score is -inf, any index may win, and the next step must find an embedding for it.
    token = tl.load(best_tokens + row * BLOCKS + tl.minimum(winner, BLOCKS - 1))
    tl.store(out + row, tl.minimum(token, VOCAB - 1))
    tl.store(out + tl.num_programs(0) + row, (best == float("inf")).to(tl.int32))


def pick_tokens(logits: Tensor, temperatures: Tensor, floors: Tensor, keys: Tensor) -> Tensor:
    assert logits.is_contiguous()
    rows, vocab = logits.shape
    blocks = triton.cdiv(vocab, _BLOCK)
    scores = logits.new_empty(rows, blocks, dtype=torch.float32)
    tokens = logits.new_empty(rows, blocks, dtype=torch.int32)
    out = tokens.new_empty(2, rows)
    _race[rows, blocks](logits, temperatures, floors, keys, scores, tokens, vocab, _BLOCK)
    _finish[(rows,)](scores, tokens, out, vocab, blocks, triton.next_power_of_2(blocks))
    return out
