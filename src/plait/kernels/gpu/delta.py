"""The gated delta rule: a single step for decode, and two passes over pieces for prefill."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.log_step import step_with_log
from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.recurrence import (
    close_state,
    open_state,
    save_snapshot,
    scan_slices,
    scan_stages,
    sizes_of,
    softplus,
    token_offsets,
)
from plait.kernels.interface import DeltaGates, StateLog
from plait.kernels.layout import PIECE_TOKENS, Layout

# For `_prepare`: three programs then share a multiprocessor, and hide each other's waits.
_MAX_REGISTERS = 168


@triton.jit
def log_decay_of(decay, rate, bias):
    return -rate * softplus(decay.to(tl.float32) + bias)


@triton.jit
def _gates(gates, gate_stride, tokens, live, head, SIZES: tl.constexpr):
    decay, write, rate, bias = gates
    at = tokens * gate_stride + head
    raw, strength = tl.load(decay + at, live, 0.0), tl.load(write + at, live, 0.0)
    log_decay = log_decay_of(raw, tl.load(rate + head), tl.load(bias + head))
    return (
        tl.where(live, log_decay, 0.0),
        tl.sigmoid(strength.to(tl.float32)),
        tl.cast(0.0, tl.float32),
    )


@triton.jit
def invert(lower, SIZE: tl.constexpr, DTYPE: tl.constexpr):
    """(I + lower)^-1 for a strictly lower triangle, by doubling the inverted diagonal blocks.

    Unlike a power series this stays stable when keys repeat. Every entry is within [-1, 1],
    so 16-bit models can use float16 here, which has three more bits than bfloat16.
    """
    i, j = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    inverse = tl.where(i == j, 1.0, tl.where((i ^ j) == 1, -lower, 0.0)).to(DTYPE)
    lower = lower.to(DTYPE)
    for level in range(1, 6):
        joining = tl.where((i ^ j) >> level == 1, lower, 0.0).to(DTYPE)
        inverse = (inverse - dot(dot(inverse, joining).to(DTYPE), inverse)).to(DTYPE)
    return inverse


@triton.jit
def _prepare(
    query, key, decay, write, rate, bias, solvers, mixers, scales, pieces,
    token_stride, gate_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, BLOCK_KEY: tl.constexpr,
    PIECE: tl.constexpr,
):  # fmt: skip
    """All of a piece's work that does not depend on the state, so that pieces run in parallel."""
    tl.static_assert(PIECE == 64, "invert doubles six times")
    piece, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    if tl.load(pieces + 4 * piece + 1) == 0:
        return
    steps, ks = tl.arange(0, PIECE), tl.arange(0, BLOCK_KEY)[None, :]
    tokens = tl.load(pieces + 4 * piece).to(tl.int64) + steps
    live = steps < tl.load(pieces + 4 * piece + 1)
    key_at = tokens[:, None] * token_stride + head // (HEADS // GROUPS) * KEY + ks
    q = tl.load(query + key_at, live[:, None] & (ks < KEY), other=0.0)
    k = tl.load(key + key_at, live[:, None] & (ks < KEY), other=0.0)
    q_scale = tl.rsqrt(tl.sum(q.to(tl.float32) * q.to(tl.float32), 1) + 1e-6) * KEY**-0.5
    k_scale = tl.rsqrt(tl.sum(k.to(tl.float32) * k.to(tl.float32), 1) + 1e-6)
    log_decay, strength, _ = _gates(
        (decay, write, rate, bias), gate_stride, tokens, live, head, None
    )
    elapsed = tl.cumsum(log_decay, 0)

    i, j = steps[:, None], steps[None, :]
    gaps = tl.where(i >= j, elapsed[:, None] - elapsed[None, :], -float("inf"))
    between = tl.exp(gaps) * k_scale[None, :]
    at = (tokens * HEADS + head)[:, None] * PIECE + j
    tl.store(mixers + at, dot(q, tl.trans(k)) * between * q_scale[:, None], live[:, None])
    lower = tl.where(i > j, dot(k, tl.trans(k)) * between * (strength * k_scale)[:, None], 0.0)
    solver = invert(lower, PIECE, solvers.dtype.element_ty).to(tl.float32) * strength[None, :]
    tl.store(solvers + at, solver, live[:, None])
    own, total = scales + (piece * HEADS + head) * 4 * PIECE + steps, tl.sum(log_decay)
    tl.store(own, q_scale * tl.exp(elapsed))
    tl.store(own + PIECE, k_scale * tl.exp(elapsed))
    tl.store(own + 2 * PIECE, tl.where(live, k_scale * tl.exp(total - elapsed), 0.0))
    tl.store(own + 3 * PIECE, tl.exp(total))


