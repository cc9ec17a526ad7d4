"""Picks each token's experts, then gathers each expert's tokens into tiles."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.interface import Choices, Routing


@triton.jit
def _within_best_groups(ranks, ids, GROUPS: tl.constexpr, KEPT: tl.constexpr, SIZE: tl.constexpr):
    groups, merits = ids // SIZE, tl.full(ranks.shape, -float("inf"), tl.float32)
    for group in range(GROUPS):
        own = tl.where(groups == group, ranks, -float("inf"))
        best, at = tl.max(own, 0, return_indices=True)
        second = tl.max(tl.where(ids == at, -float("inf"), own))
        merits = tl.where(groups == group, best + second, merits)
    kept = tl.full(ranks.shape, -float("inf"), tl.float32)
    for _ in range(KEPT):
        won = groups == tl.argmax(merits, 0) // SIZE
        kept, merits = tl.where(won, ranks, kept), tl.where(won, -float("inf"), merits)
    return kept


@triton.jit
def _route(
    logits, bias, experts, shares, scale,
    EXPERTS: tl.constexpr, TOP_K: tl.constexpr, NORMALISE: tl.constexpr, GROUPS: tl.constexpr,
    KEPT: tl.constexpr, BLOCK: tl.constexpr, BLOCK_K: tl.constexpr,
):  # fmt: skip
    token, ids = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(logits + token * EXPERTS + ids, ids < EXPERTS, other=-float("inf")).to(tl.float32)
    if bias is None:
        scores = tl.exp(row - tl.max(row))
        scores /= tl.sum(scores)
        ranks = scores
    else:
        scores = tl.sigmoid(row)
        ranks = scores + tl.load(bias + ids, ids < EXPERTS, other=0.0)
    # Even NaN must name real experts, because their numbers become addresses.
    ranks = tl.where(ids < EXPERTS, tl.where(ranks == ranks, ranks, 0.0), -float("inf"))
    if KEPT < GROUPS:
        ranks = _within_best_groups(ranks, ids, GROUPS, KEPT, EXPERTS // GROUPS)
    places = tl.arange(0, BLOCK_K)
    picked, parts = tl.zeros([BLOCK_K], tl.int32), tl.zeros([BLOCK_K], tl.float32)
    for place in range(TOP_K):
        best = tl.argmax(ranks, 0)
        picked = tl.where(places == place, best, picked)
        parts = tl.where(places == place, tl.sum(tl.where(ids == best, scores, 0.0)), parts)
        ranks = tl.where(ids == best, -float("inf"), ranks)
    if NORMALISE:
        parts /= tl.sum(parts) + 1e-20
    tl.store(experts + token * TOP_K + places, picked, places < TOP_K)
    tl.store(shares + token * TOP_K + places, parts * scale, places < TOP_K)


def route(logits: Tensor, bias: Tensor | None, routing: Routing) -> Choices:
    assert logits.is_contiguous()
    (tokens, count), top_k = logits.shape, routing.top_k
    experts = logits.new_empty(tokens, top_k, dtype=torch.int32)
    shares = logits.new_empty(tokens, top_k, dtype=torch.float32)
    _route[(tokens,)](
        logits, bias, experts, shares, routing.scale, count, top_k, routing.normalise,
        routing.groups, routing.kept_groups, triton.next_power_of_2(count),
        triton.next_power_of_2(top_k), num_warps=1,
    )  # fmt: skip
    return Choices(experts, shares)


class Tiles(NamedTuple):
    order: Tensor
    """Indices into the flattened choices, sorted by expert."""
    spans: Tensor
    """Per tile: its expert, where it starts in `order`, and where that expert ends."""


@triton.jit
def _first_tile(expert, earlier, TILE: tl.constexpr):
    """Leaves room for a part-filled tile of each lower expert, without counting their tokens."""
    return earlier // TILE + tl.minimum(expert, earlier)


@triton.jit(do_not_specialize=["count"])
def _sort(experts, order, spans, hits, count, TILE: tl.constexpr, BLOCK: tl.constexpr):
    """One program for each expert. None depends on another, so one launch is enough."""
    expert, offsets = tl.program_id(0), tl.arange(0, BLOCK)
    lower = tl.zeros([BLOCK], tl.int32)
    for first in range(0, count, BLOCK):
        chosen = tl.load(experts + first + offsets, first + offsets < count, other=expert)
        lower += (chosen < expert).to(tl.int32)
    begin = tl.sum(lower)
    end = begin
    for first in range(0, count, BLOCK):
        own = tl.load(experts + first + offsets, first + offsets < count, other=-1) == expert
        tl.store(order + end + tl.cumsum(own.to(tl.int32), 0) - 1, first + offsets, own)
        end += tl.sum(own.to(tl.int32))
    first_tile = _first_tile(expert, begin, TILE)
    for tile in range(first_tile, _first_tile(expert + 1, end, TILE)):
        tl.store(spans + 3 * tile, expert)
        tl.store(spans + 3 * tile + 1, begin + (tile - first_tile) * TILE)
        tl.store(spans + 3 * tile + 2, end)
    if end > begin:
        tl.atomic_add(hits + expert, 1, sem="relaxed")


def tiles_by_expert(choices: Choices, hits: Tensor, tile_size: int) -> Tiles:
    """The number of tiles depends only on shapes. One that starts at or past its end is empty."""
    experts, count, num_experts = choices.experts, choices.experts.numel(), len(hits)
    num_tiles = count // tile_size + min(num_experts, count)
    spans = (experts.new_zeros if choices.elsewhere else experts.new_empty)(num_tiles, 3)
    tiles = Tiles(experts.new_empty(count), spans)
    _sort[(num_experts,)](experts, *tiles, hits, count, tile_size, 1024)
    return tiles
