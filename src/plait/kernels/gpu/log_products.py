"""A decode over a stored state and its log, on tensor cores.

One product reads the state for all of a row's tokens. The logged ones count as a few more keys and
values, as those of a piece do in a scan. A program has a long start, so this suits large batches.
"""

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import COMPILED, current_gpu
from plait.kernels.gpu.matmul import dot
from plait.kernels.gpu.overlap import await_inputs, let_next_start
from plait.kernels.gpu.recurrence import own_tokens
from plait.kernels.gpu.state_log import Sizes, own_log
from plait.kernels.layout import Layout

# A program takes `PARTS` tiles of `ROWS`.
ROWS, PARTS, WARPS = 32, tl.constexpr(2), 2
# For each multiprocessor: the items of state, times the tokens of a row.
_LEAST_ITEMS = 120_000
_PREFETCH = tl.constexpr("prefetch.global.L2 [$1]; // $0")


def pays(sizes: Sizes, value: Tensor, layout: Layout) -> bool:
    items = layout.num_stepped * layout.width * sizes.heads * sizes.value_size * sizes.key_size
    # float32 products run without tensor cores, and wider keys would not fit in the registers.
    suits = value.itemsize == 2 and sizes.columns <= 128 and sizes.decays == 1
    return suits and items >= _LEAST_ITEMS * current_gpu().processors


@triton.constexpr_function
def _tokens(ring):
    return max(16, triton.next_power_of_2(ring))


@triton.jit
def _read_keys(log, base, count, steps, SIZES: tl.constexpr):
    """Keys [steps, size], log decays and weights, all zero outside the log; and its whole decay."""
    keys, _, decays, weights = log
    places, live = (base + steps + SIZES.ring) % SIZES.ring, (steps >= 0) & (steps < count)
    ks = tl.arange(0, SIZES.columns)[None, :]
    return (
        tl.load(
            keys + places[:, None] * SIZES.key_size + ks, live[:, None] & (ks < SIZES.key_size), 0.0
        ),
        tl.load(decays + places, live, 0.0),
        tl.load(weights + places, live, 0.0),
        tl.load(decays + (base + count + SIZES.ring - 1) % SIZES.ring, count > 0, 0.0),
    )


@triton.jit
def _catch_up(state, log, base, count, SIZES: tl.constexpr):
    """Add the logged tokens to this program's rows of a head's stored `state`."""
    steps, ks = tl.arange(0, _tokens(SIZES.ring)), tl.arange(0, SIZES.columns)[None, :]
    keys, elapsed, weights, total = _read_keys(log, base, count, steps, SIZES)
    weights *= tl.exp(tl.minimum(total - elapsed, 0.0))
    starts = log[1] + ((base + steps) % SIZES.ring * SIZES.value_size)[None, :]
    for part in tl.range(PARTS, num_stages=PARTS):
        vs = _rows_of(part, SIZES)
        cells, inside = (
            state + vs * SIZES.key_size + ks,
            (vs < SIZES.value_size) & (ks < SIZES.key_size),
        )
        values = tl.load(starts + vs, (steps < count)[None, :] & (vs < SIZES.value_size), 0.0)
        added = dot((values * weights[None, :]).to(keys.dtype), keys)
        kept = tl.load(cells, inside, 0.0).to(tl.float32) * tl.exp(total)
        # A plain sum would become part of the `dot`, and move the tile through shared memory.
        tl.store(cells, tl.fma(added, 1.0, kept), inside)


@triton.jit
def _rows_of(part, SIZES: tl.constexpr):
    return ((tl.program_id(0) * PARTS + part) * SIZES.rows + tl.arange(0, SIZES.rows))[:, None]


