"""Causal convolution and the gated delta rule."""

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.kernels.interface import DeltaGates
from plait.kernels.layout import Layout


def _read(states: Tensor, slots: Tensor) -> Tensor:
    found = states.index_select(0, slots)
    found[slots == 0] = 0
    return found


def _convolve(window: Tensor, taps: Tensor) -> Tensor:
    """`window` is [..., width - 1 + tokens, channels]."""
    count = window.shape[-2] - len(taps) + 1
    total = window[..., :count, :] * taps[0]
    for shift in range(1, len(taps)):
        total.addcmul_(window[..., shift : shift + count, :], taps[shift])
    return F.silu(total)


def causal_conv(x: Tensor, taps: Tensor, states: Tensor, layout: Layout) -> Tensor:
    out, kept, decodes = x.new_empty(x.shape), len(taps) - 1, layout.num_decodes
    history = _read(states, layout.sources)
    if decodes:
        window = torch.cat([history[:decodes], x[:decodes, None]], dim=1)
        out[:decodes] = _convolve(window, taps)[:, 0]
        states[layout.targets[:decodes]] = window[:, 1:]
    for prefill, before in zip(layout.prefills, history[decodes:], strict=True):
        window = torch.cat([before, x[prefill.tokens]])
        out[prefill.tokens] = _convolve(window, taps)
        for piece, slot in prefill.pieces:
            if slot:
                states[slot] = window[piece.stop - prefill.tokens.start :][:kept]
        states[prefill.target] = window[-kept:]
    return out


def gated_delta_rule(
    query: Tensor, key: Tensor, value: Tensor, gates: DeltaGates, states: Tensor, layout: Layout
) -> Tensor:
    def unit(x: Tensor) -> Tensor:
        x = x.float()
        x = x * torch.rsqrt(x.square().sum(-1, keepdim=True) + 1e-6)
        return x.repeat_interleave(value.shape[1] // x.shape[1], dim=1)

    log_decay = -gates.rate * F.softplus(gates.decay.float() + gates.bias)
    inputs = (
        unit(query) * key.shape[-1] ** -0.5,
        unit(key),
        value.float(),
        log_decay[..., None],
        gates.write.float().sigmoid()[..., None],
    )
    out, decodes = value.new_empty(value.shape), layout.num_decodes
    before = _read(states, layout.sources).float()
    if decodes:
        out[:decodes] = _delta_step(before[:decodes], *(x[:decodes] for x in inputs))
        states[layout.targets[:decodes]] = before[:decodes].to(states.dtype)
    for prefill, state in zip(layout.prefills, before[decodes:], strict=True):
        for piece, slot in prefill.pieces:
            by_head = (x[piece].transpose(0, 1) for x in inputs)
            out[piece] = _delta_piece(state, *by_head).transpose(0, 1)
            if slot:
                states[slot] = state
        states[prefill.target] = state
    return out


def _delta_step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write: Tensor
) -> Tensor:
    """One token for each of a batch of states, which are updated in place."""
    state *= log_decay.exp()[..., None]
    correction = write * (value - (state @ key[..., None])[..., 0])
    state.addcmul_(correction[..., None], key[..., None, :])
    return (state @ query[..., None])[..., 0]


def _delta_piece(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, write: Tensor
) -> Tensor:
    """A run of tokens, [heads, tokens, size], for one state, which is updated in place.

    Each token's correction depends linearly on the earlier ones: a triangular system.
    """
    elapsed = log_decay.cumsum(dim=1)
    between = (elapsed - elapsed.mT).tril().exp().tril()
    wanted = write * (value - elapsed.exp() * (key @ state.mT))
    corrections = torch.linalg.solve_triangular(
        write * between * (key @ key.mT), wanted, upper=False, unitriangular=True
    )
    out = elapsed.exp() * (query @ state.mT) + (between * (query @ key.mT)) @ corrections
    total = elapsed[:, -1:]
    state.mul_(total.exp()).add_((corrections * (total - elapsed).exp()).mT @ key)
    return out
