"""The decode step of the delta rule with a decay for each key channel, token by token."""

import triton
import triton.language as tl
from torch import Tensor

from plait.kernels.gpu.delta import log_decay_of
from plait.kernels.gpu.overlap import await_inputs, early, let_next_start
from plait.kernels.gpu.recurrence import own_tokens, sizes_of
from plait.kernels.interface import DeltaGates
from plait.kernels.layout import Layout

# Many single-warp programs keep the most loads in flight, and need no barrier. With smaller
# tiles, an H200 cannot start them fast enough.
_TILE_BYTES = 4096


@triton.jit
def _advance(stored, q, k, v, gates, gate_strides, token, head, KEY: tl.constexpr):
    """Decay the columns of a state, write what it does not already recall of `v`, and read it."""
    decay, write, rate, bias = gates
    ks = tl.arange(0, k.shape[0])
    raw = tl.load(decay + token * gate_strides[0] + head * KEY + ks, ks < KEY, other=0.0)
    own_bias = tl.load(bias + head * KEY + ks, ks < KEY, other=0.0)
    log_decay = log_decay_of(raw, tl.load(rate + head), own_bias)
    strength = tl.sigmoid(tl.load(write + token * gate_strides[1] + head).to(tl.float32))
    q = (q * (tl.rsqrt(tl.sum(q * q) + 1e-6) * KEY**-0.5))[None, :]
    k = (k * tl.rsqrt(tl.sum(k * k) + 1e-6))[None, :]
    state = stored.to(tl.float32) * tl.exp(log_decay)[None, :]
    state += (strength * (v - tl.sum(state * k, 1)))[:, None] * k
    return state, tl.sum(state * q, 1)


@triton.jit
def _step(
    query, key, value, gates, states, out, sources, targets, offsets, counts, token_stride,
    gate_strides, state_stride,
    GROUPS: tl.constexpr, HEADS: tl.constexpr, KEY: tl.constexpr, VALUE: tl.constexpr,
    BLOCK_KEY: tl.constexpr, BLOCK_VALUE: tl.constexpr,
):  # fmt: skip
    let_next_start()
    head, sequence = tl.program_id(1), tl.program_id(2).to(tl.int64)
    ks, vs = tl.arange(0, BLOCK_KEY), tl.program_id(0) * BLOCK_VALUE + tl.arange(0, BLOCK_VALUE)
    first, count = own_tokens(offsets, sequence)
    outputs = out + (first * HEADS + head) * VALUE + vs
    source, target = tl.load(sources + sequence), tl.load(targets + sequence)
    if target == 0:
        await_inputs()
        for step in range(count if counts is None else 0):
            tl.store(outputs + step * HEADS * VALUE, 0.0, vs < VALUE)
        return
    cells = states + (head * VALUE + vs[:, None]) * KEY + ks[None, :]
    inside = (vs < VALUE)[:, None] & (ks < KEY)[None, :]
    stored = tl.load(cells + source.to(tl.int64) * state_stride, inside & (source > 0), other=0.0)
    await_inputs()

    if counts is not None:
        count = tl.load(counts + sequence)
    for step in range(count):
        token = first + step
        key_at = token * token_stride + head // (HEADS // GROUPS) * KEY + ks
        q = tl.load(query + key_at, ks < KEY, other=0.0).to(tl.float32)
        k = tl.load(key + key_at, ks < KEY, other=0.0).to(tl.float32)
        v = tl.load(value + token * token_stride + head * VALUE + vs, vs < VALUE).to(tl.float32)
        state, read = _advance(stored, q, k, v, gates, gate_strides, token, head, KEY)
        if counts is None:
            tl.store(outputs + step * HEADS * VALUE, read, vs < VALUE)
        stored = state.to(stored.dtype)
    if offsets is None or counts is not None:
        tl.store(cells + target.to(tl.int64) * state_stride, stored, inside)


def step_decodes(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, states: Tensor, layout: Layout
) -> Tensor:
    """Returns the outputs of the whole step, with those of its prefills still to be written."""
    tokens, heads, value_size = value.shape
    assert tokens == 1 or query.stride(0) == key.stride(0) == value.stride(0), "one projection"
    out = value.new_empty(value.shape)
    if layout.num_decodes:
        row_bytes = max(128, triton.next_power_of_2(key.shape[-1])) * states.itemsize
        rows = max(1, _TILE_BYTES // row_bytes)
        gate_strides = gates.decay.stride(0), gates.write.stride(0)
        _step[triton.cdiv(value_size, rows), heads, layout.num_stepped](
            query, key, value, tuple(gates), states, out, layout.sources, layout.targets,
            layout.decode_offsets, layout.kept, value.stride(0), gate_strides, states.stride(0),
            *sizes_of(key, value), rows, num_warps=1, **early(),
        )  # fmt: skip
    return out
