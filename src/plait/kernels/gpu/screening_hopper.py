"""`screening._screen` for Hopper's tensor cores, in Gluon. A tile is one page.

With no totals to hold, the registers have room for the queries, and shared memory for more keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.kernels.gpu.hopper import SHARED, barrier, by_rows, start_copy
from plait.kernels.gpu.screening import bars_for, close_list, extend_list, own_list, query_block

_BY_TILE = gl.constexpr(gl.BlockedLayout([1], [32], [8], [0]))
_BUFFERS = gl.constexpr(4)


@gluon.jit
def _fetch_keys(key_pages, keys, slot, page_stride, index, before, STRIDE: gl.constexpr):
    count = (before - index) * key_pages.shape[1]
    page = keys + slot.to(gl.int64) * page_stride
    start_copy(key_pages.index(index % _BUFFERS), page, count, STRIDE)
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["table_stride", "list_stride"])
def screen(
    query, keys, lists, page_table, rows, positions, query_tiles, tiles, log_factor,
    scale, page_stride, table_stride, list_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
    TILE: gl.constexpr, BLOCK_QUERIES: gl.constexpr, BLOCK: gl.constexpr,
):  # fmt: skip
    gl.static_assert(TILE == PAGE and BLOCK == SIZE)
    head, token, count = query_block(query_tiles, HEADS, BLOCK_QUERIES)
    if count <= 0:
        return
    start, table = gl.load(positions + token), page_table + gl.load(rows + token) * table_stride
    before, cells = start // PAGE, keys + head // (HEADS // KV_HEADS) * SIZE
    ahead: gl.constexpr = _BUFFERS - 1
    dtype: gl.constexpr = query.dtype.element_ty
    key_pages = gl.allocate_shared_memory(dtype, [_BUFFERS, PAGE, SIZE], SHARED)
    for early in gl.static_range(ahead):
        slot = gl.load(table + early, early < before, other=0)
        _fetch_keys(key_pages, cells, slot, page_stride, early, before, KV_HEADS * SIZE)
    next_slot = gl.load(table + ahead, ahead < before, other=0)

    by_token: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, PAGE, 16])
    by_query: gl.constexpr = gl.SliceLayout(1, by_token)
    layout: gl.constexpr = by_rows(dtype, 8)
    tokens = gl.arange(0, BLOCK_QUERIES, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]
    at = (token.to(gl.int64) * HEADS + head) * SIZE + (tokens * HEADS * SIZE + columns)
    queries = gl.load(query + at, tokens < count, other=0.0)
    queries = gl.convert_layout(queries, gl.DotOperandLayout(0, by_token, 2))
    bars = bars_for(log_factor, start + count, gl.arange(0, BLOCK_QUERIES, by_query) < count)
    peak = gl.full([BLOCK_QUERIES], -float("inf"), gl.float32, by_query)
    blank = gl.zeros([BLOCK_QUERIES, PAGE], gl.float32, by_token)
    own, listed = own_list(lists, list_stride), 0
    steps = gl.arange(0, 32, gl.SliceLayout(0, by_token))
    for group in range(0, before, 32):
        bits = gl.zeros([BLOCK_QUERIES], gl.int32, by_query)
        for index in range(group, gl.minimum(group + 32, before)):
            # As in Triton's own pipelines, any fence is left to the compiler.
            async_copy.wait_group(ahead - 1)
            barrier()
            key = key_pages.index(index % _BUFFERS).permute((1, 0))
            scoring = hopper.warpgroup_mma(queries, key, blank, use_acc=False, is_async=True)
            later = index + ahead
            _fetch_keys(key_pages, cells, next_slot, page_stride, later, before, KV_HEADS * SIZE)
            next_slot = gl.load(table + later + 1, later + 1 < before, other=0)
            best = gl.max(hopper.warpgroup_mma_wait(0, [scoring]), 1) * scale
            bits |= (best - peak >= bars).to(gl.int32) << (index - group)
            peak = gl.maximum(peak, best)
        needed = gl.convert_layout(gl.max((bits[:, None] >> steps[None, :]) & 1, 0), _BY_TILE)
        indices = group + gl.arange(0, 32, _BY_TILE)
        listed = extend_list(own, listed, needed, indices, table, PAGE, PAGE)
    async_copy.wait_group(0)
    close_list(own, listed, tiles, start, count, PAGE)
