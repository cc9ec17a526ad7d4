"""DeepSeek's indexer: scores every stored token for each query, and keeps the best."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.layout import MAX_INDEX_SCORES, Layout

_SPAN_TOKENS = 1024


@triton.jit(do_not_specialize=["skipped", "width", "table_stride"])
def _score(
    query, shares, keys, scores, page_table, rows, positions, skipped, width, page_stride,
    table_stride,
    HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr, SPAN: tl.constexpr,
    TILE: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, begin = (skipped + tl.program_id(0)).to(tl.int64), tl.program_id(1) * SPAN
    end = tl.minimum(begin + SPAN, tl.load(positions + token) + 1)
    if begin >= end:
        return
    heads, columns = tl.arange(0, BLOCK_HEADS)[:, None], tl.arange(0, BLOCK)[None, :]
    real = (heads < HEADS) & (columns < SIZE)
    queries = tl.load(query + (token * HEADS + heads) * SIZE + columns, real, other=0.0)
    share = tl.load(shares + token * HEADS + heads, heads < HEADS, other=0.0).to(tl.float32)
    table, offsets = page_table + tl.load(rows + token) * table_stride, tl.arange(0, TILE)
    for first in range(begin, end, TILE):
        page, live = tl.load(table + first // PAGE).to(tl.int64), first + offsets < end
        cells = keys + page * page_stride + (first % PAGE + offsets)[:, None] * SIZE + columns
        tile = tl.load(cells, live[:, None] & (columns < SIZE), other=0.0).to(queries.dtype)
        found = tl.sum(tl.maximum(dot(queries, tl.trans(tile)), 0.0) * share, 0)
        tl.store(scores + tl.program_id(0).to(tl.int64) * width + first + offsets, found, live)


def choose_tokens(
    query: Tensor, shares: Tensor, keys: Tensor, count: int, layout: Layout
) -> Tensor:
    assert query.is_contiguous() and shares.is_contiguous()
    (tokens, heads, size), page_size, width = query.shape, keys.shape[1], layout.longest
    chosen, block = [], max(1, MAX_INDEX_SCORES // width)
    for first in range(0, tokens, block):
        scores = query.new_full(
            (min(block, tokens - first), width), -torch.inf, dtype=torch.float32
        )
        _score[len(scores), triton.cdiv(width, _SPAN_TOKENS)](
            query, shares, keys, scores, layout.page_table, layout.rows, layout.positions, first,
            width, keys.stride(0), layout.page_table.stride(0), heads, size, page_size,
            _SPAN_TOKENS, min(page_size, 32 if query.itemsize == 4 else 64), padded(heads),
            padded(size),
        )  # fmt: skip
        chosen.append(scores.topk(count).indices.int())
    return torch.cat(chosen)
