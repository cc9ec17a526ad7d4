"""Projections of a few tokens, where only reading the weights takes time. cuBLAS does the rest."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start, prefetch
from plait.kernels.gpu.pointwise import silu_gate

MAX_TOKENS = 64
# Read ahead while earlier kernels still run. L2 keeps about this much until it is used.
PREFETCH_BYTES = 16 << 20


class Blocking(NamedTuple):
    outputs: int
    inputs: int
    stages: int
    warps: int


def blocking_for(rows: int, outputs: int, inputs: int, gated: bool) -> Blocking:
    if gated:
        return Blocking(32, 128, 4, 4)
    return Blocking(64, 128, 4, 4) if outputs > 8192 else Blocking(32, 256, 4, 4)


@triton.jit(do_not_specialize=["num_tokens"])
def _project(
    x, weight, bias, out, num_tokens, outputs,
    INPUTS: tl.constexpr, GATED: tl.constexpr, AHEAD: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, THREADS: tl.constexpr,
):  # fmt: skip
    """If GATED, a block's rows alternate between the two halves of `weight`."""
    ROWS: tl.constexpr = BLOCK_OUTPUTS * (1 + GATED)
    first = tl.program_id(0) * BLOCK_OUTPUTS
    if AHEAD > 0:
        each: tl.constexpr = AHEAD * ROWS // THREADS
        threads = tl.arange(0, THREADS)
        starts = _rows(weight, first, threads % ROWS, outputs, INPUTS, GATED)
        prefetch(starts + threads // ROWS * each, 2 * each)
    await_inputs()
    tokens, inputs = tl.arange(0, BLOCK_TOKENS)[:, None], tl.arange(0, BLOCK_INPUTS)[None, :]
    rows = _rows(weight, first, tl.arange(0, ROWS), outputs, INPUTS, GATED)[:, None] + inputs
    own_x = x + tl.minimum(tokens, num_tokens - 1) * INPUTS + inputs
    total = tl.zeros([BLOCK_TOKENS, ROWS], tl.float32)
    for done in range(0, INPUTS, BLOCK_INPUTS):
        if INPUTS % BLOCK_INPUTS:
            left = inputs < INPUTS - done
            part, tile = tl.load(own_x + done, left, 0.0), tl.load(rows + done, left, 0.0)
        else:
            part, tile = tl.load(own_x + done), tl.load(rows + done)
        total = dot(part, tl.trans(tile), total)
    let_next_start()
    columns = first + tl.arange(0, BLOCK_OUTPUTS)[None, :]
    if GATED:
        gate, value = tl.split(tl.reshape(total, BLOCK_TOKENS, BLOCK_OUTPUTS, 2))
        result = gate * tl.sigmoid(gate) * value
    else:
        result = total
    if bias is not None:
        result += tl.load(bias + columns, columns < outputs)
    tl.store(out + tokens * outputs + columns, result, (tokens < num_tokens) & (columns < outputs))


@triton.jit
def _rows(weight, first, offsets, outputs, INPUTS: tl.constexpr, GATED: tl.constexpr):
    """Rows past the end repeat the last, so that no load needs a mask."""
    rows = tl.minimum(first + offsets // (1 + GATED), outputs - 1) + offsets % (1 + GATED) * outputs
    return weight + rows.to(tl.int64) * INPUTS


def _suits(x: Tensor, weight: Tensor) -> bool:
    aligned = x.is_contiguous() and weight.is_contiguous() and x.shape[1] % 16 == 0
    return 0 < len(x) <= MAX_TOKENS and x.itemsize == 2 and aligned


def _launch(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, gated: bool) -> Tensor:
    (tokens, inputs), outputs = x.shape, out.shape[1]
    own = blocking_for(padded(tokens), outputs, inputs, gated)
    # Of each row, in items: a power of two, so that every thread's part is aligned.
    ahead = 1 << min(inputs, max(1, PREFETCH_BYTES // 2 // len(weight))).bit_length() - 1
    threads = max(32 * own.warps, own.outputs * (1 + gated))
    _project[(triton.cdiv(outputs, own.outputs),)](
        x, weight, bias, out, tokens, outputs, inputs, gated, ahead * (ahead >= 128),
        padded(tokens), own.outputs, min(own.inputs, padded(inputs)), threads,
        num_warps=own.warps, num_stages=own.stages, **early(),
    )  # fmt: skip
    return out


def linear(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    if _suits(x, weight):
        return _launch(
            x, weight, bias, x.new_empty(len(x), len(weight)) if out is None else out, False
        )
    return F.linear(x, weight, bias) if out is None else torch.mm(x, weight.T, out=out)


def gated_linear(x: Tensor, weight: Tensor) -> Tensor:
    if _suits(x, weight):
        return _launch(x, weight, None, x.new_empty(len(x), len(weight) // 2), True)
    return silu_gate(F.linear(x, weight))
