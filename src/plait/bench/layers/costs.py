"""The least that each operation must move and multiply.

A cost model takes the operation's result, then its arguments. Every byte counts once, and only the
arithmetic of matrix products counts.
"""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from plait.kernels.interface import (
    Activations,
    Choices,
    HeadNorms,
    IndexPages,
    KvPages,
    Matrix,
    NgramHashes,
    Quantized,
    Skipping,
    StateLog,
    StreamUpdate,
)
from plait.kernels.layout import Layout


class Cost(NamedTuple):
    num_bytes: int
    flops: int = 0
    experts_hit: int | None = None


def cost_of(name: str, result: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Cost | None:
    """None if the operation has no model, or takes arguments that its model does not know."""
    if name not in _MODELS:
        return None
    try:
        bound = inspect.signature(_MODELS[name]).bind(result, *args, **kwargs)
    except TypeError:
        return None
    return _MODELS[name](*bound.args, **bound.kwargs)


def tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, nn.Module):
            yield from value.parameters()
        elif isinstance(value, tuple | list):
            yield from tensors_in(value)


def _bytes(*values: object) -> int:
    return sum(one.nbytes for one in tensors_in(values))


def _read(x: Activations) -> Tensor:
    """The smallest form that a product could read."""
    return x.values if isinstance(x, Quantized) else x


def _each(array: Tensor, axes: int = 1) -> int:
    """Bytes for one index along the leading `axes`."""
    return math.prod(array.shape[axes:]) * array.itemsize


def _token_bytes(pages: KvPages) -> int:
    return _each(pages.keys, 2) + _each(pages.values, 2)


def _context(layout: Layout, most: int | None = None) -> tuple[int, int]:
    """Counts the cached tokens read, and the query-key pairs. No query sees over `most`."""
    seen = np.minimum(layout.positions.cpu().numpy().astype(np.int64) + 1, most or layout.longest)
    by_row = np.zeros(len(layout.page_table), np.int64)
    np.maximum.at(by_row, layout.rows.cpu().numpy(), seen)
    return int(by_row.sum()), int(seen.sum())


def _streaming(out: object, *args: object, **kwargs: object) -> Cost:
    return Cost(_bytes(out, *args, *kwargs.values()))


def _rms_norm(
    out: Activations,
    x: Tensor,
    gain: Tensor,
    eps: float,
    update: Tensor | None = None,
    quantize: bool = False,
) -> Cost:
    return Cost(_bytes(out, x, gain) + (0 if update is None else _bytes(update, x)))


def _norm_streams(
    out: Tensor, x: Tensor, gain: Tensor | None, eps: float, update: StreamUpdate | None = None
) -> Cost:
    normed = 0 if gain is None else _bytes(out, gain)
    return Cost(_bytes(x) + normed + (0 if update is None else _bytes(update, x)))


def _mix_streams(out: Tensor, normed: Tensor, low: Tensor, up: Tensor) -> Cost:
    return Cost(_bytes(out, normed, low, up), 2 * len(low) * up.numel())


def _embed_ngrams(
    out: Tensor,
    recent: Tensor,
    hashes: NgramHashes,
    table: Tensor,
    scale: Tensor | None,
    dtype: object,
) -> Cost:
    """The table's rows count as if they were on the device, though they come over the bus."""
    return Cost(_bytes(out, recent) + len(recent) * len(hashes.heads) * _each(table))


def _linear(
    out: Activations,
    x: Activations,
    matrices: Sequence[Matrix],
    bias: Tensor | None = None,
    into: Tensor | None = None,
) -> Cost:
    size = sum(math.prod(matrix.shape) for matrix in matrices)
    return Cost(_bytes(out, _read(x), matrices, bias), 2 * len(_read(x)) * size)


def _gated_linear(out: Activations, x: Activations, matrix: Matrix, quantize: bool = False) -> Cost:
    return _linear(out, x, [matrix])


def _torch_linear(out: Tensor, x: Tensor, weight: Tensor) -> Cost:
    return Cost(_bytes(out, x, weight), 2 * len(x) * weight.numel())


def _rotate_and_store(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    norms: HeadNorms | None,
    rotations: Tensor,
    pages: KvPages,
    layout: Layout,
    scales: tuple[float, float] = (1.0, 1.0),
) -> Cost:
    angles = len(layout.text_positions.unique()) * _each(rotations)
    return Cost(_bytes(out, query, key, value, norms) + angles + len(key) * _token_bytes(pages))


def _paged_attention(
    out: Tensor,
    query: Tensor,
    pages: KvPages,
    scale: float,
    gate: Tensor | None,
    layout: Layout,
    sparsity: Skipping | None = None,
) -> Cost:
    """Random keys leave skip-softmax next to nothing to skip, so it counts as dense."""
    tokens, pairs = _context(layout)
    flops = 2 * pairs * query.shape[1] * (query.shape[2] + pages.values.shape[3])
    return Cost(_bytes(out, query, gate) + tokens * _token_bytes(pages), flops)


