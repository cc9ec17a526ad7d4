"""Real rank processes against transformers, with reuse and drafts on."""

import json
import os
import signal

import numpy as np
import psutil
import pytest

from plait import CheckpointError, ConfigError, EngineDeadError, SamplingParams
from support.chats import user
from support.engines import assert_matches, greedy, tokens
from support.places import POCKET
from support.ranks import RankedLLM
from support.servers import eventually, has_ended
from support.tiny_models import with_mtp, with_stream_mtp
from support.tiny_vision import asked, assert_sees, picture

pytestmark = pytest.mark.slow

MODELS = {
    "qwen3_5_moe": dict(tie_word_embeddings=True),
    "nemotron_h": {},
    "deepseek_v3": dict(num_hidden_layers=4),
}
LAYOUTS = [dict(tp=2), dict(pp=2), dict(pp=3), dict(pp=4), dict(tp=2, pp=2), dict(dp=2)]


def converse(llm):
    """Long and short prompts, chunked, then a second turn of each."""
    prompts = [tokens(150), tokens(1), tokens(64), tokens(7), tokens(65)]
    results = llm.generate(prompts, [greedy(count) for count in (9, 12, 3, 14, 1)])
    later = [one.prompt_token_ids + one.outputs[0].token_ids + tokens(5) for one in results[:3:2]]
    results += llm.generate(later, greedy(6))
    assert [one.num_cached_tokens for one in results] == [0] * 5 + [158, 66]
    return results + llm.generate(tokens(20), greedy(9))


def draft_from(results):
    """Right but for every fifth token, so that drafts are partly accepted."""
    texts = [one.prompt_token_ids + one.outputs[0].token_ids for one in results]

    def draft(known, count):
        text = next((one for one in texts if one[: len(known)] == known.tolist()), [])
        wrong = (len(known) + np.arange(count)) % 5 == 0
        return (np.resize(text[len(known) :] or [0], count) + wrong).astype(np.int32) % 256

    return draft


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("family", MODELS)
def test_ranks_match_one_process(tiny, tmp_path, family, layout):
    model, method = tiny(family, **MODELS[family]), "ngram" if family == "nemotron_h" else "mtp"
    source = with_mtp(model, tmp_path) if method == "mtp" else model
    with RankedLLM(source, speculate=method, max_batch_tokens=60, **layout) as llm:
        results = converse(llm)
        llm.clear_cache()
        llm.always_draft(draft_from(results))
        results += converse(llm)
        stats = llm.cache_stats()
    assert_matches(model, results)
    assert stats["draft_tokens"] > 30 and stats["tiers"]["device"]["active_bytes"] == 0
    assert method == "mtp" or stats["accepted_draft_tokens"] > 15
    assert llm.most_in_flight >= layout.get("pp", 2) and all(llm.plans)


@pytest.mark.parametrize(
    ("family", "with_head"), [("qwen3_5", with_mtp), ("qwen4_exp", with_stream_mtp)]
)
def test_a_pipeline_drafts_as_one_process_does_and_in_turns(
    start, tiny, tmp_path, family, with_head
):
    model, params = with_head(tiny(family), tmp_path), greedy(40, temperature=1, seed=1)
    options = dict(speculate="mtp", page_size=16, max_batch_tokens=20, max_seq_len=256)
    alone = start(model, **options)
    alone.always_draft()
    wanted = alone.watch_drafts()
    alone.generate(tokens(20), greedy(50, temperature=1, seed=1))
    with RankedLLM(model, pp=2, **options) as llm:
        llm.always_draft()
        results = llm.generate([tokens(20), tokens(9, 1), tokens(216, 2)], params)
        plans = [plan for plan in llm.plans[0] if plan.width > 1]
    own = plans[0].request_ids.min()
    found = {
        int(plan.starts[at]): plan.copies[at, -3:].tolist()
        for plan in plans
        for at in np.flatnonzero((plan.request_ids == own) & (plan.counts == 4))
    }
    assert len(found) > 30 and found == {at: own for at, own in wanted if at in found}
    assert max(plan.num_decodes for plan in plans) < 3
    assert any(len(plan.tokens) and plan.counts[0] > 1 for plan in plans)
    assert_matches(tiny(family), results, is_greedy=False)


def test_a_stage_for_every_layer_with_tiers_and_a_restart(tiny, tmp_path):
    """Stages with only attention, only a recurrent layer, and no cache at all."""
    model = tiny("nemotron_h")
    options = dict(pp=6, host_cache="32MiB", disk_cache=tmp_path, snapshot_interval=50, domains=2)
    with RankedLLM(model, **options) as llm:
        results = converse(llm)
        results += llm.generate([tokens(150)[:120]], greedy())
        assert results[-1].num_cached_tokens == 100
        llm.plans[0].clear()
        results += llm.generate([tokens(9, seed) for seed in range(12)], greedy(6))
        # Every stage has requests of its own to decode.
        assert max(plan.num_decodes for plan in llm.plans[0]) == 2
        llm.engines[0].cache.tiers.device.clear()
        results += llm.generate(tokens(150), greedy())
        assert results[-1].reuse.host == 149
        llm.resize_cache("device", "16MiB")
        results += llm.generate(tokens(150), greedy())
    next(tmp_path.glob("rank-2/*/*.snapshot")).unlink()
    with RankedLLM(model, **options) as llm:
        results += llm.generate([tokens(150), tokens(64), tokens(65)], greedy())
    assert sum(one.reuse.disk == len(one.prompt_token_ids) - 1 for one in results[-3:]) >= 2
    assert_matches(model, results)


