"""Decodes over a log, against one scan of the tokens that were accepted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from plait.kernels import gpu, reference
from plait.kernels.interface import StateLog
from support.kernel_cases import DEVICE, Case
from support.kernel_checks import DTYPES, ON_GPU, assert_close, compare, quiet, widened

pytestmark = quiet
START = 5
RULES = {
    "gated_delta_rule": "delta",
    "selective_scan": "scan",
    "channel_delta_rule": "channel_delta",
}
each_rule = pytest.mark.parametrize(
    ("name", "by"),
    [
        *((name, "token") for name in RULES),
        ("gated_delta_rule", "products"),
        ("selective_scan", "products"),
    ],
)
each_side = pytest.mark.parametrize("kernels", [gpu, reference], ids=["gpu", "reference"])


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def taking(tokens, arguments):
    query, key, value, gates = arguments[:4]
    by_token = {"decay", "write", "time"}.intersection(gates._fields)
    for_each = {name: getattr(gates, name)[tokens] for name in by_token}
    qkv = torch.cat([one[tokens].flatten(1) for one in (query, key, value)], 1)
    parts = qkv.split([one[0].numel() for one in (query, key, value)], 1)
    shaped = (part.unflatten(1, one.shape[1:]) for part, one in zip(parts, arguments, strict=False))
    return *shaped, gates._replace(**for_each)


def arguments_for(name, case, shape):
    return getattr(case, RULES[name])(*shape[name == "channel_delta_rule" :])


def steps_with_drafts(dtype, kernels, width, length, slot, bases):
    """Each step, its tokens and the accepted ones. Those from `length` on are wrong drafts."""
    rng, done, room = np.random.default_rng(width), 0, StateLog.tokens_for(width) - width
    while done < length:
        count = min(int(rng.integers(1, width + 1)), length - done)
        kept = int(rng.integers(1, count + 1))
        step = Case(dtype, [START + done], [], widths=[count] * (count > 1)).layout
        step = replace(step, sources=slot, targets=slot, width=width if count > 1 else 1)
        step.log_spans = kernels.open_logs(bases, ints([0]), ints([START + done]), room, step)
        accepted = [*range(done, done + kept)]
        yield step, [*accepted, *range(length, length + count - kept)], accepted
        done += kept


@pytest.fixture
def either_kernel(by, monkeypatch):
    monkeypatch.setattr(gpu.log_products, "_LEAST_ITEMS", 0 if by == "products" else 2**40)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("widths", [[], [4, 1, 3]], ids=["plain", "drafts"])
@pytest.mark.parametrize("batch", [3, 24] if ON_GPU else [3])
@each_rule
def test_each_kernel_leaves_the_same_states_and_logs(dtype, widths, batch, name, either_kernel):
    case = Case(dtype, [9] * batch, [], widths=widths * (batch // 3))
    arguments = arguments_for(name, case, (16, 32, 128, 128) if ON_GPU else (1, 2, 24, 40))
    _, wide = compare(name, arguments, dtype)
    for got, want in zip((arguments[4], *arguments[5]), (wide[4], *wide[5]), strict=True):
        assert_close(got, want, dtype)


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
@each_side
@pytest.mark.parametrize("width", [1, 4, pytest.param(16, marks=pytest.mark.slow)])
@each_rule
def test_any_run_of_steps_equals_a_scan(dtype, kernels, width, name, either_kernel):
    length = 2 * StateLog.tokens_for(width)
    shape = (16, 32, 128, 128) if ON_GPU and dtype != torch.float32 else (1, 2, 24, 8)
    every = arguments_for(name, Case(dtype, [], [(START, length + width, [])]), shape)
    states, layout = every[4], Case(dtype, [], [(START, length, [])]).layout
    wanted_states = states.clone()
    scanned = map(widened, taking(slice(length), every))
    wanted = getattr(reference, name)(*scanned, wanted_states, every[5], layout)

    log = arguments_for(name, Case(dtype, [1], [], widths=[width]), shape)[5]
    slot, bases, steps_due = layout.sources, ints([START]), []
    for step, tokens, accepted in steps_with_drafts(dtype, kernels, width, length, slot, bases):
        before = states.clone()
        out = getattr(kernels, name)(*taking(tokens, every), states, log, step)
        assert_close(out[: len(accepted)], wanted[accepted], dtype)
        steps_due.append(not torch.equal(states[slot], before[slot]))
    assert 2 <= sum(steps_due) <= len(steps_due) / 2

    logs, offsets = log._make(one[None] for one in log), ints([0]).long()
    kernels.write_back(states[int(slot)].flatten(), offsets, logs, bases, 0, START + length)
    assert_close(states[slot], wanted_states[layout.targets], dtype)


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
@each_side
@pytest.mark.parametrize(("width", "size"), [(2, 4), (4, 4), (4, 10), (16, 2)])
def test_a_convolution_over_its_log_equals_one_over_the_accepted(dtype, kernels, width, size):
    length = 2 * StateLog.tokens_for(width)
    x, taps, states, _, _ = Case(dtype, [], [(START, length + width, [])]).conv(300, size)
    layout, first = Case(dtype, [], [(START, length, [])]).layout, states.clone()
    wanted = reference.causal_conv(x[:length].float(), taps, widened(states), None, layout)
    slot, bases, x[length:] = layout.sources, ints([START]), torch.nan
    history, log = (
        torch.cat([first[int(slot)], x]),
        x.new_full((1, size - 1 + width, 300), torch.nan),
    )
    for step, tokens, accepted in steps_with_drafts(dtype, kernels, width, length, slot, bases):
        out = kernels.causal_conv(x[tokens], taps, states, log, step)
        assert_close(out[: len(accepted)], wanted[accepted], dtype)
        state, done = states[int(slot)].clone(), accepted[-1] + 1
        span = bases, 0, START + done, size - 1
        kernels.write_back_inputs(state.flatten(), ints([0]).long(), log[None], *span)
        assert torch.equal(state, history[done:][: size - 1])


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_convolutions_with_drafts_beside_a_prompt_leave_the_same_states_and_logs(dtype):
    arguments = Case(dtype, [5] * 5, [(3, 9, [7])], widths=[4, 1, 3, 4, 2]).conv(300)
    _, wide = compare("causal_conv", arguments, dtype)
    for got, want in zip(arguments[2:4], wide[2:4], strict=True):
        torch.testing.assert_close(got.float(), want, rtol=0, atol=0, equal_nan=True)
