"""Flash attention over pages: split along the context for decode, tiled by query for prefill."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.softmax import empty_partials, fold, merge_splits, split_span
from plait.kernels.interface import KvPages
from plait.kernels.layout import QUERY_TILE_TOKENS, Layout


@triton.jit
def _attend(
    total, weight, peak, queries, last_seen, keys, values, table, page_stride, scale,
    begin, end, MASKED: tl.constexpr, TOKEN_STRIDE: tl.constexpr, SIZE: tl.constexpr,
    PAGE: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """Fold context tokens `begin` to `end` into a running softmax, in base 2.

    `begin` is on a tile edge. Unless MASKED, so is `end`, and every query sees every token.
    """
    offsets, columns = tl.arange(0, TILE), tl.arange(0, queries.shape[1])[None, :]
    within = offsets[:, None] * TOKEN_STRIDE + columns
    for first in range(begin, end, TILE):
        at = tl.load(table + first // PAGE).to(tl.int64) * page_stride + first % PAGE * TOKEN_STRIDE
        inside = columns < SIZE
        if MASKED:
            inside = inside & (first + offsets < end)[:, None]
        tile = tl.load(keys + at + within, inside, other=0.0).to(queries.dtype)
        scores = dot(queries, tl.trans(tile))
        if MASKED:
            scores = tl.where(first + offsets[None, :] <= last_seen, scores, -float("inf"))
        tile = tl.load(values + at + within, inside, other=0.0).to(queries.dtype)
        total, weight, peak = fold(total, weight, peak, scores, scale, tile)
    return total, weight, peak


@triton.jit(do_not_specialize=["table_stride"])
def _decode_splits(
    query, keys, values, partials, log_weights, page_table, rows, positions,
    split_offsets, split_owners, scale, page_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    split, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    owner = tl.load(split_owners + split)
    if owner < 0:
        return
    begin, end = split_span(split, split_offsets + owner, tl.load(positions + owner) + 1, 1)

    members, columns = tl.arange(0, BLOCK_GROUP), tl.arange(0, BLOCK)[None, :]
    heads, real = kv_head * (HEADS // KV_HEADS) + members, members < HEADS // KV_HEADS
    inside = real[:, None] & (columns < SIZE)
    queries = tl.load(query + (owner * HEADS + heads[:, None]) * SIZE + columns, inside, other=0.0)
    total, weight, peak = _attend(
        tl.zeros([BLOCK_GROUP, BLOCK], tl.float32), tl.zeros([BLOCK_GROUP], tl.float32),
        tl.full([BLOCK_GROUP], -float("inf"), tl.float32), queries, end - 1,
        keys + kv_head * SIZE, values + kv_head * SIZE,
        page_table + tl.load(rows + owner) * table_stride, page_stride, scale,
        begin, end, True, KV_HEADS * SIZE, SIZE, PAGE, TILE,
    )  # fmt: skip
    at = split * HEADS + heads
    tl.store(partials + at[:, None] * SIZE + columns, total / weight[:, None], inside)
    tl.store(log_weights + at, peak + tl.log2(weight), real)


@triton.jit(do_not_specialize=["table_stride"])
def _prefill(
    query, keys, values, gate, out, page_table, rows, positions, query_tiles,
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
    total, weight, peak = _attend(
        total, weight, peak, queries, 0, keys + kv_at, values + kv_at, table, page_stride, scale,
        0, diagonal, False, KV_HEADS * SIZE, SIZE, PAGE, TILE,
    )  # fmt: skip
    total, weight, peak = _attend(
        total, weight, peak, queries, start + offsets, keys + kv_at, values + kv_at, table,
        page_stride, scale, diagonal, start + count, True, KV_HEADS * SIZE, SIZE, PAGE, TILE,
    )  # fmt: skip
    total /= weight[:, None]
    if gate is not None:
        gates = gate + first.to(tl.int64) * gate_token_stride + head * gate_head_stride
        logits = tl.load(gates + offsets * gate_token_stride + columns, inside)
        total *= tl.sigmoid(logits.to(tl.float32))
    tl.store(out + at, total, inside)


def paged_attention(
    query: Tensor, pages: KvPages, scale: float, gate: Tensor | None, layout: Layout
) -> Tensor:
    assert query.is_contiguous()
    out = torch.empty_like(query)
    _, heads, size = query.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    block, wide = padded(size), query.dtype == torch.float32
    # float32 products run without tensor cores, where large tiles only spill.
    tile = min(page_size, 32 if wide else 64)
    where = layout.page_table, layout.rows, layout.positions
    strides = scale * math.log2(math.e), pages.keys.stride(0), layout.page_table.stride(0)
    gate_strides = (0, 0) if gate is None else gate.stride()[:2]
    shape = heads, kv_heads, size, page_size, tile
    if layout.num_decodes:
        partials = empty_partials(out, layout)
        _decode_splits[(len(layout.split_owners) * kv_heads,)](
            query, *pages, *partials, *where, layout.split_offsets, layout.split_owners, *strides,
            *shape, padded(heads // kv_heads), block, num_warps=4, num_stages=3,
        )  # fmt: skip
        merge_splits(*partials, gate, out, layout)
    if layout.num_prefills:
        block_queries = 32 if wide else QUERY_TILE_TOKENS
        _prefill[len(layout.query_tiles) * heads, QUERY_TILE_TOKENS // block_queries](
            query, *pages, gate, out, *where, layout.query_tiles, *strides, *gate_strides,
            *shape, block_queries, block, num_warps=8, num_stages=2 if wide else 3,
        )  # fmt: skip
    return out
