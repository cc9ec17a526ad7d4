"""Which tokens each kind of sparse attention lets a query see."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import Selection, Skipping
from plait.kernels.layout import SPLIT_UNIT_TOKENS


def _tile_peaks(scores: Tensor, tile: int) -> Tensor:
    padded = F.pad(scores, (0, -scores.shape[-1] % tile), value=-torch.inf)
    return padded.unflatten(-1, (-1, tile)).amax(-1)


def _skips(peaks: Tensor, factor: float, length: int) -> Tensor:
    """`peaks` is [heads, queries, tiles]. A tile goes only if none of the queries needs it."""
    before = F.pad(peaks.cummax(-1).values[..., :-1], (1, 0), value=-torch.inf)
    bar = min(math.log(factor / length), 0) if factor else -math.inf
    return (peaks - before).amax(1) < bar


def _count(skipping: Skipping, skips: Tensor) -> None:
    skipping.tiles[0] += skips.numel()
    skipping.tiles[1] += skips.sum()


def unskipped_in_decode(scores: Tensor, skipping: Skipping, tile: int, splits: int) -> Tensor:
    """From [KV heads, their queries, context] to [KV heads, context]. Each split starts afresh."""
    length, peaks = scores.shape[-1], _tile_peaks(scores, tile)
    units = -(-length // SPLIT_UNIT_TOKENS)
    splits = min(splits, units)
    edges = [at * units // splits * SPLIT_UNIT_TOKENS // tile for at in range(1, splits)]
    parts = peaks.tensor_split(edges, dim=-1)
    skips = torch.cat([_skips(part, skipping.decode, length) for part in parts], dim=-1)
    _count(skipping, skips)
    return ~skips.repeat_interleave(tile, dim=-1)[:, :length]


def unskipped_in_prefill(scores: Tensor, skipping: Skipping, tile: int) -> Tensor:
    """From [heads, one block of queries, context] to [heads, context]. The diagonal stays."""
    _, count, length = scores.shape
    before = (length - count) // tile
    skips = scores.new_zeros(len(scores), -(-length // tile), dtype=torch.bool)
    if before:
        peaks = _tile_peaks(scores[..., : before * tile], tile)
        skips[:, :before] = _skips(peaks, skipping.prefill, length)
    _count(skipping, skips)
    return ~skips.repeat_interleave(tile, dim=-1)[:, :length]


def selected(keys: Tensor, probes: Tensor, selection: Selection) -> Tensor:
    """From keys [context, KV heads, size] to [KV heads, context]."""
    (length, heads, _), size = keys.shape, selection.group_tokens
    whole = (length - 1) // size
    seen = keys.new_ones(heads, whole + 1, dtype=torch.bool)
    if length > selection.dense_tokens:
        products = keys[: whole * size].float().unflatten(0, (whole, size)) * probes
        best = products.amax(1).sum(-1).T.topk(min(whole, selection.num_groups - 1)).indices
        seen[:, :whole] = False
        seen.scatter_(1, best, True)
    return seen.repeat_interleave(size, dim=-1)[:, :length]
