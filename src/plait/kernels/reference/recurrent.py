"""Causal convolution, the two delta rules and Mamba2's scan."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import DeltaGates, ScanGates, StateLog
from plait.kernels.layout import Layout
from plait.kernels.reference.state_log import catch_up, latest_inputs


def _read(states: Tensor, layout: Layout) -> Tensor:
    """A copy of the state that each sequence starts from."""
    (fresh,) = layout.shared("fresh sequences", lambda: torch.where(layout.sources == 0))
    return states.index_select(0, layout.sources).index_fill_(0, fresh, 0)


def _convolve(window: Tensor, taps: Tensor, bias: Tensor | None, silu: bool) -> Tensor:
    """`window` is [..., width - 1 + tokens, channels]."""
    count = window.shape[-2] - len(taps) + 1
    total = window[..., :count, :] * taps[0]
    for shift in range(1, len(taps)):
        total.addcmul_(window[..., shift : shift + count, :], taps[shift])
    if bias is not None:
        total += bias
    return F.silu(total) if silu else total


def causal_conv(
    x: Tensor,
    taps: Tensor,
    states: Tensor,
    log: Tensor | None,
    layout: Layout,
    bias: Tensor | None = None,
    silu: bool = True,
) -> Tensor:
    out, kept, decodes = x.new_empty(x.shape), len(taps) - 1, layout.num_stepped
    history = _read(states, layout)
    if log is not None and layout.log_spans is not None:
        rows, bases, counts, is_due = layout.log_spans.unbind(1)
        live, (due,) = layout.targets[:decodes] != 0, torch.where(is_due)
        history[:decodes] = latest_inputs(history[:decodes], log, rows * live, bases, counts)
        states[layout.targets[due]] = history[due]
    for index, (going, tokens) in enumerate(layout.decode_steps):
        window = torch.cat([history[going], x[tokens, None]], dim=1)
        out[tokens] = _convolve(window, taps, bias, silu)[:, 0].to(x.dtype)
        history[going] = window[:, 1:]
        if log is None:
            states[layout.targets[going]] = window[:, 1:]
        else:
            own, at = live[going], (bases + counts + index)[going] % log.shape[1]
            log[rows[going][own], at[own]] = x[tokens][own]
    for prefill, before in zip(layout.prefills, history[decodes:], strict=False):
        window = torch.cat([before, x[prefill.tokens]])
        out[prefill.tokens] = _convolve(window, taps, bias, silu)
        for piece, slot in prefill.pieces:
            if slot:
                states[slot] = window[piece.stop - prefill.tokens.start :][:kept]
        states[prefill.target] = window[-kept:]
    return out


def _inverse_length(x: Tensor) -> Tensor:
    return torch.rsqrt(x.float().square().sum(-1, keepdim=True) + 1e-6)


def _delta_inputs(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates
) -> tuple[Tensor, ...]:
    """Each is [tokens, value heads, size], where a gate for a whole head has size 1."""
    tokens, heads, _ = value.shape

    def unit(x: Tensor) -> Tensor:
        return (x * _inverse_length(x)).repeat_interleave(heads // x.shape[1], dim=1)

    time = F.softplus(gates.decay.float() + gates.bias).reshape(tokens, heads, -1)
    return (
        unit(query) * key.shape[-1] ** -0.5,
        unit(key),
        value.float(),
        -gates.rate[:, None] * time,
        gates.write.float().sigmoid()[..., None],
    )


def _delta_rule(
    run_piece: Callable[..., Tensor],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: DeltaGates,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> Tensor:
    inputs, before = _delta_inputs(query, key, value, gates), _read(states, layout).float()
    out, each = _outputs(value), value.shape[1] // key.shape[1]

    def step(state: Tensor, tokens: Tensor | slice) -> tuple[Tensor, ...]:
        query, unit_key, value, log_decay, write = (x[tokens] for x in inputs)
        correction = _correction(state, unit_key, value, log_decay, write)
        out[tokens] = _scan_step(state, query, unit_key, correction, log_decay)
        weights = _inverse_length(key[tokens]).repeat_interleave(each, 1)
        return key[tokens], correction, log_decay, weights[..., 0]

    _decode_with_log(step, before, states, log, layout)
    _prefill(run_piece, inputs, out, before, states, layout)
    return out.to(value.dtype)


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, states: Tensor, log: StateLog,
    layout: Layout,
) -> Tensor:  # fmt: skip
    return _delta_rule(_delta_piece, query, key, value, gates, states, log, layout)


def channel_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, states: Tensor, log: StateLog,
    layout: Layout,
) -> Tensor:  # fmt: skip
    return _delta_rule(_channel_piece, query, key, value, gates, states, log, layout)


def selective_scan(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gates: ScanGates,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> Tensor:
    def per_head(x: Tensor) -> Tensor:
        return x.float().repeat_interleave(value.shape[1] // x.shape[1], dim=1)

    time = F.softplus(gates.time.float() + gates.bias).clamp(gates.min_step, gates.max_step)
    log_decay, out, before = -gates.rate * time, _outputs(value), _read(states, layout).float()
    inputs = per_head(query), per_head(key), value * time[..., None], log_decay[..., None]

    def step(state: Tensor, tokens: Tensor | slice) -> tuple[Tensor, ...]:
        out[tokens] = _scan_step(state, *(x[tokens] for x in inputs))
        return key[tokens], value[tokens], log_decay[tokens, :, None], time[tokens]

    _decode_with_log(step, before, states, log, layout)
    _prefill(_scan_piece, inputs, out, before, states, layout)
    return (out + gates.skip[:, None] * value).to(value.dtype)


def _outputs(value: Tensor) -> Tensor:
    return value.new_empty(value.shape, dtype=torch.float32)


def _decode_with_log(
    step: Callable[[Tensor, Tensor | slice], tuple[Tensor, ...]],
    before: Tensor,
    states: Tensor,
    log: StateLog,
    layout: Layout,
) -> None:
    """`step` advances states by some tokens, and returns their keys, values, decays and weights."""
    if layout.log_spans is None:
        return
    rows, bases, counts, is_due = layout.log_spans.unbind(1)
    live, before = layout.targets[: len(rows)] != 0, before[: len(rows)]
    # Padding's row has no log.
    elapsed = catch_up(before, log, rows * live, bases, counts)
    (due,) = torch.where(is_due)
    states[layout.targets[due]], elapsed[due] = before[due].to(states.dtype), 0
    for index, (going, tokens) in enumerate(layout.decode_steps):
        keys, values, log_decay, weights = step(state := before[going], tokens)
        if layout.decode_offsets is not None:
            before[going] = state
        elapsed[going] += log_decay
        own = live[going]
        row, at = rows[going][own], (bases + counts + index)[going][own] % log.keys.shape[2]
        log.keys[row, :, at], log.values[row, :, at] = keys[own], values[own].to(keys.dtype)
        log.decays[row, :, at], log.weights[row, :, at] = elapsed[going][own], weights[own]


def _prefill(
    run_piece: Callable[..., Tensor],
    inputs: tuple[Tensor, ...],
    out: Tensor,
    before: Tensor,
    states: Tensor,
    layout: Layout,
) -> None:
    """Carry each state from `before`, past its snapshots, to its target."""
    for prefill, state in zip(layout.prefills, before[layout.num_stepped :], strict=False):
        for piece, slot in prefill.pieces:
            by_head = (x[piece].transpose(0, 1) for x in inputs)
            out[piece] = run_piece(state, *by_head).transpose(0, 1)
            if slot:
                states[slot] = state
        states[prefill.target] = state


def _recall(state: Tensor, vector: Tensor) -> Tensor:
    """`state @ vector` for a batch of each. On a CPU a row is several times as fast as a column."""
    return (vector.unsqueeze(-2) @ state.mT).squeeze(-2)


def _scan_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor
) -> Tensor:
    """One token for each of a batch of states, which are updated in place."""
    state.mul_(log_decay.exp()[..., None, :]).addcmul_(value[..., None], key[..., None, :])
    return _recall(state, query)


def _correction(
    state: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write: Tensor
) -> Tensor:
    """The delta rule writes only what the decayed state does not already recall."""
    return write * (value - _recall(state, key * log_decay.exp()))


def _channel_piece(state: Tensor, *inputs: Tensor) -> Tensor:
    """Token by token: the closed form needs a decay for each pair of tokens and each channel."""
    outputs = []
    for query, key, value, log_decay, write in zip(*(x.unbind(1) for x in inputs), strict=True):
        correction = _correction(state, key, value, log_decay, write)
        outputs.append(_scan_step(state, query, key, correction, log_decay))
    return torch.stack(outputs, dim=1)


def _decay_between(elapsed: Tensor) -> Tensor:
    return (elapsed - elapsed.mT).tril().exp().tril()


def _scan_piece(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor
) -> Tensor:
    """A run of tokens, [heads, tokens, size], for one state, which is updated in place."""
    elapsed = log_decay.cumsum(dim=1)
    out = elapsed.exp() * (query @ state.mT) + (_decay_between(elapsed) * (query @ key.mT)) @ value
    total = elapsed[:, -1:]
    state.mul_(total.exp()).add_((value * (total - elapsed).exp()).mT @ key)
    return out


def _delta_piece(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write: Tensor
) -> Tensor:
    """Each token's correction depends linearly on the earlier ones: a triangular system."""
    elapsed = log_decay.cumsum(dim=1)
    wanted = write * (value - elapsed.exp() * (key @ state.mT))
    corrections = torch.linalg.solve_triangular(
        write * _decay_between(elapsed) * (key @ key.mT), wanted, upper=False, unitriangular=True
    )
    return _scan_piece(state, query, key, corrections, log_decay)