def _latent_attention(
    out: Tensor,
    query: Tensor,
    latent_query: Tensor,
    pages: KvPages,
    scale: float,
    layout: Layout,
    chosen: Tensor | None = None,
) -> Cost:
    tokens, pairs = _context(layout, None if chosen is None else chosen.shape[1])
    flops = 2 * pairs * query.shape[1] * (query.shape[2] + 2 * latent_query.shape[2])
    return Cost(_bytes(out, query, latent_query, chosen) + tokens * _token_bytes(pages), flops)


def _choose_tokens(
    out: Tensor, query: Tensor, shares: Tensor, keys: Tensor, count: int, layout: Layout
) -> Cost:
    tokens, pairs = _context(layout)
    flops = 2 * pairs * math.prod(query.shape[1:])
    return Cost(_bytes(out, query, shares) + tokens * _each(keys, 2), flops)


def _index_groups(
    out: Tensor,
    query: Tensor,
    key: Tensor,
    norms: HeadNorms,
    rotations: Tensor,
    pages: IndexPages,
    layout: Layout,
) -> Cost:
    angles = len(layout.text_positions.unique()) * _each(rotations)
    stored = len(key) * sum(map(_each, pages)) // pages.inputs.shape[1]
    return Cost(_bytes(out, query, key, norms) + angles + stored)


def _choose_groups(
    out: Tensor, query: Tensor, pages: IndexPages, count: int, layout: Layout
) -> Cost:
    """A token with no more groups than it may pick needs no scores."""
    whole = (layout.positions.cpu().numpy().astype(np.int64) + 1) // pages.group_tokens
    whole, by_row = whole * (whole > count), np.zeros(len(layout.page_table), np.int64)
    np.maximum.at(by_row, layout.rows.cpu().numpy(), whole)
    flops = 2 * int(whole.sum()) * math.prod(query.shape[1:])
    return Cost(_bytes(out, query) + int(by_row.sum()) * _each(pages.keys, 2), flops)


def _attend_to_groups(
    out: Tensor,
    query: Tensor,
    pages: KvPages,
    scale: float,
    gate: Tensor,
    layout: Layout,
    chosen: Tensor,
    group_tokens: int,
) -> Cost:
    tokens, pairs = _context(layout, chosen.shape[1] * group_tokens)
    flops = 4 * pairs * math.prod(query.shape[1:])
    return Cost(_bytes(out, query, gate, chosen) + tokens * _token_bytes(pages), flops)


def _causal_conv(
    out: Tensor,
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    log: Tensor | None,
    layout: Layout,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Cost:
    moved, logged = int(layout.sources.count_nonzero() + layout.targets.count_nonzero()), 0
    if log is not None and layout.log_spans is not None:
        moved -= layout.num_stepped - int(layout.log_spans[:, 3].sum())
        logged = layout.num_decodes * _each(log[0])
    return Cost(_bytes(out, x, taps, bias) + moved * _each(states) + logged)


def _logged_recurrence(products: int) -> Callable[..., Cost]:
    """Each token multiplies the whole state `products` times, the last time for its output."""

    def model(
        out: Tensor,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        gates: tuple[object, ...],
        states: Tensor,
        log: StateLog,
        layout: Layout,
    ) -> Cost:
        moved, entries = int(layout.sources.count_nonzero()) + layout.num_prefills, 0
        if layout.log_spans is not None:
            *_, logged, due = layout.log_spans.sum(0).tolist()
            moved, entries = moved + due, logged + layout.num_decodes
        log_bytes = entries * sum(map(_each, log)) // log.keys.shape[2]
        flops = 2 * products * len(key) * math.prod(states.shape[1:])
        return Cost(
            _bytes(out, query, key, value, gates) + moved * _each(states) + log_bytes, flops
        )

    return model


def _expert_mlp(
    out: Tensor, x: Activations, choices: Choices, up: Matrix, down: Matrix, hits: Tensor
) -> Cost:
    count = len(up.values)
    own = choices.experts[choices.experts < count]
    hit, size = len(own.unique()), (math.prod(up.shape) + math.prod(down.shape)) // count
    weights = hit * _bytes(up, down) // count
    return Cost(_bytes(out, _read(x), choices) + weights, 2 * len(own) * size, hit)


_MODELS: dict[str, Callable[..., Cost]] = {
    "rms_norm": _rms_norm,
    "gated_rms_norm": _streaming,
    "norm_streams": _norm_streams,
    "mix_streams": _mix_streams,
    "embed_ngrams": _embed_ngrams,
    "gate_ngrams": _streaming,
    "silu_gate": _streaming,
    "route": _streaming,
    "linear": _linear,
    "gated_linear": _gated_linear,
    "torch.linear": _torch_linear,
    "rotate_and_store": _rotate_and_store,
    "paged_attention": _paged_attention,
    "latent_attention": _latent_attention,
    "index_groups": _index_groups,
    "choose_groups": _choose_groups,
    "attend_to_groups": _attend_to_groups,
    "choose_tokens": _choose_tokens,
    "causal_conv": _causal_conv,
    "gated_delta_rule": _logged_recurrence(3),
    "channel_delta_rule": _logged_recurrence(3),
    "selective_scan": _logged_recurrence(2),
    "expert_mlp": _expert_mlp,
}
