"""Decodes over a state that is written back only now and then (the idea of ReplaySSM).

A step reads the state once for all of a row's tokens. The tokens since the state was stored count
as a few more keys and values, as those of a piece do in a scan.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import COMPILED, current_gpu
from plait.kernels.gpu.matmul import dot, padded
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.recurrence import own_tokens, sizes_of
from plait.kernels.interface import StateLog
from plait.kernels.layout import Layout

_ROWS = 16
# For each multiprocessor.
_BUSY_HEADS, _BUSY_TILES = 6, 8
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; // $0")


class Cut(NamedTuple):
    """A program takes `parts` tiles of a head's state, each of `rows`."""

    rows: int
    parts: int
    tokens: int
    stages: int
    warps: int


@triton.jit(do_not_specialize=["num_stepped"])
def _open(
    bases, rows, starts, offsets, targets, spans, num_stepped,
    ROOM: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    sequences = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside = sequences < num_stepped
    row, start = tl.load(rows + sequences, inside), tl.load(starts + sequences, inside)
    live, count = tl.load(targets + sequences, inside, 0) != 0, 1
    if offsets is not None:
        count = tl.load(offsets + sequences + 1, inside) - tl.load(offsets + sequences, inside)
    base = tl.where(live, tl.load(bases + row, live), start)
    is_due = live & (start - base + count > ROOM)
    tl.store(bases + row, start, is_due)
    tl.store(spans + 4 * sequences, row, inside)
    tl.store(spans + 4 * sequences + 1, base, inside)
    tl.store(spans + 4 * sequences + 2, start - base, inside)
    tl.store(spans + 4 * sequences + 3, is_due.to(tl.int32), inside)


def open_logs(bases: Tensor, rows: Tensor, starts: Tensor, room: int, layout: Layout) -> Tensor:
    count, block = len(starts), 128
    spans = starts.new_empty(count, 4)
    _open[(triton.cdiv(count, block),)](
        bases, rows, starts, layout.decode_offsets, layout.targets, spans, count, room, block
    )
    return spans


@triton.jit
def _own_log(log, row, head, SIZES: tl.constexpr, RING: tl.constexpr):
    GROUPS: tl.constexpr = SIZES[0]
    HEADS: tl.constexpr = SIZES[1]
    keys, values, gates = log
    keys += (row * GROUPS + head // (HEADS // GROUPS)) * RING * SIZES[2]
    own = (row * HEADS + head) * RING
    return keys, values + own * SIZES[3], gates + 2 * own


@triton.jit
def _read_keys(log, base, count, steps, SIZES: tl.constexpr, RING: tl.constexpr):
    """Keys [steps, size], log decays and weights, all zero outside the log; and its whole decay."""
    keys, _, gates = log
    places, live = (base + steps + RING) % RING, (steps >= 0) & (steps < count)
    ks = tl.arange(0, SIZES[4])[None, :]
    return (
        tl.load(keys + places[:, None] * SIZES[2] + ks, live[:, None] & (ks < SIZES[2]), 0.0),
        tl.load(gates + places, live, 0.0),
        tl.load(gates + RING + places, live, 0.0),
        tl.load(gates + (base + count + RING - 1) % RING, count > 0, 0.0),
    )


@triton.jit
def _catch_up(state, log, base, count, SIZES: tl.constexpr, RING: tl.constexpr, CUT: tl.constexpr):
    """Add the logged tokens to this program's rows of a head's stored `state`."""
    steps, ks = tl.arange(0, CUT.tokens), tl.arange(0, SIZES[4])[None, :]
    keys, elapsed, weights, total = _read_keys(log, base, count, steps, SIZES, RING)
    weights *= tl.exp(tl.minimum(total - elapsed, 0.0))
    starts = log[1] + ((base + steps) % RING * SIZES[3])[None, :]
    for part in tl.range(CUT.parts, num_stages=CUT.stages):
        vs = _rows_of(part, CUT)
        cells, inside = state + vs * SIZES[2] + ks, (vs < SIZES[3]) & (ks < SIZES[2])
        values = tl.load(starts + vs, (steps < count)[None, :] & (vs < SIZES[3]), 0.0)
        added = dot((values * weights[None, :]).to(keys.dtype), keys)
        kept = tl.load(cells, inside, 0.0).to(tl.float32) * tl.exp(total)
        # A plain sum would become part of the `dot`, and move the tile through shared memory.
        tl.store(cells, tl.fma(added, 1.0, kept), inside)


@triton.jit
def _rows_of(part, CUT: tl.constexpr):
    return ((tl.program_id(0) * CUT.parts + part) * CUT.rows + tl.arange(0, CUT.rows))[:, None]


@triton.jit
def _prefetch(first, count, MOST: tl.constexpr):
    """Start moving `count` items into the L2 cache."""
    if COMPILED:
        EACH: tl.constexpr = 1024 // first.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(tl.arange(0, max(32, MOST // EACH)) * EACH, count - 1)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [first + lines], tl.int32, False, 1)


@triton.jit
def _step(
    query, key, value, gates, states, log, out, targets, offsets, spans, token_stride, gate_stride,
    state_stride,
    SIZES: tl.constexpr, RING: tl.constexpr, CUT: tl.constexpr, WIDTH: tl.constexpr,
    GATES: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """The state is probed with the step's keys, and then its queries, in one product.

    Its writers are those same keys, and then the logged ones.
    """
    GROUPS: tl.constexpr = SIZES[0]
    HEADS: tl.constexpr = SIZES[1]
    KEY: tl.constexpr = SIZES[2]
    VALUE: tl.constexpr = SIZES[3]
    let_next_start()
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, count = own_tokens(offsets, sequence)
    outputs, target = out + (first * HEADS + head) * VALUE, tl.load(targets + sequence)
    span = spans + 4 * sequence
    row, base, behind = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    is_due = tl.load(span + 3) != 0
    if target == 0:
        await_inputs()
        for tile in range(count * CUT.parts):
            padding = _rows_of(tile % CUT.parts, CUT)
            tl.store(outputs + tile // CUT.parts * HEADS * VALUE + padding, 0.0, padding < VALUE)
        return
    state = states + target.to(tl.int64) * state_stride + head * VALUE * KEY
    log, top = _own_log(log, row, head, SIZES, RING), tl.program_id(0) * CUT.parts * CUT.rows
    _prefetch(state + top * KEY, (VALUE - top) * KEY, min(2, CUT.parts) * CUT.rows * SIZES[4])
    _prefetch(log[1], RING * VALUE, 2048)
    at, ks = tl.arange(0, CUT.tokens), tl.arange(0, SIZES[4])[None, :]
    old_keys, old_elapsed, old_weights, total = _read_keys(
        log, base, behind, at - WIDTH, SIZES, RING
    )
    await_inputs()

    steps, is_key, is_new = at % WIDTH, at < WIDTH, at < count
    live, tokens = (at < 2 * WIDTH) & (steps < count), first + steps
    log_decay, strength, skip = GATES(gates, gate_stride, tokens, live, head)
    starts = tl.where(is_key, key, query) + tokens * token_stride + head // (HEADS // GROUPS) * KEY
    probes = tl.load(starts[:, None] + ks, live[:, None] & (ks < KEY), 0.0)
    i, j = at[:, None], at[None, :]
    if WIDTH > 1:
        log_decay = tl.sum(tl.where(i <= steps[None, :], log_decay[:, None], 0.0), 0)
    elapsed, pairs = total + log_decay, dot(probes, probes.T)
    if DELTA:
        weights = tl.rsqrt(tl.sum(tl.where(i == j, pairs, 0.0), 0) + 1e-6)
        scales = weights * tl.where(is_key, 1.0, KEY**-0.5)
    else:
        weights, scales = strength, tl.full([CUT.tokens], 1.0, tl.float32)
    pairs = dot(old_keys, probes.T, tl.where(i < WIDTH, pairs, 0.0))
    gaps = elapsed[None, :] - tl.where(is_key, elapsed, old_elapsed)[:, None]
    pairs *= tl.exp(tl.minimum(gaps, 0.0)) * tl.where(is_key, weights, old_weights)[:, None]
    # A query sees its own token's write, and a key does not.
    seen = (i >= WIDTH) | (i < (steps + at // WIDTH)[None, :])
    pairs = pairs * scales[None, :] + tl.where(is_key[:, None] & (i + WIDTH == j), skip, 0.0)
    mixer = tl.where(seen & live[None, :], pairs, 0.0).to(probes.dtype)
    scales, places = (scales * tl.exp(elapsed))[None, :], (base + behind + steps) % RING
    if tl.program_id(0) == 0:
        tl.store(log[2] + places, tl.where(is_due, log_decay, elapsed), is_new)
        tl.store(log[2] + RING + places, weights, is_new)
        in_key = (is_new & (head % (HEADS // GROUPS) == 0))[:, None] & (ks < KEY)
        tl.store(log[0] + places[:, None] * KEY + ks, probes, in_key)

    logged = log[1] + (base + at - WIDTH + RING) % RING * VALUE
    inputs = tl.where(is_key, value + tokens * token_stride + head * VALUE, logged)[None, :]
    writes = tl.where(is_key, is_new, at - WIDTH < behind)[None, :]
    is_new, is_query = is_new[None, :], (live & (at >= WIDTH))[None, :]
    for part in tl.range(CUT.parts, num_stages=CUT.stages):
        vs = _rows_of(part, CUT)
        tile = tl.load(state + vs * KEY + ks, (vs < VALUE) & (ks < KEY), 0.0)
        given = tl.load(inputs + vs, writes & (vs < VALUE), 0.0)
        values, stored = given, dot(tile.to(probes.dtype), probes.T) * scales
        # Each round turns one more token's value into its correction.
        for _ in tl.static_range(WIDTH * DELTA):
            wanted = strength[None, :] * (given - dot(values, mixer, stored))
            values = tl.where(is_new, wanted.to(values.dtype), values)
        read = dot(values, mixer, stored)
        tl.store(outputs + steps[None, :] * HEADS * VALUE + vs, read, is_query & (vs < VALUE))
        tl.store(log[1] + places[None, :] * VALUE + vs, values, is_new & (vs < VALUE))
    if is_due:
        _catch_up(state, log, base, behind, SIZES, RING, CUT)


def _cut(log: StateLog, heads: int) -> tuple[int, Cut]:
    """The programs for each of `heads` states, and their tiles."""
    *_, ring, value_size = log.values.shape
    tiles, gpu = triton.cdiv(value_size, _ROWS), current_gpu()
    # What comes before the loop costs as much as a few tiles, so a busy GPU does it once a head.
    is_busy = heads >= _BUSY_HEADS * gpu.processors
    parts = tiles if is_busy else 2 if heads * tiles > _BUSY_TILES * gpu.processors else 1
    # float32 products run without tensor cores, and would not fit in the registers of one warp.
    stages, warps = (1, 4) if log.values.itemsize == 4 else (min(3, parts), 1)
    return triton.cdiv(tiles, parts), Cut(_ROWS, parts, padded(ring), stages, warps)


def step_with_log(
    rule: tuple[Any, bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: tuple[Tensor | float, ...],
    gate_stride: int,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> Tensor:
    """Returns the outputs of the whole step, with those of its prefills still to be written.

    `rule` has a Triton function, from the gates to each token's log decay and strength and the
    head's skip; and whether it is the delta rule.
    """
    tokens, heads, _ = value.shape
    assert tokens == 1 or query.stride(0) == key.stride(0) == value.stride(0), "one projection"
    out, sizes, ring = value.new_empty(value.shape), sizes_of(key, value), log.keys.shape[2]
    if layout.num_decodes:
        programs, cut = _cut(log, heads * layout.num_stepped)
        _step[programs, heads, layout.num_stepped](
            query, key, value, tuple(gates), states, tuple(log), out, layout.targets,
            layout.decode_offsets, layout.log_spans, value.stride(0), gate_stride,
            states.stride(0), tl.constexpr(sizes), ring, cut, layout.width, *rule,
            num_warps=cut.warps, **early(),
        )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["row", "length", "num_rows"])
def _write_back(
    slot, offsets, log, bases, row, length, num_rows,
    SIZES: tl.constexpr, RING: tl.constexpr, CUT: tl.constexpr,
):  # fmt: skip
    head, layer, base = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.load(bases + row)
    if length > base:
        state = slot + tl.multiple_of(tl.load(offsets + layer), 16) + head * SIZES[3] * SIZES[2]
        log = _own_log(log, layer * num_rows + row, head, SIZES, RING)
        _catch_up(state, log, base, length - base, SIZES, RING, CUT)


def write_back(
    slot: Tensor, offsets: Tensor, logs: StateLog, bases: Tensor, row: int, length: int
) -> None:
    layers, num_rows, heads, ring, _ = logs.values.shape
    sizes = sizes_of(logs.keys[0, :, :, 0], logs.values[0, :, :, 0])
    programs, cut = _cut(logs, layers * heads)
    _write_back[programs, heads, layers](
        slot, offsets, tuple(logs), bases, row, length, num_rows, tl.constexpr(sizes), ring, cut,
        num_warps=cut.warps,
    )  # fmt: skip
