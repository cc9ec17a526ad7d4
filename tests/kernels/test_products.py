"""Products with weights in each encoding, routing and experts, against their references."""

import pytest
import torch

pytest.importorskip("triton")

from plait.kernels import gpu, reference
from plait.kernels.gpu.device import as_gpu, current_gpu
from plait.kernels.gpu.quantize import quantized
from plait.kernels.interface import Quantized, Routing
from support.kernel_cases import FORMATS, Case
from support.kernel_checks import (
    DTYPES,
    ON_GPU,
    TOLERANCE,
    as_floats,
    assert_close,
    compare,
    each_dtype,
    quiet,
    real_size,
)

pytestmark = [pytest.mark.slow, quiet]
HALF = DTYPES[-1]
MAIN_FORMATS = "dense", "fp8", "fp8 weights", "int4", "nvfp4"
# FP8 keeps four bits, so a row that is rounded to it is off by about 2.6%.
FP8_ERROR = 0.045
FP8_SLACK = FP8_ERROR / TOLERANCE[HALF]


def case_for(kind, dtype=HALF):
    if FORMATS[kind].quantized_input and (dtype == torch.float32 or not current_gpu().has_fp8):
        pytest.skip("activations are not quantized here")
    return Case(dtype, [1], [])


def check_projections(case, kind, count, inputs, outputs):
    x, matrix = case.random(count, inputs), case.matrix(kind, outputs, inputs)
    compare("linear", (x, [matrix]), case.dtype)
    if outputs // 2 % 128:
        matrix = case.matrix(kind, outputs, inputs, whole_blocks=False)
    compare("gated_linear", (x, matrix), case.dtype)
    return x, matrix


@each_dtype
@pytest.mark.parametrize("kind", FORMATS)
def test_each_encoding_with_ragged_edges(kind, dtype):
    check_projections(case_for(kind, dtype), kind, 3, 432, 152)


@pytest.mark.parametrize("kind", MAIN_FORMATS)
@pytest.mark.parametrize(
    "shape",
    [
        (1, 48, 70),
        (19, 640, 1032),
        (70, 272, 256),
        (520, 144, 512),
        pytest.param((1, 5120, 16384), marks=real_size),
        pytest.param((20, 17408, 5120), marks=real_size),
        pytest.param((64, 2688, 10304), marks=real_size),
        pytest.param((200, 4096, 4096), marks=real_size),
        pytest.param((3001, 1856, 5376), marks=real_size),
    ],
    ids=str,
)
def test_each_size_of_projection(kind, shape):
    case, (count, _, outputs) = case_for(kind), shape
    x, matrix = check_projections(case, kind, *shape)
    compare("linear", (x, [matrix], case.random(outputs)), HALF)
    out = x.new_full((count + 1, outputs), torch.nan)
    assert torch.equal(gpu.linear(x, [matrix], out=out[:-1]), gpu.linear(x, [matrix]))
    assert out[-1].isnan().all() and not out[:-1].isnan().any()


@pytest.mark.parametrize("kind", ["fp8", "int4 zeros"])
@pytest.mark.parametrize("count", [2, 70, pytest.param(4000, marks=real_size)])
def test_matrices_side_by_side(kind, count):
    case = case_for(kind)
    x, first, last = (
        case.random(count, 512),
        case.matrix(kind, 1152, 512),
        case.matrix("dense", 48, 512),
    )
    compare("linear", (x, [first, last]), HALF)
    compare("linear", (x, [last, first], case.random(1200)), HALF)


@real_size
@pytest.mark.parametrize("kind", ["fp8", "fp8 channels", "fp8 tensor"])
@pytest.mark.parametrize("count", [8, 4001])
def test_fp8_projections_give_the_same_bits_every_time(kind, count):
    """So that a race between splits, or between a copy and a product, would show."""
    case = case_for(kind)
    x, matrix = case.random(count, 5120), case.matrix(kind, 5120, 5120)
    plain, _ = compare("linear", (x, [matrix]), HALF)
    gated, _ = compare("gated_linear", (x, matrix, True), HALF, FP8_SLACK)
    for _ in range(20):
        assert torch.equal(gpu.linear(x, [matrix]), plain)
        assert torch.equal(as_floats(gpu.gated_linear(x, matrix, True)), as_floats(gated))


def test_kernels_quantize_their_results_as_a_pass_of_its_own_would():
    case = case_for("fp8")
    x, (gate,) = case.random(1, 576), case.fused((20, 64))
    x[0, 128:256] = 0
    for name, arguments in {
        "rms_norm": (x, case.small(576), 1e-6, None),
        "gated_rms_norm": (case.random(1, 20, 64), gate, case.small(64), 1e-6, False),
    }.items():
        got, _ = compare(name, (*arguments, True), HALF, FP8_SLACK)
        apart = quantized(getattr(gpu, name)(*arguments))
        assert isinstance(got, Quantized)
        torch.testing.assert_close(got.scales[:, 0], apart.scales[:, 0], rtol=0.01, atol=0)


