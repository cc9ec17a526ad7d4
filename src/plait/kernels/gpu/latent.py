"""Latent attention. All heads share each page, so a tile of queries is one token's heads."""

import math
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import current_gpu, suits_gluon
from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.softmax import fold, run_splits, split_span
from plait.kernels.interface import KvPages
from plait.kernels.layout import Layout

# A split's result for 64 heads is larger than a page, so short splits would mostly move results.
_MIN_SPLIT_UNITS = 2


@triton.jit(do_not_specialize=["num_decodes", "table_stride"])
def _attend(
    splits, partials, log_weights, query, latent_query, keys, values, out, page_table, rows,
    positions, num_decodes, scale, page_stride, table_stride,
    HEADS: tl.constexpr, KEY: tl.constexpr, RANK: tl.constexpr, PAGE: tl.constexpr,
    MIN_UNITS: tl.constexpr, BLOCK_HEADS: tl.constexpr, TILE: tl.constexpr, BLOCK_KEY: tl.constexpr,
    BLOCK_RANK: tl.constexpr, chosen, CHOSEN: tl.constexpr,
):  # fmt: skip
    """One split of a decode; or, without `splits`, the whole context of a later token.

    With `chosen`, that context is the token's own list of positions.
    """
    blocks: tl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    index = tl.program_id(0) // blocks
    heads = tl.program_id(0) % blocks * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    if splits is None:
        token = index + num_decodes
        begin, end = 0, tl.load(positions + token) + 1
        if chosen is not None:
            end = tl.minimum(end, CHOSEN)
    else:
        token = tl.load(splits + 4 * index)
        if token < 0:
            return
        length = tl.load(positions + token) + 1
        begin, end, row = split_span(splits + 4 * index, length, MIN_UNITS)
        if begin >= end:
            return

    ks, ls = tl.arange(0, BLOCK_KEY)[None, :], tl.arange(0, BLOCK_RANK)[None, :]
    own, real = (token.to(tl.int64) * HEADS + heads)[:, None], (heads < HEADS)[:, None]
    queries = tl.load(query + own * KEY + ks, real & (ks < KEY), other=0.0)
    latent_queries = tl.load(latent_query + own * RANK + ls, real & (ls < RANK), other=0.0)
    table, offsets = page_table + tl.load(rows + token) * table_stride, tl.arange(0, TILE)
    total = tl.zeros([BLOCK_HEADS, BLOCK_RANK], tl.float32)
    weight = tl.zeros([BLOCK_HEADS], tl.float32)
    peak = tl.full([BLOCK_HEADS], -float("inf"), tl.float32)
    for first in range(begin, end, TILE):
        seen = first + offsets < end
        if chosen is None:
            page = tl.load(table + first // PAGE).to(tl.int64) * page_stride
            places = (first % PAGE + offsets)[:, None]
        else:
            listed = tl.load(chosen + token.to(tl.int64) * CHOSEN + first + offsets, seen, other=0)
            page = (tl.load(table + listed // PAGE).to(tl.int64) * page_stride)[:, None]
            places = (listed % PAGE)[:, None]
        key = tl.load(keys + page + places * KEY + ks, seen[:, None] & (ks < KEY), other=0.0)
        latent = tl.load(values + page + places * RANK + ls, seen[:, None] & (ls < RANK), other=0.0)
        key, latent = key.to(queries.dtype), latent.to(queries.dtype)
        scores = dot(latent_queries, tl.trans(latent), dot(queries, tl.trans(key)))
        scores = tl.where(seen[None, :], scores, -float("inf"))
        total, weight, peak = fold(total, weight, peak, scores, scale, latent)
    total /= weight[:, None]
    if splits is not None:  # noqa: SIM102 (only this test is made when compiling)
        if row >= 0:
            at = row * HEADS + heads
            tl.store(partials + at[:, None] * RANK + ls, total, real & (ls < RANK))
            tl.store(log_weights + at, peak + tl.log2(weight), heads < HEADS)
            return
    tl.store(out + own * RANK + ls, total, real & (ls < RANK))


def latent_attention(
    query: Tensor,
    latent_query: Tensor,
    pages: KvPages,
    scale: float,
    layout: Layout,
    chosen: Tensor | None = None,
) -> Tensor:
    assert query.is_contiguous() and latent_query.is_contiguous()
    out, (tokens, heads, key_size) = torch.empty_like(latent_query), query.shape
    _, page_size, _, rank = pages.values.shape
    # float32 products run without tensor cores, where large tiles only spill.
    wide = query.dtype == torch.float32
    block_heads, tile = (16, 16) if wide else (min(64, padded(heads)), min(32, page_size))
    # A program holds its heads' queries, a tile of tokens as wide, and their scores.
    row_bytes = (padded(key_size) + padded(rank)) * query.itemsize
    token_bytes = row_bytes + block_heads * query.itemsize
    tile = current_gpu().fit_tile(tile, block_heads * row_bytes, token_bytes)
    listed = (None, 0) if chosen is None else (chosen, chosen.shape[1])
    blocking: list[Any] = [block_heads, tile, padded(key_size), padded(rank), *listed]
    kernel, num_split = _attend, layout.num_decodes if chosen is None else 0
    if chosen is None and (key_size, rank) == (64, 512) and suits_gluon(query, pages.keys):
        from plait.kernels.gpu import latent_fp8, latent_hopper

        kernel, blocking = (latent_fp8 if pages.keys.itemsize == 1 else latent_hopper).attend, [64]

    def attend(splits: Tensor | None, *results: Tensor | None) -> None:
        count = tokens - num_split if splits is None else len(splits)
        kernel[(count * triton.cdiv(heads, blocking[0]),)](
            splits, *results, query, latent_query, *pages, out, layout.page_table, layout.rows,
            layout.positions, num_split, scale * math.log2(math.e), pages.keys.stride(0),
            layout.page_table.stride(0), heads, key_size, rank, page_size, _MIN_SPLIT_UNITS,
            *blocking, num_warps=8, num_stages=1 if wide else 3,
        )  # fmt: skip

    if num_split:
        run_splits(attend, None, out, layout, _MIN_SPLIT_UNITS)
    if tokens > num_split:
        attend(None, None, None)
    return out
