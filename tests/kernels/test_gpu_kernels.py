"""Each Triton kernel against its reference: on a GPU, or else under Triton's interpreter."""

from contextlib import closing

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from dataclasses import replace

from plait.bench.attention.pools import Heads, Pools
from plait.kernels import gpu, reference
from plait.kernels.interface import Skipping
from plait.kernels.planning import Splitting, plan_decodes
from plait.runtime.shapes import Shape
from support.engines import assert_matches, greedy, tokens
from support.kernel_cases import DEVICE, FP8, Case
from support.kernel_checks import (
    DTYPES,
    ON_GPU,
    TOLERANCE,
    assert_close,
    compare,
    each_dtype,
    mixed_step,
    quiet,
    real_size,
    widened,
)
from support.tiny_models import with_mtp

pytestmark = quiet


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
    compare("gated_rms_norm", (case.random(5, 3, 48), gate, case.small(3, 48), 1e-6, True), dtype)
    by_sigmoid = case.random(5, 3, 48), gate, case.small(48), 1e-6, False, False, True
    compare("gated_rms_norm", by_sigmoid, dtype)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "page_size"),
    [
        ((4, 2, 32, 8, True), 16),
        ((3, 1, 48, 48, False), 64),
        ((4, 2, 16, 0, False), 64),
        pytest.param((16, 4, 256, 64, True), 64, marks=real_size),
        pytest.param((32, 8, 128, 128, False), 32, marks=real_size),
        pytest.param((6, 2, 128, 128, False), 64, marks=real_size),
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


@real_size
@pytest.mark.parametrize("shape", [(16, 4, 256, 64, True), (32, 2, 128, 0, False)], ids=str)
@pytest.mark.parametrize("kv_dtype", [None, FP8], ids=str)
def test_attention_of_long_prefills_gives_the_same_bits_every_time(shape, kv_dtype):
    """Many waves of programs, so that a copy that races with a product would show."""
    prefills = [(0, 3000, []), (4133, 1111, []), (8191, 1, []), (63, 130, [])]
    case = Case(torch.bfloat16, [], prefills, kv_dtype=kv_dtype)
    arguments, gate = case.attention(*shape)
    arguments = gpu.rotate_and_store(*arguments), arguments[5], 0.15, gate, case.layout
    first, _ = compare("paged_attention", arguments, torch.bfloat16)
    assert all(torch.equal(gpu.paged_attention(*arguments), first) for _ in range(20))


@each_dtype
@pytest.mark.parametrize(
    ("shape", "page_size"),
    [
        ((3, 16, 48), 16),
        pytest.param((128, 64, 512), 64, marks=real_size),
        pytest.param((32, 64, 512), 64, marks=real_size),
    ],
    ids=str,
)
def test_latent_attention(dtype, shape, page_size):
    case = Case(dtype, [1, 63, 64, 127, 700], [(0, 3, []), (60, 7, [])], page_size, splits=20)
    arguments, latent_query = case.latent(*shape)
    query, wide = compare("rotate_and_store", arguments, dtype)
    for got, want in zip(arguments[5], wide[5], strict=True):
        assert_close(got, want, dtype)
    compare("latent_attention", (query, latent_query, arguments[5], 0.1, case.layout), dtype)


@pytest.mark.parametrize("latent", [False, True])
def test_attention_over_fp8_pages(latent):
    dtype = DTYPES[-1]
    case = Case(dtype, [1, 64, 300], [(0, 3, []), (130, 7, [])], kv_dtype=FP8)
    if latent:
        arguments, other = case.latent(*((64, 64, 512) if ON_GPU else (3, 16, 48)))
    else:
        arguments, other = case.attention(4, 2, 128 if ON_GPU else 32, 16, True)
    pages = arguments[5]
    arguments[2][0, 0, :2] = torch.tensor([1e4, -1e4])
    scales, before = (0.25, 3.0), widened(pages)
    query, wide = compare("rotate_and_store", (*arguments, scales), dtype)
    for got, want, old, scale in zip(pages, wide[5], before, scales, strict=True):
        want = torch.where(old.isnan(), want / scale, old).clamp(-448, 448)
        assert got.float().isclose(want, 0.07, 2**-9, equal_nan=True).all()
    assert pages.values.float().nan_to_num().aminmax() == (-448, 448)
    if latent:
        compare("latent_attention", (query, other, pages, 0.1, case.layout), dtype)
    else:
        compare("paged_attention", (query, pages, 0.1, other, case.layout), dtype)


@real_size
@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("factor", [None, 0.0])
def test_a_prefill_widens_every_fp8_value_exactly(dtype, factor):
    """Subnormals too, and a NaN stays one."""
    case = Case(dtype, [], [(2200, 140, []), (64, 1, [])], kv_dtype=FP8)
    arguments, gate = case.attention(24, 4, 256, 64, True)
    query, pages = gpu.rotate_and_store(*arguments), arguments[5]
    first_pages = case.layout.page_table[:, 0]
    pages.values.view(torch.uint8)[first_pages, 0] = torch.arange(256, device=DEVICE).byte()
    tiles = torch.zeros(2, dtype=torch.int64, device=DEVICE)
    skipping = None if factor is None else Skipping(factor, factor, tiles)
    got, want = (
        gpu.paged_attention(query, own, 0.1, gate, case.layout, skipping)
        for own in (pages, pages._make(array.to(dtype) for array in pages))
    )
    assert got.isnan().sum() == 2 * len(query) * 24
    assert torch.equal(got.nan_to_num(), want.nan_to_num())


def test_decode_attention_with_many_splits_and_unequal_lengths():
    case = Case(torch.float16, [1300, 1, 70], [], splits=40)
    arguments, gate = case.attention(2, 1, 16, 16, True)
    query = gpu.rotate_and_store(*arguments)
    assert [case.layout.count_splits(decode) for decode in range(3)] == [21, 1, 2]
    compare("paged_attention", (query, arguments[5], 0.25, gate, case.layout), torch.float16)


@pytest.mark.parametrize("others", [0, 3])
def test_wide_latents_are_merged_from_more_splits_than_one_tile_holds(others):
    case = Case(
        torch.float16, [4500] + [1] * others, [], splits=Splitting(36 - 3 * others, 1, False)
    )
    arguments, other = case.latent(8, 64, 512)
    query = gpu.rotate_and_store(*arguments)
    assert case.layout.count_splits(0) > (4 if others else 32)
    compare("latent_attention", (query, other, arguments[5], 0.1, case.layout), torch.float16)


@pytest.mark.parametrize(
    ("batch", "length", "splits"), [(1, 65536, 132), (64, 1024, 2), (256, 4096, 1), (140, 16384, 3)]
)
def test_latents_take_a_further_wave_of_splits_only_if_that_ends_sooner(batch, length, splits):
    planned = plan_decodes(np.full(batch, length), Splitting(132, 1, False))["splits"]
    assert (planned[..., 0] >= 0).sum() == batch * splits


@pytest.mark.parametrize("domains", [[0, 1, 1, 1], [1, 1, 1, 1]], ids=["unequal", "one is empty"])
@pytest.mark.parametrize("latent", [False, True])
def test_attention_forked_onto_domains(latent, domains):
    dtype, device = DTYPES[-1], torch.empty(0, device=DEVICE).device
    with closing(Pools(Heads.mla(), gpu, device, 8 << 20, 2, False)) as pools:
        case = Case(dtype, [900, 1, 70, 300], [(5, 3, [])], forked=(pools.domain_streams, domains))
        if latent:
            arguments, other = case.latent(*((64, 64, 512) if ON_GPU else (3, 16, 48)))
            query = gpu.rotate_and_store(*arguments)
            compare("latent_attention", (query, other, arguments[5], 0.1, case.layout), dtype)
        else:
            arguments, gate = case.attention(2, 1, 16, 16, True)
            query = gpu.rotate_and_store(*arguments)
            compare("paged_attention", (query, arguments[5], 0.25, gate, case.layout), dtype)


@each_dtype
@pytest.mark.parametrize(("channels", "width", "plain"), [(320, 4, True), (40, 2, False)])
def test_convolution(dtype, channels, width, plain):
    case = mixed_step(dtype)
    arguments = *case.conv(channels, width), None if plain else case.small(channels), plain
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
    for got, want in zip((arguments[4], *arguments[5]), (wide[4], *wide[5]), strict=True):
        assert_close(got, want, dtype)


@each_dtype
def test_channel_delta_rule(dtype):
    shape = (32, 128, 128) if ON_GPU else (2, 40, 16)
    arguments = mixed_step(dtype).channel_delta(*shape)
    _, wide = compare("channel_delta_rule", arguments, dtype)
    for got, want in zip((arguments[4], *arguments[5]), (wide[4], *wide[5]), strict=True):
        assert_close(got, want, dtype)


@each_dtype
def test_channel_delta_rule_keeps_weak_decays_exact_beside_huge_ones(dtype):
    """A difference of running sums would lose them, and a quotient of decays would overflow."""
    case = Case(dtype, [], [(9, 100, [50])])
    arguments = case.channel_delta(2, 32, 16)
    gates = arguments[3]
    gates.rate.fill_(16)
    gates.bias.fill_(-6)
    gates.decay[case.small(*gates.decay.shape) > 2] = 3e4
    _, wide = compare("channel_delta_rule", arguments, dtype)
    assert_close(arguments[4], wide[4], dtype)


@each_dtype
@pytest.mark.parametrize(
    ("shape", "limits"),
    [
        ((1, 2, 24, 40), (0.3, 1.5)),
        pytest.param((8, 64, 128, 64), (0.0, torch.inf), marks=real_size),
        pytest.param((2, 4, 256, 128), (0.0, torch.inf), marks=real_size),
    ],
    ids=str,
)
def test_selective_scan(dtype, shape, limits):
    if dtype == torch.float32 and shape[2] > 128 and gpu.device.current_gpu().is_roomy:
        pytest.skip("takes too long to compile")
    arguments = mixed_step(dtype).scan(*shape, limits=limits)
    _, wide = compare("selective_scan", arguments, dtype)
    for got, want in zip((arguments[4], *arguments[5]), (wide[4], *wide[5]), strict=True):
        assert_close(got, want, dtype)


@each_dtype
@pytest.mark.parametrize(("rule", "slack"), [("gated_delta_rule", 2), ("channel_delta_rule", 4)])
def test_a_delta_rule_stays_stable_when_one_key_repeats(dtype, rule, slack):
    case, gated = Case(dtype, [], [(0, 128, [])]), rule == "gated_delta_rule"
    arguments = case.delta(2, 4, 32, 16) if gated else case.channel_delta(2, 32, 16)
    _, key, _, gates, *_ = arguments
    key[:] = key[0].clone()
    gates.write.fill_(2)
    gates.decay.fill_(-9)
    wide = [widened(argument) for argument in arguments]
    got, want = getattr(gpu, rule)(*arguments), getattr(reference, rule)(*wide)
    # Sixty-four corrections all but cancel, which magnifies rounding.
    assert (got - want).norm() < slack * TOLERANCE[dtype] * want.norm()


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("position", [64, 70])
@pytest.mark.parametrize(
    ("kernel", "inputs"),
    [
        ("gated_delta_rule", "delta"),
        ("channel_delta_rule", "channel_delta"),
        ("selective_scan", "scan"),
    ],
)
def test_a_snapshot_keeps_every_bit_of_the_state(dtype, position, kernel, inputs):
    case = Case(dtype, [], [(0, 100, [position])])
    shape = (2, 32, 16) if inputs == "channel_delta" else (2, 4, 32, 16)
    *arguments, layout = getattr(case, inputs)(*shape)
    getattr(gpu, kernel)(*arguments, layout)
    ending_there = Case(dtype, [], [(0, position, [])]).layout
    getattr(gpu, kernel)(*arguments, ending_there)
    states = arguments[4]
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
    assert (picked[0] != logits.argmax(1)).sum() > 4 and not picked[1].any()
    logits[:6], logits[6:9, 8999], logits[9:12, 17] = torch.nan, torch.nan, torch.inf
    logits[12:15, 1:], logits[15:18] = -torch.inf, -torch.inf
    for kernels in (gpu, reference):
        tokens, not_finite = kernels.pick_tokens(logits, temperatures, floors, keys)
        assert ((tokens >= 0) & (tokens < 9000)).all()
        assert not_finite.tolist() == [1] * 12 + [0] * 12


@pytest.mark.skipif(ON_GPU, reason="every engine runs them")
@pytest.mark.parametrize(
    ("family", "small"),
    [
        ("qwen3_next", dict(layer_types=["linear_attention", "full_attention"])),
        ("nemotron_h", dict(layers_block_type=["linear_attention", "moe"], mamba_num_heads=2)),
        ("lfm2", dict(layer_types=["conv", "full_attention"])),
        (
            "kimi_linear",
            dict(layer_types=["linear_attention", "full_attention"], linear_num_heads=2),
        ),
        ("deepseek_v32", dict(first_k_dense_replace=2, index_topk=8)),
    ],
    ids=str,
)
def test_a_whole_model_runs_on_the_interpreted_kernels(start, tiny, family, small):
    model = tiny(family, num_hidden_layers=2, **small)
    llm = start(model, page_size=16)
    llm.use_kernels(gpu)
    results = llm.generate([tokens(1), tokens(20)], [greedy(3), greedy(2)])
    results += llm.generate(tokens(20), greedy(2))
    assert results[2].num_cached_tokens == 19
    assert_matches(model, results)


@pytest.mark.skipif(ON_GPU, reason="every engine's graphs do this")
def test_drafts_and_short_prefills_padded_as_for_a_graph(start, tiny, tmp_path):
    model = tiny("qwen3_5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    llm = start(with_mtp(model, tmp_path), page_size=16, speculate="mtp", draft_tokens=2)
    llm.use_kernels(gpu)
    llm.always_draft()
    llm.executor._shapes.all = [Shape(2), Shape(2, 3), Shape(2, 1, 16), Shape(2, 3, 16)]
    llm.engine.scheduler.policy._limits = replace(llm.engine.scheduler.limits, max_batch_tokens=12)
    shapes = llm.pad_steps()
    assert_matches(model, llm.generate([tokens(2), tokens(15)], [greedy(4), greedy(1)]))
    assert {Shape(2, 1, 16), Shape(2, 3, 16)} <= set(shapes)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_floors_are_those_of_a_sort(dtype):
    case = Case(dtype, [1], [])
    scores = 3 * case.random(9, 5000)
    scores[1] -= 40
    scores[2, 3:], scores[3, 2048:] = -torch.inf, -9
    rows = torch.tensor([0, 1, 2, 3, 5, 6, 8], dtype=torch.int32, device=DEVICE)
    counts = torch.tensor([1.0, 700, 5, 2100, 4999, 70, 4], device=DEVICE)
    shares = torch.tensor([0.9, 0.5, 0.999, 0.3, 0.97, 0, 0.8], device=DEVICE)
    temperatures = torch.linspace(0.3, 2, 9, device=DEVICE)
    got, want = (torch.full((9,), -torch.inf, device=DEVICE) for _ in range(2))
    for limits, own in ((counts, None), (shares, temperatures)):
        gpu.raise_floors(scores, got, rows, limits, own)
        reference.raise_floors(scores, want, rows, limits, own)
        assert torch.equal(got, want) and got[[4, 7]].isinf().all()
    assert got[6] == scores[6].max() > got[5] > -torch.inf