@triton.jit
def _prefetch(first, count, MOST: tl.constexpr):
    """Start moving `count` items into the L2 cache."""
    if COMPILED:
        EACH: tl.constexpr = 1024 // first.dtype.element_ty.primitive_bitwidth
        lines = tl.minimum(tl.arange(0, max(32, MOST // EACH)) * EACH, count - 1)
        tl.inline_asm_elementwise(_PREFETCH, "=r,l", [first + lines], tl.int32, False, 1)


@triton.jit
def step(
    query, key, value, gates, states, log, out, targets, offsets, spans, token_stride, gate_stride,
    state_stride,
    SIZES: tl.constexpr, WIDTH: tl.constexpr, ROOM: tl.constexpr,
    GATES: tl.constexpr, DELTA: tl.constexpr,
):  # fmt: skip
    """The state is probed with the step's keys, and then its queries, in one product.

    Its writers are those same keys, and then the logged ones.
    """
    GROUPS: tl.constexpr = SIZES.groups
    HEADS: tl.constexpr = SIZES.heads
    KEY: tl.constexpr = SIZES.key_size
    VALUE: tl.constexpr = SIZES.value_size
    let_next_start()
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, count = own_tokens(offsets, sequence)
    outputs, target = out + (first * HEADS + head) * VALUE, tl.load(targets + sequence)
    span = spans + 4 * sequence
    row, base, behind = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    is_due = tl.load(span + 3) != 0
    if target == 0:
        await_inputs()
        for tile in range(count * PARTS):
            padding = _rows_of(tile % PARTS, SIZES)
            tl.store(outputs + tile // PARTS * HEADS * VALUE + padding, 0.0, padding < VALUE)
        return
    state = states + target.to(tl.int64) * state_stride + head * VALUE * KEY
    log, top = own_log(log, row, head, SIZES), tl.program_id(0) * PARTS * SIZES.rows
    _prefetch(state + top * KEY, (VALUE - top) * KEY, PARTS * SIZES.rows * SIZES.columns)
    _prefetch(log[1], SIZES.ring * VALUE, 2048)
    at, ks = tl.arange(0, _tokens(SIZES.ring)), tl.arange(0, SIZES.columns)[None, :]
    old_keys, old_elapsed, old_weights, total = _read_keys(log, base, behind, at - WIDTH, SIZES)
    await_inputs()

    steps, is_key, is_new = at % WIDTH, at < WIDTH, at < count
    live, tokens = (at < 2 * WIDTH) & (steps < count), first + steps
    log_decay, strength, skip = GATES(gates, gate_stride, tokens, live, head, SIZES)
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
        weights, scales = strength, tl.full([_tokens(SIZES.ring)], 1.0, tl.float32)
    pairs = dot(old_keys, probes.T, tl.where(i < WIDTH, pairs, 0.0))
    gaps = elapsed[None, :] - tl.where(is_key, elapsed, old_elapsed)[:, None]
    pairs *= tl.exp(tl.minimum(gaps, 0.0)) * tl.where(is_key, weights, old_weights)[:, None]
    # A query sees its own token's write, and a key does not.
    seen = (i >= WIDTH) | (i < (steps + at // WIDTH)[None, :])
    pairs = pairs * scales[None, :] + tl.where(is_key[:, None] & (i + WIDTH == j), skip, 0.0)
    mixer = tl.where(seen & live[None, :], pairs, 0.0).to(probes.dtype)
    scales, places = (scales * tl.exp(elapsed))[None, :], (base + behind + steps) % SIZES.ring
    if tl.program_id(0) == 0:
        tl.store(log[2] + places, tl.where(is_due, log_decay, elapsed), is_new)
        tl.store(log[3] + places, weights, is_new)
        in_key = (is_new & (head % (HEADS // GROUPS) == 0))[:, None] & (ks < KEY)
        tl.store(log[0] + places[:, None] * KEY + ks, probes, in_key)

    logged = log[1] + (base + at - WIDTH + SIZES.ring) % SIZES.ring * VALUE
    inputs = tl.where(is_key, value + tokens * token_stride + head * VALUE, logged)[None, :]
    writes = tl.where(is_key, is_new, at - WIDTH < behind)[None, :]
    is_new, is_query = is_new[None, :], (live & (at >= WIDTH))[None, :]
    for part in tl.range(PARTS, num_stages=PARTS):
        vs = _rows_of(part, SIZES)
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
        _catch_up(state, log, base, behind, SIZES)
