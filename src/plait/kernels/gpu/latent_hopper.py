"""`latent._attend` for Hopper's tensor cores, in Gluon.

The queries and two pages of latents fill a multiprocessor's shared memory. Triton's own
pipeline needs a third buffer to overlap copies with products, so this one is scheduled by hand.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from plait.kernels.gpu.hopper import SHARED, barrier, start_copy
from plait.kernels.gpu.softmax import split_span


@gluon.jit(do_not_specialize=["num_decodes", "table_stride"])
def attend(
    splits, partials, log_weights, query, latent_query, keys, values, out, page_table, rows,
    positions, num_decodes, scale, page_stride, table_stride,
    HEADS: gl.constexpr, KEY: gl.constexpr, RANK: gl.constexpr, PAGE: gl.constexpr,
    MIN_UNITS: gl.constexpr, BLOCK_HEADS: gl.constexpr,
):  # fmt: skip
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

    dtype: gl.constexpr = query.dtype.element_ty
    queries = gl.allocate_shared_memory(dtype, [BLOCK_HEADS, KEY], SHARED)
    latent_queries = gl.allocate_shared_memory(dtype, [BLOCK_HEADS, RANK], SHARED)
    key_pages = gl.allocate_shared_memory(dtype, [2, PAGE, KEY], SHARED)
    latent_pages = gl.allocate_shared_memory(dtype, [2, PAGE, RANK], SHARED)
    all_shares = gl.allocate_shared_memory(dtype, [BLOCK_HEADS, PAGE], SHARED)
    own = token.to(gl.int64) * HEADS + first_head
    start_copy(queries, query + own * KEY, HEADS - first_head, KEY)
    start_copy(latent_queries, latent_query + own * RANK, HEADS - first_head, RANK)
    table = page_table + gl.load(rows + token) * table_stride + begin // PAGE
    page = gl.load(table).to(gl.int64) * page_stride
    start_copy(key_pages.index(0), keys + page, end - begin, KEY)
    start_copy(latent_pages.index(0), values + page, end - begin, RANK)
    async_copy.commit_group()
    next_slot = gl.load(table + 1, begin + PAGE < end, other=0)

    # Each of two warp groups takes half of a page's tokens, then half of the output's columns.
    by_token: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, PAGE // 2, 16])
    by_column: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 2], [16, RANK // 2, 16])
    by_head: gl.constexpr = gl.SliceLayout(1, by_column)
    offsets = gl.arange(0, PAGE, gl.SliceLayout(0, by_token))[None, :]
    total = gl.zeros([BLOCK_HEADS, RANK], gl.float32, by_column)
    # Summed only at the end, since a sum along a row makes the warp groups wait for each other.
    weights = gl.zeros([BLOCK_HEADS, PAGE], gl.float32, by_token)
    peak = gl.full([BLOCK_HEADS], -float("inf"), gl.float32, gl.SliceLayout(1, by_token))
    for step in range(gl.cdiv(end - begin, PAGE)):
        left = end - begin - step * PAGE
        key, latent = key_pages.index(step % 2), latent_pages.index(step % 2)
        async_copy.wait_group(0)
        hopper.fence_async_shared()
        barrier()
        scores = gl.zeros([BLOCK_HEADS, PAGE], gl.float32, by_token)
        pending = hopper.warpgroup_mma(queries, key.permute((1, 0)), scores, is_async=True)
        pending = hopper.warpgroup_mma(
            latent_queries, latent.permute((1, 0)), pending, is_async=True
        )
        page = next_slot.to(gl.int64) * page_stride
        start_copy(key_pages.index(1 - step % 2), keys + page, left - PAGE, KEY)
        start_copy(latent_pages.index(1 - step % 2), values + page, left - PAGE, RANK)
        async_copy.commit_group()
        next_slot = gl.load(table + step + 2, left > 2 * PAGE, other=0)
        scores = hopper.warpgroup_mma_wait(0, [pending])

        scores = gl.where(offsets < left, scores * scale, -float("inf"))
        new_peak = gl.maximum(peak, gl.max(scores, 1))
        shares, kept = gl.exp2(scores - new_peak[:, None]), gl.exp2(peak - new_peak)
        weights, peak = weights * kept[:, None] + shares, new_peak
        all_shares.store(shares.to(dtype))
        total *= gl.convert_layout(kept, by_head)[:, None]
        hopper.fence_async_shared()
        barrier()
        total = hopper.warpgroup_mma(all_shares, latent, total)
    async_copy.wait_group(0)

    weight = gl.convert_layout(gl.sum(weights, 1), by_head)
    heads = first_head + gl.arange(0, BLOCK_HEADS, by_head)
    columns = gl.arange(0, RANK, gl.SliceLayout(0, by_column))[None, :]
    total, real = total * (1 / weight)[:, None], heads < HEADS
    if splits is not None:  # noqa: SIM102 (only this test is made when compiling)
        if row >= 0:
            logs = gl.convert_layout(peak, by_head) + gl.log2(weight)
            gl.store(
                partials + (row * HEADS + heads)[:, None] * RANK + columns, total, real[:, None]
            )
            gl.store(log_weights + row * HEADS + heads, logs, real)
            return
    at = token.to(gl.int64) * HEADS + heads
    gl.store(out + at[:, None] * RANK + columns, total.to(dtype), real[:, None])
