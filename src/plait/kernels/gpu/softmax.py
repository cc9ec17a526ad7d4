"""What attention kernels share: a running softmax in base 2, and splits of a decode's context."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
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
def _used_splits(own_offsets, length, MIN_UNITS: tl.constexpr):
    planned = tl.load(own_offsets + 1) - tl.load(own_offsets)
    return tl.minimum(planned, (length + MIN_UNITS * _UNIT - 1) // (MIN_UNITS * _UNIT))


@triton.jit
def split_span(split, own_offsets, length, MIN_UNITS: tl.constexpr):
    """Where a split begins and ends. `own_offsets` points at its owner's `split_offsets`.

    If the planned splits are shorter than `MIN_UNITS`, fewer are used and the last are empty.
    """
    first_split, num_splits = tl.load(own_offsets), _used_splits(own_offsets, length, MIN_UNITS)
    units = (length + _UNIT - 1) // _UNIT
    begin = (split - first_split) * units // num_splits * _UNIT
    return begin, tl.minimum((split - first_split + 1) * units // num_splits * _UNIT, length)


@triton.jit
def _merge_splits(
    partials, log_weights, gate, out, split_offsets, positions, gate_token_stride, gate_head_stride,
    MIN_UNITS: tl.constexpr,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    begin = tl.load(split_offsets + token)
    end = begin + _used_splits(split_offsets + token, tl.load(positions + token) + 1, MIN_UNITS)
    total, weight, peak = tl.zeros([BLOCK], tl.float32), 0.0, -float("inf")
    for first in range(begin, end, BLOCK_SPLITS):
        splits = first + tl.arange(0, BLOCK_SPLITS)
        at, real = splits * HEADS + head, splits < end
        logs = tl.load(log_weights + at, real, other=-float("inf"))
        inside = real[:, None] & (columns < SIZE)[None, :]
        parts = tl.load(partials + at[:, None] * SIZE + columns[None, :], inside, other=0.0)
        new_peak = tl.maximum(peak, tl.max(logs))
        shares, kept = tl.exp2(logs - new_peak), tl.exp2(peak - new_peak)
        total = total * kept + tl.sum(parts * shares[:, None], 0)
        weight, peak = weight * kept + tl.sum(shares), new_peak
    total /= weight
    if gate is not None:
        gates = gate + token * gate_token_stride + head * gate_head_stride + columns
        total *= tl.sigmoid(tl.load(gates, columns < SIZE).to(tl.float32))
    tl.store(out + (token * HEADS + head) * SIZE + columns, total, columns < SIZE)


def empty_partials(out: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
    """Room for each split's result, and for the logarithm of its weight."""
    shape = len(layout.split_owners), *out.shape[1:]
    return out.new_empty(shape, dtype=torch.float32), out.new_empty(shape[:2], dtype=torch.float32)


def merge_splits(
    partials: Tensor,
    log_weights: Tensor,
    gate: Tensor | None,
    out: Tensor,
    layout: Layout,
    min_units: int = 1,
) -> None:
    _, heads, size = out.shape
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    block_splits = 16 if size <= 256 else 4
    _merge_splits[layout.num_decodes, heads](
        partials, log_weights, gate, out, layout.split_offsets, layout.positions, *gate_strides,
        min_units, heads, size, block_splits, padded(size),
    )  # fmt: skip
