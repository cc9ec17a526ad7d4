"""Each Triton kernel against its reference: on a GPU, or else under Triton's interpreter."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytest.importorskip("triton")

from plait.kernels import gpu, reference
from support.engines import assert_matches, greedy, tokens
from support.kernel_cases import DEVICE, Case

ON_GPU = DEVICE.type == "cuda"
# The interpreter's bfloat16 products are wrong.
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")
each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
real_size = pytest.mark.skipif(not ON_GPU, reason="too slow for the interpreter")


def mixed_step(dtype, **how):
    prefills = [(0, 1, []), (0, 150, [1, 64, 67, 149]), (37, 2, [38, 39]), (128, 70, [192])]
    return Case(dtype, [1, 63, 64, 300], prefills, **how)


def widened(value):
    """A float32 copy, so that the reference neither rounds nor shares a pool with the kernel."""
    if isinstance(value, torch.Tensor):
        return value.to(torch.float32, copy=True)
    return type(value)(*map(widened, value)) if isinstance(value, tuple) else value


def assert_close(got, want, dtype):
    """Row by row, so that one bad token or slot cannot hide. NaN only where nothing was written."""
    assert torch.equal(got.isnan(), want.isnan())
    got, want = (x.float().nan_to_num().flatten(1) for x in (got, want))
    assert ((got - want).norm(dim=1) <= TOLERANCE[dtype] * want.norm(dim=1)).all()


def compare(name, arguments, dtype):
    """Returns the arguments as the kernel and as the reference left them."""
    wide = [widened(argument) for argument in arguments]
    got, want = getattr(gpu, name)(*arguments), getattr(reference, name)(*wide)
    assert not want.isnan().any()
    assert_close(got, want, dtype)
    return got, wide


@each_dtype
def test_norms_and_gates(dtype):
    case = Case(dtype, [1] * 5, [])
    for width in (64, 576):
        compare("rms_norm", (case.random(5, width), case.small(width), 1e-6), dtype)
        x = case.random(5, width)
        _, wide = compare("rms_norm", (x, case.small(width), 1e-6, case.random(5, width)), dtype)
        assert_close(x, wide[0], dtype)
    compare("silu_gate", (case.random(5, 2 * 2100),), dtype)
    (gate,) = case.fused((3, 48))
    compare("gated_rms_norm", (case.random(5, 3, 48), gate, case.small(48), 1e-6), dtype)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "page_size"),
    [
        ((4, 2, 32, 8, True), 16),
        ((3, 1, 48, 48, False), 64),
        pytest.param((16, 4, 256, 64, True), 64, marks=real_size),
        pytest.param((32, 8, 128, 128, False), 32, marks=real_size),
    ],
    ids=str,
)
def test_attention(dtype, shape, page_size):
    case = mixed_step(dtype, page_size=page_size)
    arguments, gate = case.attention(*shape)
    query, wide = compare("rotate_and_store", arguments, dtype)
    pages = arguments[5]
    for got, want in zip(pages, wide[5], strict=True):
        assert_close(got, want, dtype)
    compare("paged_attention", (query, pages, shape[2] ** -0.5, gate, case.layout), dtype)


def test_decode_attention_with_many_splits_and_unequal_lengths():
    case = Case(torch.float16, [1300, 1, 70], [], splits=40)
    arguments, gate = case.attention(2, 1, 16, 16, True)
    query = gpu.rotate_and_store(*arguments)
    assert case.layout.split_offsets.diff().tolist() == [21, 1, 2]
    compare("paged_attention", (query, arguments[5], 0.25, gate, case.layout), torch.float16)


@each_dtype
@pytest.mark.parametrize(("channels", "width"), [(320, 4), (40, 2)])
def test_convolution(dtype, channels, width):
    arguments = mixed_step(dtype).conv(channels, width)
    _, wide = compare("causal_conv", arguments, dtype)
    torch.testing.assert_close(arguments[2].float(), wide[2], rtol=0, atol=0, equal_nan=True)


@each_dtype
@pytest.mark.parametrize(
    "shape",
    [
        (2, 4, 32, 16),
        (1, 2, 24, 40),
        pytest.param((2, 4, 64, 64), marks=real_size),
        pytest.param((16, 32, 128, 128), marks=real_size),
    ],
    ids=str,
)
def test_gated_delta_rule(dtype, shape):
    arguments = mixed_step(dtype).delta(*shape)
    _, wide = compare("gated_delta_rule", arguments, dtype)
    assert_close(arguments[4], wide[4], dtype)


@each_dtype
def test_gated_delta_rule_stays_stable_when_one_key_repeats(dtype):
    arguments = Case(dtype, [], [(0, 128, [])]).delta(2, 4, 32, 16)
    _, key, _, gates, *_ = arguments
    key[:] = key[0].clone()
    gates.write.fill_(2)
    gates.decay.fill_(-9)
    wide = [widened(argument) for argument in arguments]
    got, want = gpu.gated_delta_rule(*arguments), reference.gated_delta_rule(*wide)
    # Sixty-four corrections all but cancel, which magnifies rounding.
    assert (got - want).norm() < 2 * TOLERANCE[dtype] * want.norm()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("position", [64, 70])
def test_a_snapshot_keeps_every_bit_of_the_state(dtype, position):
    case = Case(dtype, [], [(0, 100, [position])])
    query, key, value, gates, states, layout = case.delta(2, 4, 32, 16)
    gpu.gated_delta_rule(query, key, value, gates, states, layout)
    ending_there = Case(dtype, [], [(0, position, [])]).layout
    gpu.gated_delta_rule(query, key, value, gates, states, ending_there)
    assert torch.equal(states[3], states[1])
    assert not torch.equal(states[3], states[3].to(dtype).float())


def test_sampling_picks_what_the_reference_picks():
    case = Case(torch.float32, [1], [])
    logits = 3 * case.random(24, 9000)
    temperatures = torch.tensor([0, 0.5, 1.5] * 8, device=DEVICE)
    floors = torch.tensor([-torch.inf, 5.0] * 12, device=DEVICE)
    keys = (case.random(24, 2) * 2**29).int()
    picked = gpu.pick_tokens(logits, temperatures, floors, keys)
    assert torch.equal(picked, reference.pick_tokens(logits, temperatures, floors, keys))
    assert (picked != logits.argmax(1)).sum() > 4
    picked = gpu.pick_tokens(logits.fill_(torch.nan), temperatures, floors, keys)
    assert ((picked >= 0) & (picked < 9000)).all()


@pytest.mark.skipif(ON_GPU, reason="every engine runs them")
def test_a_whole_model_runs_on_the_interpreted_kernels(start, tiny):
    llm = start(tiny("qwen3_5"))
    llm.executor._kernels = gpu
    results = llm.generate([tokens(1), tokens(70)], [greedy(4), greedy(2)])
    results += llm.generate(tokens(70), greedy(2))
    assert results[2].num_cached_tokens == 69
    assert_matches(tiny("qwen3_5"), results)


@pytest.mark.skipif(ON_GPU, reason="the other tests compile and run them")
def test_kernels_compile_for_hopper():
    tests = Path(__file__).parents[1]
    env = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": str(tests)}
    subprocess.run([sys.executable, "-m", "support.compile_kernels"], env=env, check=True)
