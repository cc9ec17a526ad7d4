"""Flash attention over pages: split along the context for decode, tiled by query for prefill."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.interface import KvPages
from plait.kernels.layout import QUERY_TILE_TOKENS, SPLIT_UNIT_TOKENS, Layout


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
        scores = dot(queries, tl.trans(tl.load(keys + at + within, inside, other=0.0)))
        if MASKED:
            scores = tl.where(first + offsets[None, :] <= last_seen, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        shares = tl.exp2(scores * scale - new_peak[:, None])
        kept = tl.exp2(peak - new_peak)
        tile = tl.load(values + at + within, inside, other=0.0)
        total = dot(shares.to(tile.dtype), tile, total * kept[:, None])
        weight, peak = weight * kept + tl.sum(shares, 1), new_peak
    return total, weight, peak


@triton.jit(do_not_specialize=["table_stride"])
def _decode_splits(
    query, keys, values, partials, log_weights, page_table, rows, positions,
    split_offsets, split_owners, scale, page_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, UNIT: tl.constexpr, BLOCK_GROUP: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    split, kv_head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    owner = tl.load(split_owners + split)
    if owner < 0:
        return
    first_split = tl.load(split_offsets + owner)
    num_splits = tl.load(split_offsets + owner + 1) - first_split
    length = tl.load(positions + owner) + 1
    units = tl.cdiv(length, UNIT)
    begin = (split - first_split) * units // num_splits * UNIT
    end = tl.minimum((split - first_split + 1) * units // num_splits * UNIT, length)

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


@triton.jit
def _merge_splits(
    partials, log_weights, gate, out, split_offsets, gate_token_stride, gate_head_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, BLOCK_SPLITS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, head, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    end = tl.load(split_offsets + token + 1)
    total, weight, peak = tl.zeros([BLOCK], tl.float32), 0.0, -float("inf")
    for first in range(tl.load(split_offsets + token), end, BLOCK_SPLITS):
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
        num_splits = len(layout.split_owners)
        partials = query.new_empty(num_splits, heads, size, dtype=torch.float32)
        log_weights = query.new_empty(num_splits, heads, dtype=torch.float32)
        _decode_splits[(num_splits * kv_heads,)](
            query, *pages, partials, log_weights, *where, layout.split_offsets,
            layout.split_owners, *strides, *shape, SPLIT_UNIT_TOKENS, padded(heads // kv_heads),
            block, num_warps=4, num_stages=3,
        )  # fmt: skip
        _merge_splits[layout.num_decodes, heads](
            partials, log_weights, gate, out, layout.split_offsets, *gate_strides,
            heads, size, 16, block,
        )  # fmt: skip
    if layout.num_prefills:
        block_queries = 32 if wide else QUERY_TILE_TOKENS
        _prefill[len(layout.query_tiles) * heads, QUERY_TILE_TOKENS // block_queries](
            query, *pages, gate, out, *where, layout.query_tiles, *strides, *gate_strides,
            *shape, block_queries, block, num_warps=8, num_stages=2 if wide else 3,
        )  # fmt: skip
    return out
