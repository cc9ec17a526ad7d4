"""A decode over a stored state and its log, token by token.

The logged tokens are added to the state in registers, while the step's earlier kernels still run.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu import log_products
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.recurrence import own_tokens
from plait.kernels.gpu.state_log import caught_up, decay_cells, own_log, own_tile, sizes_of
from plait.kernels.interface import StateLog
from plait.kernels.layout import Layout


@triton.jit
def _load_token(inputs, token, live, ks, vs, SIZES: tl.constexpr):
    query, key, value, stride = inputs
    return (
        tl.load(query + token * stride + ks, live & (ks < SIZES.key_size), 0.0),
        tl.load(key + token * stride + ks, live & (ks < SIZES.key_size), 0.0),
        tl.load(value + token * stride + vs, live & (vs < SIZES.value_size), 0.0),
    )


@triton.jit
def _step(
    query, key, value, gates, states, log, out, targets, offsets, spans, token_stride, gate_stride,
    state_stride,
    SIZES: tl.constexpr, WIDTH: tl.constexpr, ROOM: tl.constexpr, GATES: tl.constexpr,
    DELTA: tl.constexpr,
):  # fmt: skip
    let_next_start()
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    first, count = own_tokens(offsets, sequence)
    span, target = spans + 4 * sequence, tl.load(targets + sequence)
    row, base, behind = tl.load(span).to(tl.int64), tl.load(span + 1), tl.load(span + 2)
    is_due = tl.load(span + 3) != 0
    ks, vs, cells, inside = own_tile(states + target.to(tl.int64) * state_stride, head, SIZES)
    outputs, real = (
        out + (first * SIZES.heads + head) * SIZES.value_size + vs,
        vs < SIZES.value_size,
    )
    if target == 0:
        await_inputs()
        for step in range(count):
            tl.store(outputs + step * SIZES.heads * SIZES.value_size, 0.0, real)
        return
    log = own_log(log, row, head, SIZES)
    state, elapsed = caught_up(tl.load(cells, inside, 0.0), log, base, behind, ks, vs, SIZES, ROOM)
    await_inputs()

    each: tl.constexpr = SIZES.heads // SIZES.groups
    at = head // each * SIZES.key_size
    inputs = query + at, key + at, value + head * SIZES.value_size, token_stride
    coming = _load_token(inputs, first, True, ks, vs, SIZES)
    coming_gates = GATES(gates, gate_stride, first, True, head, SIZES)
    if is_due:
        tl.store(cells, state, inside)
        elapsed = tl.zeros_like(elapsed)
    for step in range(count):
        q, k, v = coming
        log_decay, strength, skip = coming_gates
        if WIDTH > 1:
            coming = _load_token(inputs, first + step + 1, step + 1 < count, ks, vs, SIZES)
            coming_gates = GATES(
                gates, gate_stride, first + step + 1, step + 1 < count, head, SIZES
            )
        wide_q, wide_k, kept = q.to(tl.float32), k.to(tl.float32), tl.exp(log_decay)
        if DELTA:
            weight = tl.rsqrt(tl.sum(wide_k * wide_k) + 1e-6)
            scale = tl.rsqrt(tl.sum(wide_q * wide_q) + 1e-6) * SIZES.key_size**-0.5
            written = strength * (v.to(tl.float32) - weight * tl.sum(state * (kept * wide_k), 1))
        else:
            weight, scale, written = strength, 1.0, v.to(tl.float32)
        read = tl.sum(state * (kept * wide_q), 1) + written * (weight * tl.sum(wide_q * wide_k))
        tl.store(
            outputs + step * SIZES.heads * SIZES.value_size, read * scale + skip * written, real
        )
        place = (base + behind + step) % SIZES.ring
        elapsed += log_decay
        tl.store(log[1] + place * SIZES.value_size + vs, written, real)
        if tl.program_id(0) == 0:
            decays, exist = decay_cells(log, place, step < count, ks, SIZES)
            tl.store(decays, elapsed, exist)
            tl.store(log[3] + place, weight)
            tl.store(
                log[0] + place * SIZES.key_size + ks, k, (head % each == 0) & (ks < SIZES.key_size)
            )
        if WIDTH > 1:
            state = state * kept + (written * weight)[:, None] * wide_k


def step_with_log(
    rule: tuple[Any, bool],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: tuple[Tensor | float, ...],
    gate_stride: int | tuple[int, int],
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
    out = value.new_empty(value.shape)
    if layout.num_decodes:
        sizes, kernel, each, options = sizes_of(log, layout.num_stepped), _step, 1, {"num_warps": 1}
        if log_products.pays(sizes, value, layout):
            sizes, kernel = sizes._replace(rows=log_products.ROWS), log_products.step
            each, options = log_products.PARTS.value, {"num_warps": log_products.WARPS}
        kernel[triton.cdiv(sizes.value_size, each * sizes.rows), heads, layout.num_stepped](
            query, key, value, tuple(gates), states, tuple(log), out, layout.targets,
            layout.decode_offsets, layout.log_spans, value.stride(0), gate_stride,
            states.stride(0), sizes, layout.width, log.room, *rule, **options, **early(),
        )  # fmt: skip
    return out
