"""Rotary embedding and attention over pages."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from plait.kernels.interface import FP8_MAX, HeadNorms, KvPages
from plait.kernels.layout import Layout, Prefill
from plait.kernels.reference.pointwise import normalised

Read = Callable[[Tensor, int], tuple[Tensor, Tensor]]
"""From a row of page slots per sequence, and a length, to keys and values."""


def rotate_and_store(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    norms: HeadNorms | None,
    rotations: Tensor,
    pages: KvPages,
    layout: Layout,
) -> Tensor:
    if norms is not None:
        query = normalised(query, norms.query_gain, norms.eps)
        key = normalised(key, norms.key_gain, norms.eps)
    cos, sin = rotations[layout.positions, None].chunk(2, dim=-1)
    half = cos.shape[-1]
    heads = torch.cat([query, key], dim=1)
    first, second, rest = heads.tensor_split([half, 2 * half], dim=-1)
    heads = torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=-1)
    query, key = heads.to(value.dtype).split([query.shape[1], key.shape[1]], dim=1)
    page_size = pages.keys.shape[1]
    slots = layout.page_table[layout.rows, layout.positions // page_size]
    offsets = layout.positions % page_size
    for array, new in zip(pages, (key, value), strict=True):
        if array.dtype == torch.float8_e4m3fn:
            new = new.clamp(-FP8_MAX, FP8_MAX)
        array[slots, offsets] = new.to(array.dtype)
    return query


def paged_attention(
    query: Tensor, pages: KvPages, scale: float, gate: Tensor | None, layout: Layout
) -> Tensor:
    def read(table: Tensor, length: int) -> tuple[Tensor, Tensor]:
        return _gather(pages, table, length, query.dtype)

    out = _attend(query, read, query.shape[2], scale, layout)
    return out if gate is None else (out * gate.float().sigmoid()).to(out.dtype)


def latent_attention(
    query: Tensor, latent_query: Tensor, pages: KvPages, scale: float, layout: Layout
) -> Tensor:
    def read(table: Tensor, length: int) -> tuple[Tensor, Tensor]:
        keys, values = _gather(pages, table, length, query.dtype)
        return torch.cat([keys, values], dim=-1), values

    whole = torch.cat([query, latent_query], dim=-1)
    return _attend(whole, read, latent_query.shape[2], scale, layout)


def _attend(query: Tensor, read: Read, value_size: int, scale: float, layout: Layout) -> Tensor:
    out = query.new_empty(*query.shape[:2], value_size)
    for group in layout.decode_groups:
        rows, positions = layout.rows[group], layout.positions[group]
        out[group] = _decode(query[group], read, scale, layout.page_table[rows], positions)
    for prefill in layout.prefills:
        table = layout.page_table[prefill.row, None]
        out[prefill.tokens] = _prefill(query[prefill.tokens], read, scale, table, prefill)
    return out


def _gather(
    pages: KvPages, table: Tensor, length: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each is [sequences, length, heads, size]."""
    slots = table[:, : -(-length // pages.keys.shape[1])].flatten()
    keys, values = (
        array.index_select(0, slots).view(len(table), -1, *array.shape[2:])[:, :length].to(dtype)
        for array in pages
    )
    return keys, values


def _decode(query: Tensor, read: Read, scale: float, table: Tensor, positions: Tensor) -> Tensor:
    length = int(positions.max()) + 1
    keys, values = read(table, length)
    visible = torch.arange(length, device=query.device) <= positions[:, None]
    # A mask is not enough: zero times NaN is NaN.
    unwritten = torch.where(~visible)
    keys[unwritten] = values[unwritten] = 0
    # The query heads of one KV head act as that head's queries, so KV is not repeated.
    grouped = query.unflatten(1, (keys.shape[2], -1))
    return scaled_dot_product_attention(
        grouped, keys.transpose(1, 2), values.transpose(1, 2), visible[:, None, None], scale=scale
    ).flatten(1, 2)


def _prefill(query: Tensor, read: Read, scale: float, table: Tensor, own: Prefill) -> Tensor:
    length = own.start + len(query)
    keys, values = (array.transpose(1, 2) for array in read(table, length))
    mask = None
    if own.start:
        mask = torch.ones(len(query), length, dtype=torch.bool, device=query.device).tril(own.start)
    heads = query.transpose(0, 1)[None]
    return scaled_dot_product_attention(
        heads, keys, values, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )[0].transpose(0, 1)
