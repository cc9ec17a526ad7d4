"""Every family against transformers, in float32, however the tokens get computed."""

import pytest
import torch

from plait import CheckpointError
from support.engines import GPU, TOLERANCE, assert_matches, greedy, tokens, worst_error
from support.places import POCKET, SMOLLM2

FAMILIES = ["qwen3_5", "qwen3", "llama"]


@pytest.fixture(params=[*FAMILIES, "pocket-hybrid", "SmolLM2"])
def model(request, tiny):
    if request.param == "SmolLM2":
        from plait.config.checkpoint import Checkpoint

        try:
            Checkpoint.open(SMOLLM2)
        except CheckpointError as error:
            pytest.skip(str(error))
        return SMOLLM2
    return POCKET if request.param == "pocket-hybrid" else tiny(request.param)


def test_cold_warm_and_batched(start, model):
    llm, prompt = start(model, cache_memory="256MiB" if GPU else "64MiB"), tokens(150)
    results = [llm.generate(prompt, greedy())[0] for _ in range(2)]
    follow_up = prompt + results[0].outputs[0].token_ids + tokens(9)
    results += llm.generate([follow_up, tokens(1), tokens(64), tokens(65), tokens(130)], greedy())
    assert [result.num_cached_tokens for result in results] == [0, 149, 157, 0, 0, 0, 0]
    assert max(len(plan.rows) for plan in llm.plans) == 5
    assert_matches(model, results)


def test_chunked_prefill_mixed_with_decode(start, model):
    llm = start(model, max_batch_tokens=23, overlap=False)
    results = llm.generate([tokens(10), tokens(131), tokens(47)], greedy())
    assert any(0 < plan.num_decodes < len(plan.rows) for plan in llm.plans)
    assert_matches(model, results)


def test_preempted(start, model):
    spec = start(model, cuda_graphs=False).cache.spec
    # Three prompts fit with a little to spare, and their replies do not.
    chunk, page_bytes = (2 << 20 if GPU else 4096), 16 * spec.kv_bytes_per_token
    page_chunks = -(-9 * page_bytes // chunk)
    budget = (page_chunks + -(-3 * spec.state_bytes // chunk)) * chunk
    llm = start(model, cache_memory=budget, page_size=16, max_batch_tokens=4096)
    share = page_chunks * chunk // page_bytes * 16 // 3
    results = llm.generate([tokens(share - 20, seed) for seed in range(3)], greedy(60))
    assert llm.cache_stats()["preemptions"] > 0
    assert_matches(model, results)


@pytest.mark.parametrize(
    "rope",
    [
        dict(rope_type="linear", factor=4.0),
        dict(rope_type="dynamic", factor=4.0),
        dict(rope_type="yarn", factor=32.0, original_max_position_embeddings=128),
        dict(
            rope_type="yarn",
            factor=32.0,
            original_max_position_embeddings=128,
            beta_fast=8.0,
            truncate=False,
            mscale=1.0,
            mscale_all_dim=0.5,
        ),
        dict(
            rope_type="llama3",
            factor=8.0,
            low_freq_factor=1.0,
            high_freq_factor=4.0,
            original_max_position_embeddings=128,
        ),
    ],
    ids=lambda rope: rope["rope_type"],
)
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_rope_scalings(start, tiny, family, rope):
    model = tiny(family, rope_parameters=rope | dict(rope_theta=10000.0))
    assert_matches(model, start(model, cuda_graphs=False).generate(tokens(300), greedy()))


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        *((family, dict(tie_word_embeddings=True, attention_bias=True)) for family in FAMILIES),
        ("llama", dict(mlp_bias=True)),
        ("qwen3_5", dict(layer_types=["full_attention"] * 4)),
        ("qwen3_5", dict(layer_types=["linear_attention"] * 4)),
    ],
    ids=str,
)
def test_variants(start, tiny, family, variant):
    model = tiny(family, **variant)
    llm = start(model)
    results = [llm.generate(tokens(70), greedy())[0] for _ in range(2)]
    assert results[1].num_cached_tokens == 69
    assert_matches(model, results)


@pytest.mark.parametrize("array", ["recurrent", "conv", "keys", "values"])
def test_the_comparison_notices_a_damaged_cache(start, tiny, array):
    model = tiny("qwen3_5")
    llm = start(model)
    llm.generate(tokens(100), greedy())
    name = next(name for name in llm.executor.arena.arrays if name.endswith(array))
    pool = llm.cache.memory.pools[array in ("recurrent", "conv")]
    with torch.inference_mode():
        llm.executor.arena.arrays[name][1 : pool.capacity + 1] *= 0.9
    assert worst_error(model, llm.generate(tokens(100), greedy())[0]) > 5 * TOLERANCE
