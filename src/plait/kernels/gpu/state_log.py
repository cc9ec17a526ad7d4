"""The log of the tokens that a stored state lacks (the idea of ReplaySSM)."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.device import current_gpu
from plait.kernels.interface import StateLog
from plait.kernels.layout import Layout

# Of a state, for one warp: while the GPU has room for all programs at once, and beyond that.
_FEW_ITEMS, _ITEMS = 1024, 2048
_FEW_PROGRAMS_EACH = 8


class Sizes(NamedTuple):
    groups: int
    heads: int
    key_size: int
    value_size: int
    decays: int
    """Of a token's head: one, or one for each key channel."""
    ring: int
    columns: int
    rows: int
    """Those of a tile."""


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
def own_log(log, row, head, SIZES: tl.constexpr):
    keys, values, decays, weights = log
    keys += (
        (row * SIZES.groups + head // (SIZES.heads // SIZES.groups)) * SIZES.ring * SIZES.key_size
    )
    own = (row * SIZES.heads + head) * SIZES.ring
    return keys, values + own * SIZES.value_size, decays + own * SIZES.decays, weights + own


@triton.jit
def decay_cells(log, place, live, ks, SIZES: tl.constexpr):
    """An entry's log decays, and which of those exist."""
    # Triton compiles what follows an early return too, so each case needs its own branch.
    if SIZES.decays > 1:
        cells, exist = log[2] + place * SIZES.decays + ks, live & (ks < SIZES.decays)
    else:
        cells, exist = log[2] + place, live
    return cells, exist


@triton.jit
def own_tile(state, head, SIZES: tl.constexpr):
    """Its columns, its rows, its cells, and which of those exist."""
    ks = tl.arange(0, SIZES.columns)[None, :]
    vs = tl.program_id(0) * SIZES.rows + tl.arange(0, SIZES.rows)
    cells = state + (head * SIZES.value_size + vs[:, None]) * SIZES.key_size + ks
    return ks, vs, cells, (vs < SIZES.value_size)[:, None] & (ks < SIZES.key_size)


@triton.jit
def caught_up(stored, log, base, count, ks, vs, SIZES: tl.constexpr, MOST: tl.constexpr):
    """The state after the logged tokens, and their log decay. All loads come before any wait."""
    keys, values, _, weights = log
    cells, exist = decay_cells(
        log, (base + count + SIZES.ring - 1) % SIZES.ring, count > 0, ks, SIZES
    )
    total = tl.load(cells, exist, 0.0)
    entries, at = (), base % SIZES.ring
    for step in tl.static_range(MOST):
        key = tl.load(keys + at * SIZES.key_size + ks, (step < count) & (ks < SIZES.key_size), 0.0)
        value = tl.load(
            values + at * SIZES.value_size + vs, (step < count) & (vs < SIZES.value_size), 0.0
        )
        cells, exist = decay_cells(log, at, step < count, ks, SIZES)
        gate = tl.load(cells, exist, 0.0), tl.load(weights + at, step < count)
        # Triton has no `*` for tuples.
        entries = entries + ((key, value, gate),)  # noqa: RUF005
        at = tl.where(at == SIZES.ring - 1, 0, at + 1)
    state = stored.to(tl.float32) * tl.exp(total)
    for step in tl.static_range(MOST):
        if step < count:
            key, value, gate = entries[step]
            faded = key.to(tl.float32) * (gate[1] * tl.exp(total - gate[0]))
            state += value.to(tl.float32)[:, None] * faded
    return state, total


def sizes_of(log: StateLog, count: int) -> Sizes:
    """For `count` states."""
    (*_, groups, ring, key_size), (heads, _, value_size) = log.keys.shape, log.values.shape[-3:]
    columns, items = (
        max(16, triton.next_power_of_2(key_size)),
        count * heads * value_size * key_size,
    )
    is_few = items <= _FEW_ITEMS * _FEW_PROGRAMS_EACH * current_gpu().processors
    rows = max(1, (_FEW_ITEMS if is_few else _ITEMS) // max(128, columns))
    return Sizes(groups, heads, key_size, value_size, log.decays.shape[-1], ring, columns, rows)


@triton.jit(do_not_specialize=["row", "length", "num_rows"])
def _write_back(
    slot, offsets, log, bases, row, length, num_rows, SIZES: tl.constexpr, ROOM: tl.constexpr
):
    head, layer, base = tl.program_id(1), tl.program_id(2).to(tl.int64), tl.load(bases + row)
    if length > base:
        state = slot + tl.multiple_of(tl.load(offsets + layer), 16)
        ks, vs, cells, inside = own_tile(state, head, SIZES)
        log, stored = (
            own_log(log, layer * num_rows + row, head, SIZES),
            tl.load(cells, inside, 0.0),
        )
        tl.store(cells, caught_up(stored, log, base, length - base, ks, vs, SIZES, ROOM)[0], inside)


def write_back(
    slot: Tensor, offsets: Tensor, logs: StateLog, bases: Tensor, row: int, length: int
) -> None:
    layers, num_rows = logs.keys.shape[:2]
    sizes = sizes_of(logs, layers)
    _write_back[triton.cdiv(sizes.value_size, sizes.rows), sizes.heads, layers](
        slot, offsets, tuple(logs), bases, row, length, num_rows, sizes, logs.room, num_warps=1
    )
