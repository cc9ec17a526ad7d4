"""What attention kernels share: a running softmax in base 2, and splits of a decode's context."""

import math
from collections.abc import Callable

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.overlap import begin_short, early
from plait.kernels.layout import SPLIT_UNIT_TOKENS, Layout

_UNIT = tl.constexpr(SPLIT_UNIT_TOKENS)


@triton.jit
def fold(total, weight, peak, scores, scale, values):
    """Add a tile of context to each query's weighted `total`, which is relative to its `peak`."""
    new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
    shares = tl.exp2(scores * scale - new_peak[:, None])
    kept = tl.exp2(peak - new_peak)
    total = dot(shares.to(values.dtype), values, total * kept[:, None])
    return total, weight * kept + tl.sum(shares, 1), new_peak


@triton.jit
def _used_splits(planned, length, MIN_UNITS: tl.constexpr):
    return tl.minimum(planned, (length + MIN_UNITS * _UNIT - 1) // (MIN_UNITS * _UNIT))


@triton.jit
def split_span(split, length, MIN_UNITS: tl.constexpr):
    """Where the entry `split` begins and ends, and its workspace row: -1 if it is the only one.

    If the planned splits are shorter than `MIN_UNITS`, fewer are used and the last are empty.
    """
    place, planned, row = tl.load(split + 1), tl.load(split + 2), tl.load(split + 3)
    count, units = _used_splits(planned, length, MIN_UNITS), (length + _UNIT - 1) // _UNIT
    end = tl.minimum((place + 1) * units // count * _UNIT, length)
    return place * units // count * _UNIT, end, tl.where(planned > 1, row, -1)


@triton.jit
def _merge_splits(
    partials, log_weights, gate, out, merges, positions, gate_token_stride, gate_head_stride,
    MIN_UNITS: tl.constexpr, HEADS: tl.constexpr, SIZE: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    begin_short()
    merge = merges + 4 * tl.program_id(0)
    token, planned, begin = tl.load(merge), tl.load(merge + 2), tl.load(merge + 3)
    if token < 0:
        return
    heads = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[None, :, None]
    columns = tl.program_id(2) * BLOCK + tl.arange(0, BLOCK)[None, None, :]
    # A run is split by the length of its first token.
    length = tl.load(positions + token) + 1 - tl.load(merge + 1)
    end = begin + _used_splits(planned, length, MIN_UNITS)
    total = tl.zeros([1, BLOCK_HEADS, BLOCK], tl.float32)
    weight = tl.zeros([1, BLOCK_HEADS, 1], tl.float32)
    peak = weight - float("inf")
    for first in range(begin, end, BLOCK_SPLITS):
        splits = first + tl.arange(0, BLOCK_SPLITS)[:, None, None]
        at, real = splits * HEADS + heads, splits < end
        logs = tl.load(log_weights + at, real, other=-float("inf"))
        parts = tl.load(partials + at * SIZE + columns, real & (columns < SIZE), other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs, 0, keep_dims=True))
        shares, kept = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(parts * shares, 0, keep_dims=True)
        weight, peak = weight * kept + tl.sum(shares, 0, keep_dims=True), new_peak
    total /= weight
    if gate is not None:
        gates = gate + token * gate_token_stride + heads * gate_head_stride + columns
        total *= tl.sigmoid(tl.load(gates, columns < SIZE).to(tl.float32))
    tl.store(out + (token * HEADS + heads) * SIZE + columns, total, columns < SIZE)


def run_splits(
    attend: Callable[[Tensor, Tensor, Tensor], object],
    gate: Tensor | None,
    out: Tensor,
    layout: Layout,
    min_units: int = 1,
) -> None:
    """`attend` takes a domain's splits, room for their results, and room for their log weights."""
    (_, heads, size), wanted = out.shape, layout.splits.shape[1] - layout.num_decodes
    rows = wanted * layout.longest_run * heads
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    # A few decodes have many splits each, which one program would take too long over.
    tile = (128, 1, 32) if wanted > 16 * layout.num_runs else (16, 1, 256)
    if size > 256:
        # A latent's results would take tens of thousands of those programs.
        tile = (32, 1, 256) if wanted > 32 * layout.num_runs else (4, math.gcd(heads, 4), 512)
    block_splits, block_heads, block = tile
    block = min(block, padded(size))

    def run(domain: int, workspace: Tensor) -> None:
        results = workspace[: rows * size], workspace[rows * size :]
        attend(layout.splits[domain], *results)
        _merge_splits[layout.merges.shape[1], heads // block_heads, triton.cdiv(size, block)](
            *results, gate, out, layout.merges[domain], layout.positions, *gate_strides, min_units,
            heads, size, block_splits, block_heads, block, **early(),
        )  # fmt: skip

    if layout.domain_streams:
        layout.domain_streams.fork(run)
    else:
        run(0, out.new_empty(rows * (size + 1), dtype=torch.float32))
