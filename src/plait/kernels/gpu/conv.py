"""Causal depthwise convolution, with the latest inputs kept in a state slot."""

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.recurrence import own_tokens
from plait.kernels.layout import PIECE_TOKENS, Layout

_BLOCK_TOKENS = 8
# With one warp to a program no two warps hold the same channel, so in-place writes are safe.
_BLOCK = 256


@triton.jit
def _inputs_at(x, history, resumes, offsets, live, x_stride, CHANNELS: tl.constexpr):
    """Inputs at `offsets` from the sequence's first token. Negative ones are in its history.

    `x` points at that token and `history` just past the state's last row.
    """
    fresh = tl.load(x + offsets * x_stride, live & (offsets >= 0), other=0.0)
    old = tl.load(history + offsets * CHANNELS, live & (offsets < 0) & resumes, other=0.0)
    return tl.where(offsets >= 0, fresh, old)


@triton.jit
def _save(x, history, resumes, state, count, live, x_stride, CHANNELS, KEPT: tl.constexpr):
    """Write the state after `count` tokens. Oldest first, so that `state` may be the history."""
    for row in tl.static_range(KEPT):
        offset = (count - KEPT + row).to(tl.int64)
        latest = _inputs_at(x, history, resumes, offset, live, x_stride, CHANNELS)
        tl.store(state + row * CHANNELS, latest, live)


@triton.jit
def _load_weights(taps, bias, channels, live, CHANNELS: tl.constexpr, KEPT: tl.constexpr):
    """The taps, and then the bias. A load that came after a store would wait for it."""
    weights = ()
    for row in tl.static_range(KEPT + 1):
        tap = tl.load(taps + row * CHANNELS + channels, live)
        # Triton has no `*` for tuples.
        weights = weights + (tap,)  # noqa: RUF005
    if bias is not None:
        weights = weights + (tl.load(bias + channels, live),)  # noqa: RUF005
    return weights


@triton.jit
def _output(window, weights, STEP: tl.constexpr, KEPT: tl.constexpr, SILU: tl.constexpr):
    total = tl.zeros(window[0].shape, tl.float32)
    for row in tl.static_range(KEPT + 1):
        total += window[STEP + row].to(tl.float32) * weights[row]
    if len(weights) > KEPT + 1:
        total += weights[KEPT + 1]
    if SILU:
        total *= tl.sigmoid(total)
    return total


@triton.jit
def _latest(
    state, log, base, count, live, CHANNELS: tl.constexpr, KEPT: tl.constexpr, RING: tl.constexpr
):
    """The state after `count` logged inputs, which follow position `base`."""
    window = ()
    for row in tl.static_range(KEPT):
        cells = state + (count + row) * CHANNELS
        if log is not None:
            logged = log + (base + count + row - KEPT) % RING * CHANNELS
            cells = tl.where(count + row < KEPT, cells, logged)
        window = window + (tl.load(cells, live, other=0.0),)  # noqa: RUF005
    return window


