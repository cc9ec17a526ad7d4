"""`latent._attend` over FP8 pages for Hopper's tensor cores, in Gluon.

No page is widened in shared memory. Scores are FP8 products, with each query as the sum of two FP8
vectors, which keeps bfloat16's precision. FP8 products cannot sum along tokens, so for the output
the latents are widened in registers, and are the left operand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.kernels.gpu.hopper import SHARED, barrier, by_rows, start_copy
from plait.kernels.gpu.softmax import split_span

_STAGES = gl.constexpr(3)
_NARROW = gl.constexpr(gl.NVMMASharedLayout(64, 8))
_WIDE = gl.constexpr(gl.NVMMASharedLayout(128, 8))
_LARGEST, _REST_SCALE = gl.constexpr(256.0), gl.constexpr(16.0)
_LEAST_NORMAL = gl.constexpr(2.0**-6)
# From two tokens' pairs of neighbours, to both tokens' first and both tokens' second.
_UNPACK = gl.constexpr("""{
.reg .b32 sorted; .reg .b16 even, odd;
prmt.b32 sorted, $2, 0, 0x3120; mov.b32 {even, odd}, sorted;
cvt.rn.f16x2.e4m3x2 $0, even; cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@gluon.jit
def _load_heads(first_row, count, SIZE: gl.constexpr):
    layout: gl.constexpr = by_rows(gl.float8e4nv, 8, 64)
    rows = gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, SIZE, gl.SliceLayout(0, layout))[None, :]
    return gl.load(first_row + (rows * SIZE + columns), rows < count, 0.0)


@gluon.jit
def _in_two(queries, factors, LAYOUT: gl.constexpr):
    """A head's two vectors are 8 rows apart, so that one thread gets both of their scores."""
    SIZE: gl.constexpr = queries.shape[1]
    scaled = queries.to(gl.float32) * factors[:, None]
    # To three bits by hand: Triton 3.6 miscompiles a cast to FP8 and back here.
    rounded = ((scaled.to(gl.int32, bitcast=True) + (1 << 19)) >> 20 << 20).to(
        gl.float32, bitcast=True
    )
    rounded = gl.where(gl.abs(rounded) < _LEAST_NORMAL, 0.0, rounded)
    rest = (scaled - rounded) * _REST_SCALE
    both = gl.join(rounded.to(gl.float8e4nv), rest.to(gl.float8e4nv))
    both = both.reshape(8, 8, SIZE, 2).permute(0, 3, 1, 2).reshape(128, SIZE)
    return gl.allocate_shared_memory(gl.float8e4nv, [128, SIZE], LAYOUT, both)


@gluon.jit
def _fetch(pages, keys, values, at, index, count):
    start_copy(pages[0].index(index % _STAGES), keys + at, count, pages[0].shape[2])
    start_copy(pages[1].index(index % _STAGES), values + at, count, pages[1].shape[2])
    async_copy.commit_group()


