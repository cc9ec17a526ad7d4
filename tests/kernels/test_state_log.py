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
each_rule = pytest.mark.parametrize(
    ("name", "inputs"), [("gated_delta_rule", "delta"), ("selective_scan", "scan")]
)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def taking(tokens, arguments):
    query, key, value, gates = arguments[:4]
    for_each = {
        name: one[tokens] for name, one in gates._asdict().items() if getattr(one, "ndim", 0) == 2
    }
    qkv = torch.cat([one[tokens].flatten(1) for one in (query, key, value)], 1)
    parts = qkv.split([one[0].numel() for one in (query, key, value)], 1)
    shaped = (part.unflatten(1, one.shape[1:]) for part, one in zip(parts, arguments, strict=False))
    return *shaped, gates._replace(**for_each)


@pytest.fixture(params=["by token", "by products"])
def either_kernel(request, monkeypatch):
    least = 0 if request.param == "by products" else 2**40
    monkeypatch.setattr(gpu.log_products, "_LEAST_ITEMS", least)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("widths", [[], [4, 1, 3]], ids=["plain", "drafts"])
@pytest.mark.parametrize("batch", [3, 24] if ON_GPU else [3])
@each_rule
def test_each_kernel_leaves_the_same_states_and_logs(
    dtype, widths, batch, name, inputs, either_kernel
):
    case = Case(dtype, [9] * batch, [], widths=widths * (batch // 3))
    arguments = getattr(case, inputs)(*((16, 32, 128, 128) if ON_GPU else (1, 2, 24, 40)))
    _, wide = compare(name, arguments, dtype)
    for got, want in zip((arguments[4], *arguments[5]), (wide[4], *wide[5]), strict=True):
        assert_close(got, want, dtype)


@pytest.mark.parametrize("dtype", [DTYPES[0], DTYPES[-1]], ids=str)
@pytest.mark.parametrize("kernels", [gpu, reference], ids=["gpu", "reference"])
@pytest.mark.parametrize("width", [1, 4, pytest.param(16, marks=pytest.mark.slow)])
@each_rule
def test_any_run_of_steps_equals_a_scan(dtype, kernels, width, name, inputs, either_kernel):
    length, rng = 2 * StateLog.tokens_for(width), np.random.default_rng(width)
    shape = (16, 32, 128, 128) if ON_GPU and dtype != torch.float32 else (1, 2, 24, 8)
    # The tokens after the first `length` stand in for wrong drafts.
    every = getattr(Case(dtype, [], [(START, length + width, [])]), inputs)(*shape)
    states, layout = every[4], Case(dtype, [], [(START, length, [])]).layout
    wanted_states = states.clone()
    scanned = map(widened, taking(slice(length), every))
    wanted = getattr(reference, name)(*scanned, wanted_states, every[5], layout)

    log, _ = Case(dtype, [1], [], widths=[width]).log(*shape)
    slot, bases, done, steps_due = layout.sources, ints([START]), 0, []
    while done < length:
        count = min(int(rng.integers(1, width + 1)), length - done)
        kept = int(rng.integers(1, count + 1))
        step = Case(dtype, [START + done], [], widths=[count] * (count > 1)).layout
        step = replace(step, sources=slot, targets=slot, width=width if count > 1 else 1)
        room, before = log.room, states.clone()
        step.log_spans = kernels.open_logs(bases, ints([0]), ints([START + done]), room, step)
        tokens = [*range(done, done + kept), *range(length, length + count - kept)]
        out = getattr(kernels, name)(*taking(tokens, every), states, log, step)
        assert_close(out[:kept], wanted[done : done + kept], dtype)
        steps_due.append(not torch.equal(states[slot], before[slot]))
        done += kept
    assert 2 <= sum(steps_due) <= len(steps_due) / 2

    logs, offsets = log._make(one[None] for one in log), ints([0]).long()
    kernels.write_back(states[int(slot)].flatten(), offsets, logs, bases, 0, START + length)
    assert_close(states[slot], wanted_states[layout.targets], dtype)
