"""Random mixes of features against transformers."""

import random

import pytest

from support.engines import assert_matches, greedy, tokens
from support.tiny_models import with_mtp


@pytest.mark.parametrize("seed", range(8))
def test_a_random_mix_of_features_changes_nothing(start, tiny, tmp_path, seed):
    rng = random.Random(seed)
    family = ["qwen3_5", "glm4_moe", "falcon_h1", "deepseek_v32"][seed % 4]
    options = dict(
        speculate="ngram" if family == "falcon_h1" else rng.choice(["mtp", "ngram"]),
        max_batch_tokens=rng.choice([5, 17, 64, 512]),
        overlap=rng.random() < 0.7,
        host_cache=rng.choice([0, "64MiB"]),
        snapshot_interval=rng.choice([None, 20]),
    ) | rng.choice([{}, dict(domains=2, fork_batch=2)])
    model = with_mtp(tiny(family), tmp_path) if options["speculate"] == "mtp" else tiny(family)
    llm, histories = start(model, **options), [tokens(40)]
    for _ in range(3):
        prompts = [
            rng.choice(histories)[: rng.choice([25, None])] + tokens(rng.randint(1, 9), seed) * 2
            for _ in range(3)
        ]
        results = llm.generate(prompts, [greedy(rng.randint(1, 14)) for _ in prompts])
        assert_matches(tiny(family), results)
        histories += [one.prompt_token_ids + one.outputs[0].token_ids for one in results]
        llm.push_down(*rng.choice([[], ["device"]]))