def test_a_pipeline_rank_with_no_recurrent_layer_is_whole(tiny, tmp_path):
    """It has no state, answers every question, and follows the same snapshot points."""
    model = tiny("nemotron_h")
    options = dict(pp_partition=[1, 2, 3], disk_cache=tmp_path, snapshot_interval=50)
    with RankedLLM(model, **options) as llm:
        cache, processes = llm.engines[0].cache, llm._engine._ranks.processes
        first, stateless, _ = (spec.state_bytes for spec in cache.tiers.memory.sizes.ranks)
        assert first and not stateless
        results = llm.generate(tokens(150), greedy())
        for tier in ("device", "host", "disk"):
            assert llm.resize_cache(tier, "40MiB")["tiers"][tier]["budget_bytes"] == 40 << 20
        results += llm.generate([tokens(150)[:70], tokens(150)[:120]], greedy())
        assert [one.num_cached_tokens for one in results] == [0, 50, 100]
    assert_matches(model, results)
    assert all(channel._connection.closed for channel in processes._channels)
    saved = [
        {path.name: path.stat().st_size for path in tmp_path.glob(f"rank-{rank}/*/*.snapshot")}
        for rank in (0, 1)
    ]
    assert len(saved[0]) >= 3 and saved[0].keys() == saved[1].keys()
    assert all(saved[0][name] - size == first for name, size in saved[1].items())


def test_every_kind_of_parallelism_at_once_with_an_uneven_partition(tiny, tmp_path):
    model = tiny("qwen3_next")
    layout = dict(tp=2, dp=2, pp_partition=[3, 1], speculate="mtp")
    with RankedLLM(with_mtp(model, tmp_path), **layout) as llm:
        assert_matches(model, converse(llm))


@pytest.mark.parametrize("layout", [dict(tp=2, pp=2), dict(dp=2)], ids=str)
def test_accepted_drafts_grammars_seeds_and_scores_match_one_process(start, layout):
    schema = dict(type="object", properties=dict(code=dict(type="integer")), required=["code"])
    chats = [[user(text)] for text in ("Count from 3 to 30.", "The code is 4711.", "Say hello.")]
    params = [
        SamplingParams(temperature=0, max_tokens=60),
        SamplingParams(temperature=0, max_tokens=20, json_schema=schema),
        SamplingParams(seed=1, n=2, max_tokens=12, presence_penalty=1, prompt_logprobs=0),
    ]
    with RankedLLM(POCKET, speculate="mtp", **layout) as llm:
        found, wanted = llm.chat(chats, params), start(POCKET).chat(chats, params)
        assert llm.cache_stats()["accepted_draft_tokens"] > 20
    for got, want in zip(found, wanted, strict=True):
        assert [one.text for one in got.outputs] == [one.text for one in want.outputs]
    scores = [
        [next(iter(one.values())).logprob for one in r[2].prompt_logprobs[1:]]
        for r in (found, wanted)
    ]
    np.testing.assert_allclose(*scores, atol=1e-3)


def test_groups_follow_conversations_and_prefixes_and_an_idle_one_takes_no_slot(tiny):
    model = tiny("qwen3_5_moe", **MODELS["qwen3_5_moe"])
    with RankedLLM(model, dp=2) as llm:

        def group_of(prompt, conversation=None):
            before = len(llm.plans[1])
            generation = llm._maker.make(prompt, greedy(3), None, conversation)
            llm._run([generation], False)
            assert_matches(model, [generation.take()])
            return int(len(llm.plans[1]) > before)

        assert group_of(tokens(90)) == 0
        idle = llm.cache_stats()["groups"][1]["tiers"]["device"]
        assert not llm.plans[1] and idle["kv_bytes"] == idle["state_bytes"] == 0
        assert [group_of(tokens(90, seed)) for seed in (1, 2, 3)] == [1, 0, 1]
        assert [group_of([*tokens(90, seed), 5]) for seed in (1, 3, 0, 2)] == [1, 1, 0, 0]
        assert len({group_of(tokens(9, seed), "chat") for seed in range(4)}) == 1

        processes = llm._engine._ranks.processes
        ranks = psutil.Process(processes._process.pid)
        (other,) = ranks.children()
        ranks.suspend()
        os.kill(other.pid, signal.SIGKILL)
        # With no call to find it out: a server's engine exits then, and closes nothing.
        eventually(lambda: not os.path.exists(processes._folder.name), 30)
        with pytest.raises(EngineDeadError, match="Rank 1 has died"):
            llm.generate(tokens(30), greedy(50))
        eventually(lambda: has_ended(ranks))


def test_a_rank_that_cannot_load_ends_the_start(tiny, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"")
    config = json.loads((tiny("llama") / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(CheckpointError, match="Cannot read"):
        RankedLLM(tmp_path, pp=2)
    with pytest.raises(ConfigError, match="--tp 3 does not divide the 4 attention heads"):
        RankedLLM(tiny("llama"), tp=3)


def test_images_reach_every_rank_and_stage(seeing):
    chats = [[asked("Text.")], [asked("See ", picture(90, 41), "and", picture(100, 100, 1))]]
    with RankedLLM(seeing(), tp=2, pp=2, max_batch_tokens=60) as llm:
        assert_sees(seeing(), llm, chats)
