"""`attention._prefill` for Hopper's tensor cores, in Gluon. A tile is one page.

Triton's own pipeline leaves the tensor cores idle during the softmax, and again while it waits for
the next page. Here one group of warps only fetches pages. Two others each answer half of the
queries at their own pace, so that one's softmax runs during the other's products.
"""

import math

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.extra import libdevice
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from plait.kernels.gpu.hopper import SHARED, barrier, by_rows, start_copy
from plait.kernels.gpu.tile_lists import own_list, query_block

_LOG2_E = gl.constexpr(math.log2(math.e))
# The queries of one warp group.
_QUERIES = gl.constexpr(64)
_BUFFERS = gl.constexpr(4)
# For each thread of a group that answers, and of the one that fetches.
_MOST_REGISTERS, _LEAST_REGISTERS = gl.constexpr(232), gl.constexpr(40)
# As many rows of FP8 are widened at a time as those few registers hold.
_WIDENED_ROWS = gl.constexpr(32)
_NARROW = gl.constexpr(gl.NVMMASharedLayout(64, 8))


@gluon.jit
def _find_page(span, source, turn, PAGE: gl.constexpr):
    """Its offset, and the tokens from its start on. Those in `listed` stand in for the first."""
    begin, num_listed, end = span
    _, _, table, listed, page_stride = source
    first = begin + turn * PAGE
    entry = gl.where(turn < num_listed, listed + turn, table + first // PAGE)
    return gl.load(entry, first < end, 0).to(gl.int64) * page_stride, end - first


@gluon.jit
def _fetch(ring, span, source, STRIDE: gl.constexpr):
    """Keys and values take the buffers in turn."""
    buffers, filled, emptied = ring
    PAGE: gl.constexpr = buffers.shape[1]
    for turn in range(gl.cdiv(span[2] - span[0], PAGE)):
        offset, count = _find_page(span, source, turn, PAGE)
        for part in gl.static_range(2):
            at, lap = (2 * turn + part) % _BUFFERS, 2 * turn // _BUFFERS
            # A wait for the lap before the first ends at once.
            mbarrier.wait(emptied.index(at), (lap + 1) % 2)
            start_copy(buffers.index(at), source[part] + offset, count, STRIDE)
            async_copy.mbarrier_arrive(filled.index(at), increment_count=False)
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _widen(narrow, wide):
    """Each thread takes the bytes that it copied, so it need not wait for the others."""
    PAGE: gl.constexpr = wide.shape[0]
    layout: gl.constexpr = by_rows(narrow.dtype, 4, narrow.layout.swizzle_byte_width)
    for first in gl.static_range(0, PAGE, _WIDENED_ROWS):
        rows = narrow.slice(first, _WIDENED_ROWS).load(layout)
        # Every step is exact. The direct cast to bfloat16 takes a much slower instruction.
        rows = rows.to(gl.float16).to(gl.float32).to(wide.dtype)
        wide.slice(first, _WIDENED_ROWS).store(rows)


@gluon.jit
def _fetch_fp8(ring, span, source, narrow, STRIDE: gl.constexpr):
    """`_fetch`, by way of two FP8 buffers: one is filled while the other is widened."""
    buffers, filled, emptied = ring
    PAGE: gl.constexpr = buffers.shape[1]
    offset, count = _find_page(span, source, 0, PAGE)
    for part in gl.static_range(2):
        start_copy(narrow.index(part), source[part] + offset, count, STRIDE)
        async_copy.commit_group()
    for turn in range(gl.cdiv(span[2] - span[0], PAGE)):
        offset, count = _find_page(span, source, turn + 1, PAGE)
        for part in gl.static_range(2):
            at, lap = (2 * turn + part) % _BUFFERS, 2 * turn // _BUFFERS
            mbarrier.wait(emptied.index(at), (lap + 1) % 2)
            async_copy.wait_group(1)
            _widen(narrow.index(part), buffers.index(at))
            hopper.fence_async_shared()
            barrier()
            mbarrier.arrive(filled.index(at))
            start_copy(narrow.index(part), source[part] + offset, count, STRIDE)
            async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def _answer(ring, span, own, STRIDE: gl.constexpr, SKIPPED: gl.constexpr):
    """Attention for the program's queries from `SKIPPED` on."""
    query, gate, out, start, scale, gate_stride = own
    buffers, filled, emptied = ring
    begin, _, end = span
    PAGE: gl.constexpr = buffers.shape[1]
    SIZE: gl.constexpr = buffers.shape[2]
    dtype: gl.constexpr = buffers.dtype
    queries = gl.allocate_shared_memory(dtype, [_QUERIES, SIZE], SHARED)
    start_copy(queries, query + SKIPPED * STRIDE, end - start - SKIPPED, STRIDE)
    async_copy.commit_group()

    by_token: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE, 16])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    by_query: gl.constexpr = gl.SliceLayout(1, by_token)
    by_row: gl.constexpr = gl.SliceLayout(1, by_column)
    offsets = gl.arange(0, PAGE, gl.SliceLayout(0, by_token))[None, :]
    last_seen = start + SKIPPED - begin + gl.arange(0, _QUERIES, by_query)[:, None]
    total = gl.zeros([_QUERIES, SIZE], gl.float32, by_column)
    blank = gl.zeros([_QUERIES, PAGE], gl.float32, by_token)
    weight = gl.zeros([_QUERIES], gl.float32, by_query)
    peak = gl.full([_QUERIES], -float("inf"), gl.float32, by_query)
    async_copy.wait_group(0)
    barrier()
    for turn in range(gl.cdiv(end - begin, PAGE)):
        at, lap = 2 * turn % _BUFFERS, 2 * turn // _BUFFERS
        mbarrier.wait(filled.index(at), lap % 2)
        hopper.fence_async_shared()
        key = buffers.index(at).permute((1, 0))
        scores = hopper.warpgroup_mma(queries, key, blank, use_acc=False)
        barrier()
        mbarrier.arrive(emptied.index(at))
        if begin + (turn + 1) * PAGE > start:
            scores = gl.where(offsets <= last_seen - turn * PAGE, scores, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1) * scale)
        shares, kept = gl.exp2(scores * scale - new_peak[:, None]), gl.exp2(peak - new_peak)
        weight, peak = weight * kept + gl.sum(shares, 1), new_peak
        total *= gl.convert_layout(kept, by_row)[:, None]
        left = gl.convert_layout(shares.to(dtype), gl.DotOperandLayout(0, by_column, 2))
        mbarrier.wait(filled.index(at + 1), lap % 2)
        hopper.fence_async_shared()
        total = hopper.warpgroup_mma(left, buffers.index(at + 1), total)
        barrier()
        mbarrier.arrive(emptied.index(at + 1))

    layout: gl.constexpr = by_rows(dtype, 4)
    total *= gl.convert_layout(1 / weight, by_row)[:, None]
    result = gl.convert_layout(total.to(dtype), layout)
    tokens = SKIPPED + gl.arange(0, _QUERIES, gl.SliceLayout(1, layout))[:, None]
    columns, real = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :], tokens < end - start
    if gate is not None:
        logits = gl.load(gate + (tokens * gate_stride + columns), real).to(gl.float32)
        divisors = 1 + gl.exp2(logits * -_LOG2_E)
        result = libdevice.fast_dividef(result.to(gl.float32), divisors).to(dtype)
    gl.store(out + (tokens * STRIDE + columns), result, real)


