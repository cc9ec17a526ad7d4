"""Mamba2's selective scan: a single step for decode, and one pass over pieces for prefill."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import current_gpu
from plait.kernels.gpu.log_step import step_with_log
from plait.kernels.gpu.matmul import dot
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
from plait.kernels.interface import ScanGates, StateLog
from plait.kernels.layout import PIECE_TOKENS, Layout


@triton.jit
def _time_step(time, bias, min_step, max_step):
    return tl.minimum(tl.maximum(softplus(time.to(tl.float32) + bias), min_step), max_step)


@triton.jit
def _gates(gates, time_stride, tokens, live, head, SIZES: tl.constexpr):
    time, rate, bias, skip, min_step, max_step = gates
    times = tl.load(time + tokens * time_stride + head, live, 0.0)
    step = tl.where(live, _time_step(times, tl.load(bias + head), min_step, max_step), 0.0)
    return -tl.load(rate + head) * step, step, tl.load(skip + head)


@triton.jit(do_not_specialize=["num_stepped"])
def _scan(
    query, key, value, time, rate, bias, skip, min_step, max_step, states, out, sources, targets,
    piece_offsets, pieces, num_stepped, token_stride, time_stride, state_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr, PIECE: tl.constexpr, STAGES: tl.constexpr,
    PARTS: tl.constexpr,
):  # fmt: skip
    """Carry one slice of a state through a prefill's pieces. It stays in float32 registers.

    A piece is taken in `PARTS` parts. One that lies past its end leaves the state as it is.
    """
    TILE: tl.constexpr = PIECE // PARTS
    head, prefill = tl.program_id(1), tl.program_id(2)
    begin, end = tl.load(piece_offsets + prefill), tl.load(piece_offsets + prefill + 1)
    if begin == end:
        return
    ks, vs = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    steps = tl.arange(0, TILE)
    state, place = open_state(
        states, sources, num_stepped, prefill, state_stride, head, ks, vs, KEY, VALUE
    )
    own_rate, own_bias, own_skip = tl.load(rate + head), tl.load(bias + head), tl.load(skip + head)

    key_at, value_at = token_offsets(
        steps, head, ks, vs, token_stride, token_stride, GROUPS, HEADS, KEY, VALUE
    )
    out_at = (steps[:, None] * HEADS + head) * VALUE + vs[None, :]
    for part in tl.range(begin * PARTS, end * PARTS, num_stages=STAGES):
        piece, done = part // PARTS, part % PARTS * TILE
        first = tl.load(pieces + 4 * piece).to(tl.int64) + done
        live = steps < tl.load(pieces + 4 * piece + 1) - done
        in_key = live[:, None] & (ks < KEY)[None, :]
        in_value = live[:, None] & (vs < VALUE)[None, :]
        q = tl.load(query + first * token_stride + key_at, in_key, other=0.0)
        k = tl.load(key + first * token_stride + key_at, in_key, other=0.0)
        v = tl.load(value + first * token_stride + value_at, in_value, other=0.0)
        times = tl.load(time + (first + steps) * time_stride + head, live, other=0.0)
        step = tl.where(live, _time_step(times, own_bias, min_step, max_step), 0.0)
        elapsed = tl.cumsum(-own_rate * step, 0)
        # The last entry itself: a sum in another order would not cancel against it exactly.
        total = tl.sum(tl.where(steps == TILE - 1, elapsed, 0.0))

        gaps = elapsed[:, None] - elapsed[None, :]
        between = tl.exp(tl.where(steps[:, None] >= steps[None, :], gaps, -float("inf")))
        mixer = (dot(q, tl.trans(k)) * between * step[None, :]).to(q.dtype)
        read = dot(mixer, v, dot(q, state.to(q.dtype)) * tl.exp(elapsed)[:, None])
        written = v.to(tl.float32) * (step * tl.exp(total - elapsed))[:, None]
        state = dot(tl.trans(k), written.to(q.dtype), state * tl.exp(total))
        tl.store(out + first * HEADS * VALUE + out_at, read + own_skip * v.to(tl.float32), in_value)
        # Each part stores it, and the last one's stays.
        save_snapshot(state, place, pieces, piece)
    close_state(state, place, targets, num_stepped, prefill)


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: ScanGates,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> Tensor:
    time_stride = gates.time.stride(0)
    out = step_with_log((_gates, False), query, key, value, gates, time_stride, states, log, layout)
    if layout.num_prefills:
        sizes, (grid, rows) = sizes_of(key, value), scan_slices(value, layout)
        block_key, wide = sizes[-1], value.dtype == torch.float32
        # A program holds its slice of the state, and each token's query, key and value.
        state_bytes = block_key * rows * value.itemsize
        token_bytes = (2 * block_key + rows) * value.itemsize
        parts = PIECE_TOKENS // current_gpu().fit_tile(PIECE_TOKENS, state_bytes, token_bytes)
        _scan[grid](
            query, key, value, *gates, states, out, layout.sources, layout.targets,
            layout.piece_offsets, layout.pieces, layout.num_stepped, value.stride(0), time_stride,
            states.stride(0), *sizes, rows, PIECE_TOKENS, scan_stages(key), parts,
            num_warps=16 if wide else 4,
        )  # fmt: skip
    return out