@triton.jit
def _decode(
    x, taps, bias, states, log, out, sources, targets, offsets, spans, x_stride, state_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, SILU: tl.constexpr, BLOCK: tl.constexpr,
    WIDTH: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    let_next_start()
    sequence = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live = channels < CHANNELS
    source, target = tl.load(sources + sequence), tl.load(targets + sequence)
    first, count = own_tokens(offsets, sequence)
    base, behind = 0, 0
    if log is not None:
        span = spans + 4 * sequence
        base, behind, is_due = tl.load(span + 1), tl.load(span + 2), tl.load(span + 3) != 0
        log += tl.load(span).to(tl.int64) * RING * CHANNELS + channels
        if target == 0:
            await_inputs()
            for step in range(count):
                tl.store(out + (first + step) * CHANNELS + channels, 0.0, live)
            return
    history = states + source.to(tl.int64) * state_stride + channels
    state = states + target.to(tl.int64) * state_stride + channels
    weights = _load_weights(taps, bias, channels, live, CHANNELS, KEPT)
    window = _latest(history, log, base, behind, live & (source > 0), CHANNELS, KEPT, RING)
    await_inputs()
    for step in tl.static_range(WIDTH):
        newer = tl.load(x + (first + step) * x_stride + channels, live & (step < count))
        window = window + (newer,)  # noqa: RUF005
    for step in tl.static_range(WIDTH):
        at, inside = (first + step) * CHANNELS + channels, live & (step < count)
        tl.store(out + at, _output(window, weights, step, KEPT, SILU), inside)
        if log is not None:
            tl.store(log + (base + behind + step) % RING * CHANNELS, window[KEPT + step], inside)
    for row in tl.static_range(KEPT):
        if log is None:
            tl.store(state + row * CHANNELS, window[row + 1], live)
        else:
            tl.store(state + row * CHANNELS, window[row], live & is_due)


@triton.jit(do_not_specialize=["row", "length", "num_rows"])
def _write_back(
    slot, offsets, logs, bases, row, length, num_rows,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr, RING: tl.constexpr,
):  # fmt: skip
    layer, base = tl.program_id(0).to(tl.int64), tl.load(bases + row)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    live, state = channels < CHANNELS, slot + tl.load(offsets + layer) + channels
    log = logs + (layer * num_rows + row) * RING * CHANNELS + channels
    window = _latest(state, log, base, length - base, live, CHANNELS, KEPT, RING)
    for index in tl.static_range(KEPT):
        tl.store(state + index * CHANNELS, window[index], live)


@triton.jit(do_not_specialize=["num_stepped"])
def _prefill(
    x, taps, bias, states, out, sources, token_offsets, pieces, num_stepped, x_stride, state_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, SILU: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK: tl.constexpr,
):  # fmt: skip
    """A program reads each of its tokens once, and all of them before it writes any."""
    piece, done = pieces + 4 * tl.program_id(2), tl.program_id(1) * BLOCK_TOKENS
    first, length, prefill = tl.load(piece), tl.load(piece + 1), tl.load(piece + 2)
    if done >= length:
        return
    origin = tl.load(token_offsets + prefill).to(tl.int64)
    source = tl.load(sources + num_stepped + prefill)
    channels = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live, start = channels < CHANNELS, first - origin + done
    inputs = x + origin * x_stride + channels
    history = states + source.to(tl.int64) * state_stride + KEPT * CHANNELS + channels
    window, weights = (), _load_weights(taps, bias, channels, live, CHANNELS, KEPT)
    for row in tl.static_range(KEPT):
        older = _inputs_at(
            inputs, history, source > 0, start - KEPT + row, live, x_stride, CHANNELS
        )
        window = window + (older,)  # noqa: RUF005
    for step in tl.static_range(BLOCK_TOKENS):
        newer = tl.load(inputs + (start + step) * x_stride, live & (done + step < length))
        window = window + (newer,)  # noqa: RUF005
    for step in tl.static_range(BLOCK_TOKENS):
        at, inside = (origin + start + step) * CHANNELS + channels, live & (done + step < length)
        tl.store(out + at, _output(window, weights, step, KEPT, SILU), inside)
    snapshot = tl.load(piece + 3)
    if (snapshot > 0) & (done == 0):
        state = states + snapshot.to(tl.int64) * state_stride + channels
        count = first + length - origin
        _save(inputs, history, source > 0, state, count, live, x_stride, CHANNELS, KEPT)


@triton.jit(do_not_specialize=["num_stepped"])
def _finish_prefill(
    x, states, sources, targets, token_offsets, num_stepped, x_stride, state_stride,
    CHANNELS: tl.constexpr, KEPT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """A launch of its own, because the target may be the source that `_prefill` still reads."""
    prefill = tl.program_id(0)
    origin = tl.load(token_offsets + prefill).to(tl.int64)
    count = tl.load(token_offsets + prefill + 1) - origin
    source = tl.load(sources + num_stepped + prefill).to(tl.int64)
    target = tl.load(targets + num_stepped + prefill).to(tl.int64)
    channels = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    _save(
        x + origin * x_stride + channels,
        states + source * state_stride + KEPT * CHANNELS + channels, source > 0,
        states + target * state_stride + channels, count, channels < CHANNELS, x_stride,
        CHANNELS, KEPT,
    )  # fmt: skip


def causal_conv(
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    log: Tensor | None,
    layout: Layout,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    out, (_, kept, channels) = x.new_empty(x.shape), states.shape
    shape = x.stride(0), states.stride(0), channels, kept
    blocks = triton.cdiv(channels, _BLOCK)
    if layout.num_decodes:
        spans, ring = (None, 0) if log is None else (layout.log_spans, log.shape[1])
        _decode[layout.num_stepped, blocks](
            x, taps, bias, states, log, out, layout.sources, layout.targets, layout.decode_offsets,
            spans, *shape, silu, _BLOCK, layout.width, ring, num_warps=1, **early(),
        )  # fmt: skip
    if layout.num_prefills:
        _prefill[blocks, PIECE_TOKENS // _BLOCK_TOKENS, len(layout.pieces)](
            x, taps, bias, states, out, layout.sources, layout.token_offsets, layout.pieces,
            layout.num_stepped, *shape, silu, _BLOCK_TOKENS, _BLOCK, num_warps=1,
        )  # fmt: skip
        _finish_prefill[layout.num_prefills, blocks](
            x, states, layout.sources, layout.targets, layout.token_offsets, layout.num_stepped,
            *shape, _BLOCK, num_warps=1,
        )  # fmt: skip
    return out


def write_back_inputs(
    slot: Tensor, offsets: Tensor, logs: Tensor, bases: Tensor, row: int, length: int, kept: int
) -> None:
    layers, num_rows, ring, channels = logs.shape
    _write_back[layers, triton.cdiv(channels, _BLOCK)](
        slot, offsets, logs, bases, row, length, num_rows, channels, kept, _BLOCK, ring, num_warps=1
    )
