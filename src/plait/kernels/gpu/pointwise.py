"""Norms and gates."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.overlap import begin_short, early


@triton.jit
def _rms_norm(x, update, gain, out, eps, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    begin_short()
    columns = tl.arange(0, BLOCK)
    inside = columns < WIDTH
    at = tl.program_id(0).to(tl.int64) * WIDTH + columns
    row = tl.load(x + at, inside, other=0.0)
    gains = tl.load(gain + columns, inside)
    if update is not None:
        added = tl.load(update + at, inside, other=0.0)
        row = (row.to(tl.float32) + added.to(tl.float32)).to(row.dtype)
        tl.store(x + at, row, inside)
    wide = row.to(tl.float32)
    tl.store(out + at, wide * tl.rsqrt(tl.sum(wide * wide) / WIDTH + eps) * gains, inside)


def rms_norm(x: Tensor, gain: Tensor, eps: float, update: Tensor | None = None) -> Tensor:
    assert x.is_contiguous() and (update is None or update.is_contiguous())
    out, block = torch.empty_like(x), triton.next_power_of_2(x.shape[1])
    warps = min(16, max(1, block // 512))
    _rms_norm[(len(x),)](x, update, gain, out, eps, x.shape[1], block, num_warps=warps, **early())
    return out


@triton.jit
def _gated_rms_norm(
    x, gate, gain, out, eps, gate_stride,
    GAIN_STRIDE: tl.constexpr, GATE_FIRST: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    begin_short()
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    columns = tl.arange(0, BLOCK)[None, :]
    inside, within = (heads < HEADS) & (columns < SIZE), heads * SIZE + columns
    wide = tl.load(x + token * HEADS * SIZE + within, inside, other=0.0).to(tl.float32)
    gates = tl.load(gate + token * gate_stride + within, inside, other=0.0).to(tl.float32)
    gains = tl.load(gain + heads * GAIN_STRIDE + columns, inside)
    gated = wide * gates * tl.sigmoid(gates)
    measured = gated if GATE_FIRST else wide
    scale = tl.rsqrt(tl.sum(measured * measured, 1) / SIZE + eps)[:, None]
    tl.store(out + token * HEADS * SIZE + within, gated * scale * gains, inside)


def gated_rms_norm(
    x: Tensor, gate: Tensor, gain: Tensor, eps: float, gate_first: bool = False
) -> Tensor:
    tokens, heads, size = x.shape
    assert x.is_contiguous() and gate[0].is_contiguous()
    out, block = torch.empty_like(x), triton.next_power_of_2(size)
    block_heads = max(1, 2048 // block)
    _gated_rms_norm[tokens, triton.cdiv(heads, block_heads)](
        x, gate, gain, out, eps, gate.stride(0), size if gain.ndim == 2 else 0, gate_first,
        heads, size, block_heads, block, **early(),
    )  # fmt: skip
    return out


@triton.jit
def _silu_gate(x, out, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    begin_short()
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside = columns < WIDTH
    gate = tl.load(x + token * 2 * WIDTH + columns, inside).to(tl.float32)
    value = tl.load(x + (token * 2 + 1) * WIDTH + columns, inside).to(tl.float32)
    tl.store(out + token * WIDTH + columns, gate * tl.sigmoid(gate) * value, inside)


def silu_gate(x: Tensor) -> Tensor:
    assert x.is_contiguous()
    width, block = x.shape[1] // 2, 2048
    out = x.new_empty(len(x), width)
    _silu_gate[len(x), triton.cdiv(width, block)](x, out, width, block, **early())
    return out
