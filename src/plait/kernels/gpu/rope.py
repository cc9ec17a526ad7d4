"""Head norms, rotary embedding and the cache write, in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.interface import HeadNorms, KvPages
from plait.kernels.layout import Layout

_BLOCK_TOKENS = 8


@triton.jit
def _rotated(heads, gain, eps, angles, live, columns, SIZE: tl.constexpr, HALF: tl.constexpr):
    """`heads` and `angles` point at the first element of each token's row."""
    inside, turning = live & (columns < SIZE), live & (columns < 2 * HALF)
    lower = columns < HALF
    partners = tl.where(lower, columns + HALF, columns - HALF)
    x = tl.load(heads + columns, inside, other=0.0).to(tl.float32)
    partner = tl.load(heads + partners, turning, other=0.0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(x * x, 1) / SIZE + eps)[:, None]
        x *= scale * tl.load(gain + columns, columns < SIZE, other=0.0)
        partner *= scale * tl.load(gain + partners, columns < 2 * HALF, other=0.0)
    cos = tl.load(angles + columns % HALF, turning, other=1.0)
    sin = tl.load(angles + HALF + columns % HALF, turning, other=0.0)
    return x * cos + tl.where(lower, -partner, partner) * sin


@triton.jit(do_not_specialize=["num_tokens", "table_stride"])
def _rotate_and_store(
    query, key, value, out, query_gain, key_gain, eps, rotations, keys, values,
    page_table, rows, positions, num_tokens, token_stride, query_stride, page_stride, table_stride,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, SIZE: tl.constexpr, HALF: tl.constexpr,
    PAGE: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    tokens = (tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS))[:, None]
    head, columns = tl.program_id(1), tl.arange(0, BLOCK)[None, :]
    live = tokens < num_tokens
    inside = live & (columns < SIZE)
    position = tl.load(positions + tokens, live, other=0)
    angles = rotations + position * 2 * HALF
    if head < HEADS:
        own = query + tokens * token_stride + head * query_stride
        turned = _rotated(own, query_gain, eps, angles, live, columns, SIZE, HALF)
        tl.store(out + (tokens * HEADS + head) * SIZE + columns, turned, inside)
    else:
        row = tl.load(rows + tokens, live, other=0)
        slot = tl.load(page_table + row * table_stride + position // PAGE, live, other=0)
        source = tokens * token_stride + (head - HEADS) * SIZE
        target = (
            slot.to(tl.int64) * page_stride + (position % PAGE * KV_HEADS + head - HEADS) * SIZE
        )
        turned = _rotated(key + source, key_gain, eps, angles, live, columns, SIZE, HALF)
        tl.store(keys + target + columns, turned, inside)
        tl.store(values + target + columns, tl.load(value + source + columns, inside), inside)


def rotate_and_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    norms: HeadNorms | None,
    rotations: Tensor,
    pages: KvPages,
    layout: Layout,
) -> Tensor:
    tokens, heads, size = query.shape
    _, page_size, kv_heads, _ = pages.keys.shape
    assert tokens == 1 or query.stride(0) == key.stride(0) == value.stride(0), (
        "one fused projection"
    )
    out = query.new_empty(query.shape)
    _rotate_and_store[triton.cdiv(tokens, _BLOCK_TOKENS), heads + kv_heads](
        query, key, value, out, *(norms or (None, None, 0.0)), rotations, *pages,
        layout.page_table, layout.rows, layout.positions, tokens,
        query.stride(0), query.stride(1), pages.keys.stride(0), layout.page_table.stride(0),
        heads, kv_heads, size, rotations.shape[1] // 2,
        page_size, _BLOCK_TOKENS, triton.next_power_of_2(size),
    )  # fmt: skip
    return out
