"""What AutoGPTQ writes, but AutoRound's packer does not."""

import json

import pytest
import torch

from plait import CheckpointError
from support.engines import assert_matches, greedy, tokens
from support.quantizers import edit_tensors
from support.quantizers.models import copies, editable

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("quantizers")]
MODULE = "model.language_model.layers.0.mlp.down_proj"


def edited(name, folder, edit):
    edit_tensors(model := editable(copies("qwen3_5", name).narrow, folder), edit)
    return model


def test_biases_of_zeros_on_modules_that_have_none(start, tmp_path):
    def add(tensors):
        for name in [name for name in tensors if name.endswith(".scales")]:
            tensors[name.replace(".scales", ".bias")] = torch.zeros_like(tensors[name][0])

    results = start(edited("gptq-g32-asym", tmp_path, add)).generate(tokens(20), greedy(3))
    assert_matches(copies("qwen3_5", "gptq-g32-asym").twin, results)


def test_a_real_bias_on_a_module_that_has_none_is_refused(start, tmp_path):
    def add(tensors):
        tensors[f"{MODULE}.bias"] = torch.ones_like(tensors[f"{MODULE}.scales"][0])

    with pytest.raises(CheckpointError, match=r"down_proj.*bias"):
        start(edited("gptq-g32-asym", tmp_path, add))


def test_a_zero_of_0_wraps_around_in_the_first_version(start, tmp_path):
    replies = []
    for name, word in ("gptq-g32-asym", -1), ("gptq-v2-g32-asym", 0):

        def set_zeros(tensors, word=word):
            tensors[f"{MODULE}.qzeros"][0, 0] = word

        (result,) = start(edited(name, tmp_path / name, set_zeros)).generate(tokens(20), greedy(3))
        replies.append(result.outputs[0].cumulative_logprob)
    assert replies[0] == pytest.approx(replies[1], abs=1e-4)


def test_a_disk_cache_does_not_outlive_a_change_to_the_settings_file(start, tmp_path):
    narrow, twin = copies("qwen3_5", "gptq-v2-g32-asym")
    model = editable(narrow, tmp_path)
    config = json.loads((model / "config.json").read_text())
    settings = config.pop("quantization_config")
    (model / "config.json").write_text(json.dumps(config))
    for version, hit in ("gptq", 0), ("gptq_v2", 0), ("gptq_v2", 99):
        own = settings | {"checkpoint_format": version}
        (model / "quantize_config.json").write_text(json.dumps(own))
        with start(model, disk_cache=tmp_path / "cache") as llm:
            results = llm.generate(tokens(100), greedy(3))
        assert results[0].num_cached_tokens == hit
    assert_matches(twin, results)


def test_reordered_inputs_that_the_config_does_not_admit_to(start, tmp_path):
    def reorder(tensors):
        tensors[f"{MODULE}.g_idx"] = tensors[f"{MODULE}.g_idx"].roll(1)

    with pytest.raises(CheckpointError, match=r"down_proj.*g_idx"):
        start(edited("gptq-g32-asym", tmp_path, reorder))
