"""Residual streams: one launch adds a layer's output and norms them, and two mix them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.overlap import await_inputs, begin_short, early, let_next_start
from plait.kernels.gpu.tiles import FEW_TOKENS
from plait.kernels.interface import StreamUpdate


@triton.jit
def _norm(
    x, update, gates, gain, out, eps, gate_stride,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    let_next_start()
    token, stream = tl.program_id(0).to(tl.int64), tl.program_id(1)
    columns = tl.arange(0, BLOCK)
    inside, at = columns < WIDTH, (token * STREAMS + stream) * WIDTH + columns
    if gain is not None:
        gains = tl.load(gain + stream * WIDTH + columns, inside, other=0.0)
    await_inputs()
    row = tl.load(x + at, inside, other=0.0)
    if update is not None:
        logit = tl.load(gates + token * gate_stride + stream).to(tl.float32)
        added = tl.load(update + token * WIDTH + columns, inside, other=0.0).to(tl.float32)
        row = (row.to(tl.float32) + 2 * tl.sigmoid(logit / STREAMS) * added).to(row.dtype)
        tl.store(x + at, row, inside)
    if gain is not None:
        wide = row.to(tl.float32)
        tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains, inside)


def norm_streams(
    x: Tensor, gain: Tensor | None, eps: float, update: StreamUpdate | None = None
) -> Tensor:
    assert x.is_contiguous() and (update is None or update.values.is_contiguous())
    (tokens, streams, width), out = x.shape, x if gain is None else torch.empty_like(x)
    block = triton.next_power_of_2(width)
    _norm[tokens, streams](
        x, *(update or (None, None)), gain, out, eps, update.gates.stride(0) if update else 0,
        streams, width, block, num_warps=min(16, max(1, block // 512)), **early(),
    )  # fmt: skip
    return out


@triton.jit
def _activate(low, out, stride, STREAMS: tl.constexpr, RANK: tl.constexpr, BLOCK: tl.constexpr):
    """Once for a token. In `_mix`, this would take most of each program's time."""
    begin_short()
    token, ranks = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    inner = tl.load(low + token * stride + ranks, ranks < RANK).to(tl.float32) / STREAMS
    tl.store(out + token * RANK + ranks, inner * tl.sigmoid(inner), ranks < RANK)


@triton.jit(do_not_specialize=["num_tokens"])
def _mix(
    normed, low, up, out, num_tokens,
    STREAMS: tl.constexpr, WIDTH: tl.constexpr, RANK: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_STREAMS: tl.constexpr, BLOCK: tl.constexpr, BLOCK_RANK: tl.constexpr,
):  # fmt: skip
    """A program has the same columns of every stream, so their shares never reach memory."""
    begin_short()
    tokens = (tl.program_id(1).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    cells, live = tl.arange(0, BLOCK_STREAMS * BLOCK), tokens < num_tokens
    streams, columns = cells // BLOCK, tl.program_id(0) * BLOCK + cells % BLOCK
    rows, real = streams * WIDTH + columns, (streams < STREAMS) & (columns < WIDTH)
    logits = tl.zeros([BLOCK_TOKENS, BLOCK_STREAMS * BLOCK], tl.float32)
    for first in range(0, RANK, BLOCK_RANK):
        ranks = first + tl.arange(0, BLOCK_RANK)[None, :]
        inner = tl.load(low + tokens * RANK + ranks, live & (ranks < RANK), other=0.0)
        tile = tl.load(up + rows[:, None] * RANK + ranks, real[:, None] & (ranks < RANK), other=0.0)
        logits = dot(inner, tl.trans(tile), logits)
    own = tl.load(normed + tokens * STREAMS * WIDTH + rows[None, :], live & real[None, :], 0.0)
    mixed = (tl.sigmoid(logits) * own.to(tl.float32)).reshape(BLOCK_TOKENS, BLOCK_STREAMS, BLOCK)
    into = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + tokens * WIDTH + into, tl.sum(mixed, 1) / STREAMS, live & (into < WIDTH))


def mix_streams(normed: Tensor, low: Tensor, up: Tensor) -> Tensor:
    assert normed.is_contiguous() and up.is_contiguous()
    (tokens, streams, width), rank = normed.shape, up.shape[1]
    out, block_streams = normed.new_empty(tokens, width), triton.next_power_of_2(streams)
    # Few tokens wait on the weights, which many narrow programs read soonest.
    is_narrow = tokens <= FEW_TOKENS or normed.itemsize == 4
    block, block_tokens = max(1, (64 if is_narrow else 128) // block_streams), 64
    if is_narrow:
        block_tokens = min(padded(tokens), 32)
    inner = up.new_empty(tokens, rank)
    _activate[(tokens,)](low, inner, low.stride(0), streams, rank, padded(rank), **early())
    _mix[triton.cdiv(width, block), triton.cdiv(tokens, block_tokens)](
        normed, inner, up, out, tokens, streams, width, rank, block_tokens,
        block_streams, block, min(64, padded(rank)), num_stages=4 if is_narrow else 3, **early(),
    )  # fmt: skip
    return out
