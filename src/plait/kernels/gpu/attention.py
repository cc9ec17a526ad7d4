"""Flash attention over pages: split along the context for decode, tiled by query for prefill."""

import math
from typing import cast

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.selection import decode_selected
from plait.kernels.gpu.softmax import empty_partials, fold, merge_splits, split_span
from plait.kernels.interface import KvPages, Selection, Skipping
from plait.kernels.layout import QUERY_TILE_TOKENS, Layout, attention_tiles


@triton.jit
def _attend(
    total, weight, peak, queries, last_seen, keys, values, table, page_stride, scale,
    begin, end, bars, tiles, MASKED: tl.constexpr, TOKEN_STRIDE: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fold context tokens `begin` to `end` into a running softmax, in base 2.

    `begin` is on a tile edge. Unless MASKED, so is `end`, and every query sees every token.
    With `tiles`, a tile is skipped unless some query's best score reaches its peak plus its bar.
    """
    offsets, columns = tl.arange(0, TILE), tl.arange(0, queries.shape[1])[None, :]
    within, folded = offsets[:, None] * TOKEN_STRIDE + columns, 0
    for first in range(begin, end, TILE):
        at = tl.load(table + first // PAGE).to(tl.int64) * page_stride + first % PAGE * TOKEN_STRIDE
        inside = columns < SIZE
        if MASKED:
            inside = inside & (first + offsets < end)[:, None]
        tile = tl.load(keys + at + within, inside, other=0.0).to(queries.dtype)
        scores = dot(queries, tl.trans(tile))
        if MASKED:
            scores = tl.where(first + offsets[None, :] <= last_seen, scores, -float("inf"))
        if tiles is None:
            tile = tl.load(values + at + within, inside, other=0.0).to(queries.dtype)
            total, weight, peak = fold(total, weight, peak, scores, scale, tile)
        elif tl.max((tl.max(scores, 1) * scale - peak >= bars).to(tl.int32)) > 0:
            needed = tl.load(values + at + within, inside, other=0.0).to(queries.dtype)
            total, weight, peak = fold(total, weight, peak, scores, scale, needed)
            folded += 1
    if tiles is not None:
        tl.atomic_add(tiles + 1, tl.cdiv(end - begin, TILE) - folded, sem="relaxed")
    return total, weight, peak


@triton.jit
def _bars(log_factor, length, real):
    """A padding query must not keep a tile, once it has seen one."""
    return tl.where(real, tl.minimum(log_factor - tl.log2(length.to(tl.float32)), 0.0), 1.0)


@triton.jit(do_not_specialize=["table_stride"])
def _decode_splits(
    query, keys, values, partials, log_weights, page_table, rows, positions,
    split_offsets, split_owners, tiles, log_factor, scale, page_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    split, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    owner = tl.load(split_owners + split)
    if owner < 0:
        return
    length = tl.load(positions + owner) + 1
    begin, end = split_span(split, split_offsets + owner, length, 1)
    if tiles is not None:
        tl.atomic_add(tiles, tl.cdiv(end - begin, TILE), sem="relaxed")

    members, columns = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK)[None, :]
    heads, real = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
    inside = real[:, None] & (columns < SIZE)
    queries = tl.load(query + (owner * HEADS + heads[:, None]) * SIZE + columns, inside, other=0.0)
    total, weight, peak = _attend(
        tl.zeros([BLOCK_GROUP, BLOCK], tl.float32), tl.zeros([BLOCK_GROUP], tl.float32),
        tl.full([BLOCK_GROUP], -float("inf"), tl.float32), queries, end - 1,
        keys + kv_head * SIZE, values + kv_head * SIZE,
        page_table + tl.load(rows + owner) * table_stride, page_stride, scale,
        begin, end, _bars(log_factor, length, real), tiles, True, KV_HEADS * SIZE, SIZE, PAGE, TILE,
    )  # fmt: skip
    at = split * HEADS + heads
    tl.store(partials + at[:, None] * SIZE + columns, total / weight[:, None], inside)
    tl.store(log_weights + at, peak + tl.log2(weight), real)


@triton.jit(do_not_specialize=["table_stride"])
def _prefill(
    query, keys, values, gate, out, page_table, rows, positions, query_tiles, tiles, log_factor,
    scale, page_stride, table_stride, gate_token_stride, gate_head_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tile, head = tl.program_id(0) // HEADS, tl.program_id(0) % HEADS
    skipped = tl.program_id(1) * BLOCK_QUERIES
    first = tl.load(query_tiles + 2 * tile) + skipped
    count = tl.minimum(tl.load(query_tiles + 2 * tile + 1) - skipped, BLOCK_QUERIES)
    if count <= 0:
        return
    offsets, columns = tl.arange(0, BLOCK_QUERIES)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (offsets < count) & (columns < SIZE)
    at = (first.to(tl.int64) * HEADS + head) * SIZE + (offsets * HEADS * SIZE + columns)
    queries = tl.load(query + at, inside, other=0.0)
    start = tl.load(positions + first)
    table = page_table + tl.load(rows + first) * table_stride
    kv_at = head // (HEADS // KV_HEADS) * SIZE

    total = tl.zeros([BLOCK_QUERIES, BLOCK], tl.float32)
    weight = tl.zeros([BLOCK_QUERIES], tl.float32)
    peak = tl.full([BLOCK_QUERIES], -float("inf"), tl.float32)
    diagonal = start // TILE * TILE
    bars = _bars(log_factor, start + count, tl.arange(0, BLOCK_QUERIES) < count)
    if tiles is not None:
        tl.atomic_add(tiles, tl.cdiv(start + count, TILE), sem="relaxed")
    total, weight, peak = _attend(
        total, weight, peak, queries, 0, keys + kv_at, values + kv_at, table, page_stride, scale,
        0, diagonal, bars, tiles, False, KV_HEADS * SIZE, SIZE, PAGE, TILE,
    )  # fmt: skip
    total, weight, peak = _attend(
        total, weight, peak, queries, start + offsets, keys + kv_at, values + kv_at, table,
        page_stride, scale, diagonal, start + count, bars, None, True, KV_HEADS * SIZE, SIZE, PAGE,
        TILE,
    )  # fmt: skip
    total /= weight[:, None]
    if gate is not None:
        gates = gate + first.to(tl.int64) * gate_token_stride + head * gate_head_stride
        logits = tl.load(gates + offsets * gate_token_stride + columns, inside)
        total *= tl.sigmoid(logits.to(tl.float32))
    tl.store(out + at, total, inside)


def paged_attention(
    query: Tensor,
    pages: KvPages,
    scale: float,
    gate: Tensor | None,
    layout: Layout,
    sparsity: Skipping | Selection | None = None,
) -> Tensor:
    assert query.is_contiguous()
    out = torch.empty_like(query)
    _, heads, size = query.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    block, wide = padded(size), query.dtype == torch.float32
    block_queries, tile = attention_tiles(page_size, query.dtype)
    in_prefill = in_decode = cast(tuple[Tensor | None, float], (None, 0.0))
    if isinstance(sparsity, Skipping):
        in_prefill, in_decode = (
            (sparsity.tiles, math.log2(factor) if factor else -math.inf) for factor in sparsity[:2]
        )
    where = layout.page_table, layout.rows, layout.positions
    strides = scale * math.log2(math.e), pages.keys.stride(0), layout.page_table.stride(0)
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    shape = heads, kv_heads, size, page_size, tile
    if layout.num_decodes and isinstance(sparsity, Selection):
        decode_selected(query, pages, scale, gate, layout, sparsity, out)
    elif layout.num_decodes:
        partials = empty_partials(out, layout)
        _decode_splits[(len(layout.split_owners) * kv_heads,)](
            query, *pages, *partials, *where, layout.split_offsets, layout.split_owners,
            *in_decode, *strides, *shape, padded(heads // kv_heads), block,
            num_warps=4, num_stages=3,
        )  # fmt: skip
        merge_splits(*partials, gate, out, layout)
    if layout.num_prefills:
        _prefill[len(layout.query_tiles) * heads, QUERY_TILE_TOKENS // block_queries](
            query, *pages, gate, out, *where, layout.query_tiles, *in_prefill, *strides,
            *gate_strides, *shape, block_queries, block, num_warps=8, num_stages=2 if wide else 3,
        )  # fmt: skip
    return out
