"""Skip-softmax for prefill: a first pass over the keys lists the tiles that attention needs.

A branch inside the attention loop would spare reading those keys twice, but it keeps loads from
running ahead and makes the compiler serialise the tensor cores' instructions.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import current_gpu, suits_gluon
from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.tile_lists import bars_for, close_list, extend_list, own_list, query_block
from plait.kernels.layout import QUERY_TILE_TOKENS, Layout, attention_tiles

_STAGES = 5


@triton.jit(do_not_specialize=["table_stride", "list_stride"])
def _screen(
    query, keys, lists, page_table, rows, positions, query_tiles, tiles, log_factor,
    scale, page_stride, table_stride, list_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, PAGE: tl.constexpr,
    TILE: tl.constexpr, BLOCK_QUERIES: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    head, token, count = query_block(query_tiles, HEADS, BLOCK_QUERIES)
    if count <= 0:
        return
    offsets, columns = tl.arange(0, BLOCK_QUERIES), tl.arange(0, BLOCK)[None, :]
    at = (token.to(tl.int64) * HEADS + head) * SIZE + (offsets[:, None] * HEADS * SIZE + columns)
    queries = tl.load(query + at, (offsets < count)[:, None] & (columns < SIZE), other=0.0)
    start, table = tl.load(positions + token), page_table + tl.load(rows + token) * table_stride
    cells = keys + head // (HEADS // KV_HEADS) * SIZE
    within = tl.arange(0, TILE)[:, None] * KV_HEADS * SIZE + columns
    bars, own = bars_for(log_factor, start + count, offsets < count), own_list(lists, list_stride)
    peak, before = tl.full([BLOCK_QUERIES], -float("inf"), tl.float32), start // TILE
    # One bit a tile, so that the queries' warps confer once in 32 tiles.
    steps, listed = tl.arange(0, 32), 0
    for group in range(0, before, 32):
        bits = tl.zeros([BLOCK_QUERIES], tl.int32)
        for index in range(group, tl.minimum(group + 32, before)):
            first = index * TILE
            page = tl.load(table + first // PAGE).to(tl.int64) * page_stride
            tile = cells + page + first % PAGE * KV_HEADS * SIZE + within
            scores = dot(queries, tl.trans(tl.load(tile, columns < SIZE, 0.0).to(queries.dtype)))
            best = tl.max(scores, 1) * scale
            bits |= (best - peak >= bars).to(tl.int32) << (index - group)
            peak = tl.maximum(peak, best)
        needed = tl.max((bits[:, None] >> steps[None, :]) & 1, 0)
        listed = extend_list(own, listed, needed, group + steps, table, PAGE, TILE)
    close_list(own, listed, tiles, start, count, TILE)


def prefill_tiles(query: Tensor, keys: Tensor) -> tuple[int, int]:
    """The queries and the context tokens that a prefill takes at a time on this GPU.

    Attention holds its queries, a tile each of keys and values, and their scores. Screening holds
    two tiles of keys and no scores, so it fits wherever attention does.
    """
    block = padded(query.shape[2])
    queries, tile = attention_tiles(keys.shape[1], query.dtype)
    token_bytes = 2 * block * keys.itemsize + queries * query.itemsize
    return queries, current_gpu().fit_tile(tile, queries * block * query.itemsize, token_bytes)


def suits_hopper_prefill(query: Tensor, keys: Tensor) -> bool:
    return query.shape[2] in (128, 256) and suits_gluon(query, keys)


def needed_tiles(
    query: Tensor, keys: Tensor, scale: float, log_factor: float, tiles: Tensor, layout: Layout
) -> Tensor:
    """For each prefill program: a count, then its tiles before the diagonal, numbered by slot.

    `scale` and `log_factor` are for base 2.
    """
    (_, heads, size), (_, page_size, kv_heads, _) = query.shape, keys.shape
    block_queries, tile = prefill_tiles(query, keys)
    grid = len(layout.query_tiles) * heads, QUERY_TILE_TOKENS // block_queries
    lists = layout.page_table.new_empty(grid[0] * grid[1], 1 + layout.longest // tile)
    kernel = _screen
    if suits_hopper_prefill(query, keys) and keys.itemsize == 2:
        from plait.kernels.gpu.screening_hopper import screen as kernel
    kernel[grid](
        query, keys, lists, layout.page_table, layout.rows, layout.positions, layout.query_tiles,
        tiles, log_factor, scale, keys.stride(0), layout.page_table.stride(0), lists.stride(0),
        heads, kv_heads, size, page_size, tile, block_queries, padded(size),
        num_warps=8, num_stages=2 if query.itemsize == 4 else _STAGES,
    )  # fmt: skip
    return lists
