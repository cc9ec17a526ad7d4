"""RocketKV's decode step: attend to the groups of tokens whose scores have the best bound."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.softmax import fold
from plait.kernels.interface import KvPages, Selection
from plait.kernels.layout import Layout

_NO_GROUP = tl.constexpr(-(2**62) * 2)


@triton.jit
def _ranked(scores, groups):
    """Integers that sort as `scores` do, with the group in their low half."""
    bits = scores.to(tl.int32, bitcast=True)
    return ((bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32) | groups.to(tl.int64)


@triton.jit(do_not_specialize=["table_stride", "dense_tokens"])
def _choose(
    probes, keys, chosen, page_table, rows, positions, dense_tokens, page_stride, table_stride,
    KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, GROUP: tl.constexpr,
    BLOCK: tl.constexpr, BLOCK_GROUPS: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    """Keeps the best groups so far, and merges as many new ones into them at a time."""
    COUNT: tl.constexpr = PARTS * BLOCK_GROUPS
    token, kv_head = tl.program_id(0), tl.program_id(1)
    position = tl.load(positions + token)
    if position < dense_tokens:
        return
    own, columns = token * KV_HEADS + kv_head, tl.arange(0, BLOCK)[None, :]
    probe = tl.load(probes + own * SIZE + columns, columns < SIZE, other=0.0)
    table, whole = page_table + tl.load(rows + token) * table_stride, position // GROUP
    best = tl.full([COUNT], _NO_GROUP, tl.int64)
    for first in range(0, whole, COUNT):
        new = tl.full([PARTS, BLOCK_GROUPS], _NO_GROUP, tl.int64)
        for part in range(PARTS):
            groups = first + part * BLOCK_GROUPS + tl.arange(0, BLOCK_GROUPS)
            live, starts = groups < whole, groups * GROUP
            pages = tl.load(table + starts // PAGE, live, other=0).to(tl.int64) * page_stride
            cells = keys + (pages + (starts % PAGE * KV_HEADS + kv_head) * SIZE)[:, None] + columns
            bound = tl.full([BLOCK_GROUPS, BLOCK], -float("inf"), tl.float32)
            for member in tl.static_range(GROUP):
                inside = live[:, None] & (columns < SIZE)
                key = tl.load(cells + member * KV_HEADS * SIZE, inside, other=0.0)
                bound = tl.maximum(bound, key.to(tl.float32) * probe)
            ranked = tl.where(live, _ranked(tl.sum(bound, 1), groups), _NO_GROUP)
            new = tl.where(tl.arange(0, PARTS)[:, None] == part, ranked[None, :], new)
        both = tl.reshape(tl.join(best, tl.reshape(new, [COUNT])), [2 * COUNT])
        best = tl.topk(both, COUNT)
    tl.store(chosen + own * COUNT + tl.arange(0, COUNT), best.to(tl.int32))


@triton.jit(do_not_specialize=["table_stride", "dense_tokens", "most"])
def _attend_chosen(
    query, keys, values, chosen, gate, out, page_table, rows, positions, dense_tokens, most, scale,
    page_stride, table_stride, gate_token_stride, gate_head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    GROUP: tl.constexpr, BLOCK: tl.constexpr, COUNT: tl.constexpr, BLOCK_HEADS: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    token, kv_head = tl.program_id(0), tl.program_id(1)
    members, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    heads = kv_head * (HEADS // KV_HEADS) + members
    real = (members < HEADS // KV_HEADS) & (columns < SIZE)
    queries = tl.load(query + (token * HEADS + heads) * SIZE + columns, real, other=0.0)
    position, table = tl.load(positions + token), page_table + tl.load(rows + token) * table_stride
    # The chosen groups come first, then a run to the end: the last group, or else everything.
    sparse = position >= dense_tokens
    listed = tl.where(sparse, tl.minimum(position // GROUP, most) * GROUP, 0)
    run = tl.where(sparse, position // GROUP * GROUP, 0)
    count = listed + position + 1 - run
    total = tl.zeros([BLOCK_HEADS, BLOCK], tl.float32)
    weight = tl.zeros([BLOCK_HEADS], tl.float32)
    peak = tl.full([BLOCK_HEADS], -float("inf"), tl.float32)
    for first in range(0, count, TILE):
        entries = first + tl.arange(0, TILE)
        own = chosen + (token * KV_HEADS + kv_head) * COUNT + entries // GROUP
        at = tl.load(own, entries < listed, other=0) * GROUP + entries % GROUP
        at, live = tl.where(entries < listed, at, run + entries - listed), entries < count
        pages = tl.load(table + at // PAGE, live, other=0).to(tl.int64) * page_stride
        cells = (pages + (at % PAGE * KV_HEADS + kv_head) * SIZE)[:, None] + columns
        inside = live[:, None] & (columns < SIZE)
        tile = tl.load(keys + cells, inside, other=0.0).to(queries.dtype)
        scores = tl.where(live[None, :], dot(queries, tl.trans(tile)), -float("inf"))
        tile = tl.load(values + cells, inside, other=0.0).to(queries.dtype)
        total, weight, peak = fold(total, weight, peak, scores, scale, tile)
    total /= weight[:, None]
    if gate is not None:
        gates = gate + token * gate_token_stride + heads * gate_head_stride + columns
        total *= tl.sigmoid(tl.load(gates, real).to(tl.float32))
    tl.store(out + (token * HEADS + heads) * SIZE + columns, total, real)


def decode_selected(
    query: Tensor,
    pages: KvPages,
    scale: float,
    gate: Tensor | None,
    layout: Layout,
    selection: Selection,
    out: Tensor,
) -> None:
    _, heads, size = query.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    grid, count = (layout.num_decodes, kv_heads), padded(selection.num_groups)
    chosen = query.new_empty(*grid, count, dtype=torch.int32)
    where = layout.page_table, layout.rows, layout.positions, selection.dense_tokens
    strides = pages.keys.stride(0), layout.page_table.stride(0)
    shape = kv_heads, size, page_size, selection.group_tokens, padded(size)
    block_groups = min(count, 32)
    _choose[grid](
        selection.probes, pages.keys, chosen, *where, *strides, *shape, block_groups,
        count // block_groups, num_warps=8,
    )  # fmt: skip
    _attend_chosen[grid](
        query, *pages, chosen, gate, out, *where, selection.num_groups - 1,
        scale * math.log2(math.e), *strides, *((0, 0) if gate is None else gate.stride()[:2]),
        heads, *shape, count, padded(heads // kv_heads), 32 if query.itemsize == 4 else 64,
        num_stages=2,
    )  # fmt: skip