def test_fp8_weights_on_a_gpu_with_no_fp8():
    with as_gpu(current_gpu()._replace(arch=80)):
        check_projections(Case(HALF, [1], []), "fp8 weights", 3, 432, 256)


@pytest.mark.parametrize(
    "shape",
    [
        (2200, 72, 400),
        pytest.param((8192, 4096, 24576), marks=real_size),
        pytest.param((4001, 1000, 11024), marks=real_size),
    ],
    ids=str,
)
def test_a_gated_projection_of_many_tokens(shape, monkeypatch):
    count, inputs, outputs = shape
    case = Case(HALF, [1], [])
    x, matrix = case.random(count, inputs), case.matrix("dense", outputs, inputs)
    if not gpu.long_gated.is_long(x, matrix.values):
        monkeypatch.setattr(gpu.long_gated, "hopper_processors", lambda _: 2)
    assert gpu.long_gated.is_long(x, matrix.values)
    compare("gated_linear", (x, matrix), HALF)


@pytest.mark.parametrize(
    ("count", "sigmoid", "routing"),
    [
        (512, False, Routing(10)),
        (256, False, Routing(8, shared="gated")),
        (6, False, Routing(1, normalise=False, scale=0.2)),
        (160, True, Routing(8, scale=2.5, shared="plain")),
        (24, True, Routing(5, groups=6, kept_groups=2)),
    ],
)
def test_routing(count, sigmoid, routing):
    case = Case(torch.float32, [1], [])
    # Rounded, so that there are ties.
    logits = case.small(9, count + 8).round(decimals=1)
    arguments = logits, count, case.small(count) if sigmoid else None, routing
    got, want = gpu.route(*arguments), reference.route(*arguments)
    assert torch.equal(got.experts, want.experts)
    assert_close(got.shares, want.shares, torch.float32)
    logits.fill_(torch.nan)
    for experts in gpu.route(*arguments).experts[:, : routing.top_k].tolist():
        assert len(set(experts) & set(range(count))) == routing.top_k


def check_experts(case, kind, *shape):
    # Rounding moves some of the inner activations to the next FP8 number.
    slack = FP8_ERROR / TOLERANCE[case.dtype] if FORMATS[kind].quantized_input else 1
    arguments = case.experts(kind, *shape)
    _, wide = compare("expert_mlp", arguments, case.dtype, slack)
    assert torch.equal(arguments[4], wide[4])
    assert arguments[4][1] == 0
    # As on a rank that lacks the last expert.
    x, choices, *matrices, hits = arguments
    fewer = (case.matrix(kind, len(hits) - 1, *one.shape[1:]) for one in matrices)
    compare("expert_mlp", (x, choices._replace(elsewhere=1), *fewer, hits[:-1]), case.dtype, slack)


@each_dtype
@pytest.mark.parametrize("kind", MAIN_FORMATS)
def test_experts_of_a_few_tokens(kind, dtype):
    check_experts(case_for(kind, dtype), kind, 2, 4, 2, 144, 128, 2)


@pytest.mark.parametrize("kind", ["dense", "fp8", "int4 zeros", "nvfp4"])
@pytest.mark.parametrize(
    "shape",
    [
        (20, 7, 3, 80, 48, 1),
        (33, 9, 2, 80, 128, 2),
        (140, 4, 2, 144, 128, 2),
        pytest.param((32, 64, 9, 2048, 512, 2), marks=real_size),
        pytest.param((100, 16, 6, 2688, 1856, 1), marks=real_size),
        pytest.param((3000, 16, 6, 1024, 512, 2), marks=real_size),
    ],
    ids=str,
)
def test_experts_of_more_tokens(kind, shape):
    check_experts(case_for(kind), kind, *shape)


@real_size
@pytest.mark.parametrize("kind", ["int4", "nvfp4", "fp8 weights"])
def test_widened_experts_of_a_long_prompt_give_the_same_bits_every_time(kind):
    """Tall tiles keep the tensor cores busy for long, so a race for their operands would show."""
    arguments = case_for(kind).experts(kind, 2100, 64, 8, 2048, 512, 2)
    first, _ = compare("expert_mlp", arguments, HALF)
    assert all(torch.equal(gpu.expert_mlp(*arguments), first) for _ in range(20))


@pytest.mark.skipif(ON_GPU, reason="whole models run them")
def test_sorted_experts_in_float32():
    check_experts(Case(torch.float32, [1], []), "dense", 40, 4, 2, 48, 32, 2)