@gluon.jit(do_not_specialize=["num_decodes", "table_stride"])
def attend(
    splits, partials, log_weights, query, latent_query, keys, values, out, page_table, rows,
    positions, num_decodes, scale, page_stride, table_stride,
    HEADS: gl.constexpr, KEY: gl.constexpr, RANK: gl.constexpr, PAGE: gl.constexpr,
    MIN_UNITS: gl.constexpr, BLOCK_HEADS: gl.constexpr,
):  # fmt: skip
    gl.static_assert(BLOCK_HEADS == 64 and PAGE == 64)
    blocks: gl.constexpr = (HEADS + BLOCK_HEADS - 1) // BLOCK_HEADS
    index, first_head = gl.program_id(0) // blocks, gl.program_id(0) % blocks * BLOCK_HEADS
    if splits is None:
        token = index + num_decodes
        begin, end = 0, gl.load(positions + token) + 1
    else:
        token = gl.load(splits + 4 * index)
        if token < 0:
            return
        length = gl.load(positions + token) + 1
        begin, end, row = split_span(splits + 4 * index, length, MIN_UNITS)
        if begin >= end:
            return

    own = token.to(gl.int64) * HEADS + first_head
    queries = _load_heads(query + own * KEY, HEADS - first_head, KEY)
    latent_queries = _load_heads(latent_query + own * RANK, HEADS - first_head, RANK)
    pages = (
        gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, PAGE, KEY], _NARROW),
        gl.allocate_shared_memory(gl.float8e4nv, [_STAGES, PAGE, RANK], _WIDE),
    )
    table, count = page_table + gl.load(rows + token) * table_stride + begin // PAGE, end - begin
    slots = [gl.load(table + one, one * PAGE < count, 0) for one in (0, 1)]
    for early in gl.static_range(_STAGES - 1):
        at = slots[early].to(gl.int64) * page_stride
        _fetch(pages, keys, values, at, early, count - early * PAGE)

    both: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, PAGE, 32])
    by_token: gl.constexpr = gl.BlockedLayout([1, 2], [8, 4], [8, 1], [1, 0])
    by_rank: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, BLOCK_HEADS, 16])
    by_head: gl.constexpr = gl.SliceLayout(0, by_rank)
    largest = gl.maximum(gl.max(gl.abs(queries), 1), gl.max(gl.abs(latent_queries), 1))
    factors = _LARGEST / gl.maximum(largest.to(gl.float32), 1e-20)
    narrow_queries = _in_two(queries, factors, _NARROW)
    narrow_latent_queries = _in_two(latent_queries, factors, _WIDE)
    scales = gl.convert_layout(scale / factors, gl.SliceLayout(1, by_token))[:, None]
    all_shares = gl.allocate_shared_memory(gl.float16, [BLOCK_HEADS, PAGE], SHARED)
    all_kept = gl.allocate_shared_memory(
        gl.float32, [BLOCK_HEADS], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    offsets = gl.arange(0, PAGE, gl.SliceLayout(0, by_token))[None, :]
    even = gl.zeros([RANK // 2, BLOCK_HEADS], gl.float32, by_rank)
    odd, weight = even, gl.zeros([BLOCK_HEADS], gl.float32, gl.SliceLayout(1, by_token))
    peak = weight - float("inf")
    for step in range(gl.cdiv(count, PAGE)):
        left, ahead = count - step * PAGE, step + _STAGES - 1
        key, latent = pages[0].index(step % _STAGES), pages[1].index(step % _STAGES)
        async_copy.wait_group(_STAGES - 2)
        hopper.fence_async_shared()
        barrier()
        pending = gl.zeros([2 * BLOCK_HEADS, PAGE], gl.float32, both)
        pending = hopper.warpgroup_mma(
            narrow_queries, key.permute((1, 0)), pending, use_acc=False, is_async=True
        )
        pending = hopper.warpgroup_mma(
            narrow_latent_queries, latent.permute((1, 0)), pending, is_async=True
        )
        pairs = latent._reinterpret(gl.int16, [PAGE, RANK // 2], SHARED).permute((1, 0))
        pairs = pairs.load(gl.DotOperandLayout(0, by_rank, 2))
        slot = gl.load(table + ahead, ahead * PAGE < count, 0)
        products = hopper.warpgroup_mma_wait(0, [pending])

        rounded, rest = gl.split(products.reshape(8, 2, 8, PAGE).permute(0, 2, 3, 1))
        scores = (rounded + rest * (1 / _REST_SCALE)).reshape(BLOCK_HEADS, PAGE)
        scores = gl.convert_layout(scores, by_token, assert_trivial=True)
        scores = gl.where(offsets < left, scores * scales, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1))
        shares, kept = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
        weight, peak = weight * kept + gl.sum(shares, 1), new_peak
        all_shares.store(shares.to(gl.float16))
        all_kept.store(kept)
        hopper.fence_async_shared()
        barrier()
        own_kept, right = all_kept.load(by_head)[None, :], all_shares.permute((1, 0))
        halves = gl.inline_asm_elementwise(
            _UNPACK, "=r,=r,r", [pairs], (gl.float16, gl.float16), True, 2
        )
        first = hopper.warpgroup_mma(halves[0], right, even * own_kept, is_async=True)
        second = hopper.warpgroup_mma(halves[1], right, odd * own_kept, is_async=True)
        # Not beside the scores' products, which read both operands from shared memory.
        _fetch(pages, keys, values, slot.to(gl.int64) * page_stride, ahead, count - ahead * PAGE)
        even, odd = hopper.warpgroup_mma_wait(0, [first, second])
    async_copy.wait_group(0)

    inverse = gl.convert_layout(1 / weight, by_head)[None, :]
    total = gl.join(even * inverse, odd * inverse).permute(1, 0, 2).reshape(BLOCK_HEADS, RANK)
    heads = first_head + gl.arange(0, BLOCK_HEADS, gl.SliceLayout(1, total.type.layout))[:, None]
    columns = gl.arange(0, RANK, gl.SliceLayout(0, total.type.layout))[None, :]
    if splits is not None:  # noqa: SIM102 (only this test is made when compiling)
        if row >= 0:
            gl.store(partials + (row * HEADS + heads) * RANK + columns, total, heads < HEADS)
            each = first_head + gl.arange(0, BLOCK_HEADS, gl.SliceLayout(1, by_token))
            gl.store(log_weights + row * HEADS + each, peak + gl.log2(weight), each < HEADS)
            return
    cells = out + (token.to(gl.int64) * HEADS + heads) * RANK + columns
    gl.store(cells, total.to(out.dtype.element_ty), heads < HEADS)