@gluon.jit(do_not_specialize=["table_stride", "list_stride"])
def attend(
    query, keys, values, gate, out, page_table, rows, positions, query_tiles, lists, list_stride,
    scale, page_stride, table_stride, gate_token_stride, gate_head_stride,
    HEADS: gl.constexpr, KV_HEADS: gl.constexpr, SIZE: gl.constexpr, PAGE: gl.constexpr,
    TILE: gl.constexpr, BLOCK_QUERIES: gl.constexpr, BLOCK: gl.constexpr,
):  # fmt: skip
    gl.static_assert(TILE == PAGE and BLOCK == SIZE and BLOCK_QUERIES == 2 * _QUERIES)
    head, token, count = query_block(query_tiles, HEADS, BLOCK_QUERIES)
    if count <= 0:
        return
    start, table = gl.load(positions + token), page_table + gl.load(rows + token) * table_stride
    begin, num_listed, listed = gl.to_tensor(0), gl.to_tensor(0), table
    if lists is not None:
        listed = own_list(lists, list_stride) + 1
        num_listed = gl.load(listed - 1)
        begin = (start // PAGE - num_listed) * PAGE
    at, kv_at = (token.to(gl.int64) * HEADS + head) * SIZE, head // (HEADS // KV_HEADS) * SIZE
    if gate is not None:
        gate += token.to(gl.int64) * gate_token_stride + head * gate_head_stride

    buffers = gl.allocate_shared_memory(query.dtype.element_ty, [_BUFFERS, PAGE, SIZE], SHARED)
    filled = gl.allocate_shared_memory(gl.int64, [_BUFFERS, 1], mbarrier.MBarrierLayout())
    emptied = gl.allocate_shared_memory(gl.int64, [_BUFFERS, 1], mbarrier.MBarrierLayout())
    is_fp8: gl.constexpr = keys.dtype.element_ty == gl.float8e4nv
    for index in gl.static_range(_BUFFERS):
        # Every thread that copies arrives, but only one of a group that widens or answers.
        mbarrier.init(filled.index(index), 1 if is_fp8 else 128)
        mbarrier.init(emptied.index(index), 2)
    ring, span = (buffers, filled, emptied), (begin, num_listed, start + count)
    own = query + at, gate, out + at, start, scale, gate_token_stride
    source = keys + kv_at, values + kv_at, table, listed, page_stride
    if is_fp8:
        narrow = gl.allocate_shared_memory(gl.float8e4nv, [2, PAGE, SIZE], _NARROW)
    gl.warp_specialize(
        [
            (_answer, (ring, span, own, HEADS * SIZE, 0)),
            (_answer, (ring, span, own, HEADS * SIZE, _QUERIES)),
            (_fetch_fp8, (ring, span, source, narrow, KV_HEADS * SIZE))
            if is_fp8
            else (_fetch, (ring, span, source, KV_HEADS * SIZE)),
        ],
        [4, 4],
        [_MOST_REGISTERS, _LEAST_REGISTERS],
    )
