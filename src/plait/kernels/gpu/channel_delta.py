"""The delta rule with a decay for each key channel. It shares the gated delta rule's scan."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.delta import Prepared, invert, log_decay_of, scan_pieces
from plait.kernels.gpu.log_step import step_with_log
from plait.kernels.gpu.matmul import dot
from plait.kernels.interface import DeltaGates, StateLog
from plait.kernels.layout import PIECE_TOKENS, Layout

# Key channels that `_prepare` takes at a time. More would not fit in its registers.
_SLICE = 32


@triton.jit
def _gates(gates, strides, token, live, head, SIZES: tl.constexpr):
    decay, write, rate, bias = gates
    ks = tl.arange(0, SIZES.columns)[None, :]
    at, real = head * SIZES.key_size + ks, ks < SIZES.key_size
    raw = tl.load(decay + token * strides[0] + at, live & real, 0.0)
    strength = tl.load(write + token * strides[1] + head, live, 0.0)
    return (
        log_decay_of(raw, tl.load(rate + head), tl.load(bias + at, real, 0.0)),
        tl.sigmoid(strength.to(tl.float32)),
        tl.cast(0.0, tl.float32),
    )


@triton.jit
def _add_pairs(q, k, log_decay, query_keys, key_keys, PIECE: tl.constexpr):
    """Add each token's products with earlier keys, every channel decayed from one to the other.

    That decay must be split into a factor for each side, for tensor cores to do the sum. Split at
    the piece's start, one factor would overflow. So each pair is split at the middle of the
    smallest aligned block of 2, 4, ... tokens that holds both, where neither factor exceeds 1.

    Also returns the log decays from the piece's start through each token, and after it to the end.
    They are only ever added up, so a strong decay does not cost its weak neighbours their digits.
    """
    tl.static_assert(PIECE == 64, "blocks double six times")
    i, j = tl.arange(0, PIECE)[:, None], tl.arange(0, PIECE)[None, :]
    since_start, until_end = log_decay, tl.zeros_like(log_decay)
    for level in range(6):
        half = 1 << level
        is_late = (i & half) != 0
        to_middle = tl.exp(tl.where(is_late, since_start, until_end))
        queries, keys = (q * to_middle).to(q.dtype), (k * to_middle).to(k.dtype)
        split_here = is_late & ((i ^ j) >> level == 1)
        query_keys += tl.where(split_here, dot(queries, tl.trans(keys)), 0.0)
        key_keys += tl.where(split_here, dot(keys, tl.trans(keys)), 0.0)

        end_of_other = tl.broadcast_to((i ^ half) | (half - 1), log_decay.shape)
        other_half = tl.gather(since_start, end_of_other, 0)
        since_start += tl.where(is_late, other_half, 0.0)
        until_end += tl.where(is_late, 0.0, other_half)
    return query_keys, key_keys, since_start, until_end


@triton.jit
def _prepare(
    query, key, decay, write, rate, bias, solvers, mixers, scales, reading_queries, reading_keys,
    writing_keys, kept, pieces, token_stride, decay_stride, write_stride,
    HEADS: tl.constexpr, KEY: tl.constexpr, SLICE: tl.constexpr, PIECE: tl.constexpr,
):  # fmt: skip
    """All of a piece's work that does not depend on the state, so that pieces run in parallel."""
    piece, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    first, length = tl.load(pieces + 4 * piece).to(tl.int64), tl.load(pieces + 4 * piece + 1)
    if length == 0:
        return
    steps = tl.arange(0, PIECE)
    i, j, live = steps[:, None], steps[None, :], steps < length
    query_keys, key_keys = (
        tl.zeros([PIECE, PIECE], tl.float32),
        tl.zeros([PIECE, PIECE], tl.float32),
    )
    q_squares, k_squares = tl.zeros([PIECE], tl.float32), tl.zeros([PIECE], tl.float32)
    own_products, own_rate = tl.zeros([PIECE], tl.float32), tl.load(rate + head)
    for start in range(0, KEY, SLICE):
        ks = start + tl.arange(0, SLICE)[None, :]
        channels, inside = head * KEY + ks, live[:, None] & (ks < KEY)
        q = tl.load(query + first * token_stride + (i * token_stride + channels), inside, other=0.0)
        k = tl.load(key + first * token_stride + (i * token_stride + channels), inside, other=0.0)
        raw = tl.load(decay + first * decay_stride + (i * decay_stride + channels), inside, other=0)
        log_decay = log_decay_of(raw, own_rate, tl.load(bias + channels, ks < KEY, other=0.0))
        wide_q, wide_k = q.to(tl.float32), k.to(tl.float32)
        q_squares += tl.sum(wide_q * wide_q, 1)
        k_squares += tl.sum(wide_k * wide_k, 1)
        own_products += tl.sum(wide_q * wide_k, 1)
        query_keys, key_keys, since_start, until_end = _add_pairs(
            q, k, tl.where(inside, log_decay, 0.0), query_keys, key_keys, PIECE
        )
        left, base, at = tl.exp(since_start), first * HEADS * KEY, i * HEADS * KEY + channels
        tl.store(reading_queries + base + at, q * left, inside)
        tl.store(reading_keys + base + at, k * left, inside)
        tl.store(writing_keys + base + at, k * tl.exp(until_end), inside)
        each_row = tl.broadcast_to(kept + piece * HEADS * KEY + channels, left.shape)
        tl.store(each_row, left, (i == PIECE - 1) & (ks < KEY))

    q_scale, k_scale = tl.rsqrt(q_squares + 1e-6) * KEY**-0.5, tl.rsqrt(k_squares + 1e-6)
    raw_write = tl.load(write + (first + steps) * write_stride + head, live, other=0.0)
    strength = tl.sigmoid(raw_write.to(tl.float32))
    mixer = tl.where(i == j, own_products[:, None], query_keys) * q_scale[:, None]
    square_at = ((first + i) * HEADS + head) * PIECE + j
    tl.store(mixers + square_at, mixer * k_scale[None, :], live[:, None])
    lower = key_keys * (strength * k_scale)[:, None] * k_scale[None, :]
    solver = invert(lower, PIECE, solvers.dtype.element_ty).to(tl.float32) * strength[None, :]
    tl.store(solvers + square_at, solver, live[:, None])
    own = scales + (piece * HEADS + head) * 4 * PIECE + steps
    tl.store(own, q_scale)
    tl.store(own + PIECE, k_scale)
    tl.store(own + 2 * PIECE, tl.where(live, k_scale, 0.0))


def channel_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, states: Tensor, log: StateLog,
    layout: Layout,
) -> Tensor:  # fmt: skip
    assert gates.decay.shape == key.shape and gates.decay[0].is_contiguous()
    strides = gates.decay.stride(0), gates.write.stride(0)
    out = step_with_log((_gates, True), query, key, value, gates, strides, states, log, layout)
    if layout.num_prefills:
        (_, heads, key_size), num_pieces = key.shape, len(layout.pieces)
        prepared, wide = Prepared.empty(value, layout), value.dtype == torch.float32
        queries, reading_keys, writing_keys = (key.new_empty(key.shape) for _ in range(3))
        kept = key.new_empty(num_pieces, heads, key_size, dtype=torch.float32)
        _prepare[(num_pieces * heads,)](
            query, key, *gates, *prepared, queries, reading_keys, writing_keys, kept, layout.pieces,
            value.stride(0), *strides, heads, key_size, _SLICE, PIECE_TOKENS,
            num_warps=16 if wide else 4, num_stages=1,
        )  # fmt: skip
        channels = writing_keys, kept
        scan_pieces(queries, reading_keys, value, prepared, states, out, layout, channels)
    return out