@triton.jit(do_not_specialize=["num_stepped"])
def _scan(
    query, key, value, solvers, mixers, scales, channels, states, out, sources, targets,
    piece_offsets, pieces, num_stepped, token_stride, state_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Carry one slice of a state through a prefill's pieces. It stays in float32 registers."""
    head, prefill = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(piece_offsets + prefill), tl.load(piece_offsets + prefill + 1)
    if begin == end:
        return
    ks, vs = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    steps = tl.arange(0, PIECE)
    state, place = open_state(
        states, sources, num_stepped, prefill, state_stride, head, ks, vs, KEY, VALUE
    )

    key_stride = token_stride if channels is None else HEADS * KEY
    key_at, value_at = token_offsets(
        steps, head, ks, vs, key_stride, token_stride, GROUPS, HEADS, KEY, VALUE
    )
    square_at = (steps[:, None] * HEADS + head) * PIECE + steps[None, :]
    out_at = (steps[:, None] * HEADS + head) * VALUE + vs[None, :]
    for piece in tl.range(begin, end, num_stages=STAGES):
        first = tl.load(pieces + 4 * piece).to(tl.int64)
        live = (steps < tl.load(pieces + 4 * piece + 1))[:, None]
        in_key, in_value = live & (ks < KEY)[None, :], live & (vs < VALUE)[None, :]
        q = tl.load(query + first * key_stride + key_at, in_key, other=0.0)
        k = tl.load(key + first * key_stride + key_at, in_key, other=0.0)
        v = tl.load(value + first * token_stride + value_at, in_value, other=0.0)
        solver = tl.load(solvers + first * HEADS * PIECE + square_at, live, other=0.0)
        if STAGES > 1:
            mixer = tl.load(mixers + first * HEADS * PIECE + square_at, live, other=0.0)
        own = scales + (piece * HEADS + head) * 4 * PIECE
        q_in, k_in = tl.load(own + steps), tl.load(own + PIECE + steps)
        k_out = tl.load(own + 2 * PIECE + steps)
        if channels is None:
            kept = tl.load(own + 3 * PIECE)
        else:
            kept = tl.load(channels[1] + (piece * HEADS + head) * KEY + ks, ks < KEY, other=0.0)
            kept = kept[:, None]

        narrow = state.to(q.dtype)
        wanted = (v.to(tl.float32) - dot(k, narrow) * k_in[:, None]).to(q.dtype)
        corrections = dot(solver.to(q.dtype), wanted)
        if solver.dtype != q.dtype:
            # Add back the bits that bfloat16 dropped: on a run of equal keys their loss adds up
            # to 5%. A float16 product could overflow, and Triton 3.6 miscompiles a tf32 one here.
            dropped = solver.to(tl.float32) - solver.to(q.dtype).to(tl.float32)
            corrections = dot(dropped.to(q.dtype), wanted, corrections)
        if STAGES == 1:
            # Loaded with the others, it would overfill a small GPU's shared memory in float32.
            mixer = tl.load(mixers + first * HEADS * PIECE + square_at, live, other=0.0)
        read = dot(mixer, corrections.to(q.dtype), dot(q, narrow) * q_in[:, None])
        if channels is not None:
            k = tl.load(channels[0] + first * key_stride + key_at, in_key, other=0.0)
        state = dot(tl.trans(k), (corrections * k_out[:, None]).to(q.dtype), state * kept)
        tl.store(out + first * HEADS * VALUE + out_at, read, in_value)
        save_snapshot(state, place, pieces, piece)
    close_state(state, place, targets, num_stepped, prefill)


class Prepared(NamedTuple):
    """What the scan needs of each piece. The first two are [tokens, heads, tokens of a piece]."""

    solvers: Tensor
    """From what the state fails to recall of each value, to the corrections that are written."""
    mixers: Tensor
    """From those corrections to the outputs."""
    scales: Tensor
    """[pieces, heads, 4, tokens of a piece]: factors for queries and keys that read the state,
    for keys that write it, and for the state itself."""

    @classmethod
    def empty(cls, value: Tensor, layout: Layout) -> "Prepared":
        tokens, heads, _ = value.shape
        mixers, wide = value.new_empty(tokens, heads, PIECE_TOKENS), value.dtype == torch.float32
        solvers = torch.empty_like(mixers, dtype=torch.float32 if wide else torch.float16)
        scales = value.new_empty(len(layout.pieces), heads, 4, PIECE_TOKENS, dtype=torch.float32)
        return cls(solvers, mixers, scales)


def scan_pieces(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    prepared: Prepared,
    states: Tensor,
    out: Tensor,
    layout: Layout,
    channels: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Write the prefills' outputs and states.

    Where each key channel has its own decay, no factor for a whole token can stand for it. `query`
    and `key` then come decayed from their piece's start. `channels` has the keys decayed to its
    end, and the share of each channel that the state keeps, as [pieces, heads, key size].
    """
    grid, rows = scan_slices(value, layout)
    _scan[grid](
        query, key, value, *prepared, channels, states, out, layout.sources, layout.targets,
        layout.piece_offsets, layout.pieces, layout.num_stepped, value.stride(0), states.stride(0),
        *sizes_of(key, value), rows, PIECE_TOKENS, scan_stages(key),
        num_warps=8 if value.dtype == torch.float32 else 4,
    )  # fmt: skip


def gated_delta_rule(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: DeltaGates,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> Tensor:
    gate_stride = gates.decay.stride(0)
    out = step_with_log((_gates, True), query, key, value, gates, gate_stride, states, log, layout)
    if layout.num_prefills:
        (_, groups, key_size), heads = key.shape, value.shape[1]
        prepared, wide = Prepared.empty(value, layout), value.dtype == torch.float32
        _prepare[(len(layout.pieces) * heads,)](
            query, key, *gates, *prepared, layout.pieces, value.stride(0), gate_stride, groups,
            heads, key_size, padded(key_size), PIECE_TOKENS, num_warps=16 if wide else 4,
            maxnreg=None if wide else _MAX_REGISTERS,
        )  # fmt: skip
        scan_pieces(query, key, value, prepared, states, out, layout)
    return out
