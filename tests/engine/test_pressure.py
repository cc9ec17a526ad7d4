"""Dirty slots, shrinking batches and tight budgets."""

import signal

import numpy as np
import pytest
import torch

from plait import ConfigError, RequestError
from plait.cache import Copy, Kind
from plait.cache.ops import WriteBack
from plait.runtime.shapes import graph_sizes
from plait.scheduler.request import Request
from support.engines import GPU, KV_BYTES, SCALED, STATE_BYTES, assert_matches, greedy, tokens


@pytest.fixture
def model(tiny):
    return tiny("qwen3_5", **SCALED)


def test_a_one_token_prompt_starts_from_zero_beside_running_decodes(start, model):
    llm = start(model, max_batch_size=4, no_prefix_cache=True)
    prompts = [tokens(40, seed) for seed in range(4)] + [[7], [8], [9]]
    results = llm.generate(prompts, [greedy(2)] + [greedy(20)] * 3 + [greedy(3)] * 3)
    assert any(plan.num_decodes == 3 and plan.tokens.tolist() == [7] for plan in llm.plans)
    assert_matches(model, results)


def test_a_batch_shrinks_through_every_size_while_one_request_is_paused(start, tiny):
    model, size = tiny("qwen3_5"), 35
    llm = start(model, max_batch_size=size + 1, max_batch_tokens=1024)
    scheduler, slots = llm.engine.scheduler, llm.executor.arena.slots
    paused = Request(10**6, np.array(tokens(45), np.int32), 6)
    scheduler.add(paused)
    llm.engine.step()
    before = llm.engine.step().tokens.tolist() + llm.engine.step().tokens.tolist()
    running = scheduler._running.pop(paused.id)
    scheduler._rows.decoding[running.row] = False
    before += llm.engine.step().tokens.tolist()

    submit, sizes = llm.executor.submit, set()

    def submit_and_compare(plan, masks):
        own = llm.cache.page_slots(
            np.concatenate([r.lease.pages for r in scheduler._running.values()])
        )
        ended = [op.slot for op in plan.ops if isinstance(op, WriteBack)]
        written = {Kind.PAGE: own, Kind.STATE: [*plan.targets, *plan.snapshots[2], *ended]}
        pools = llm.cache.tiers.memory.pools
        others = {kind: np.setdiff1d(pools[kind].slot_of, [0, *written[kind]]) for kind in Kind}
        held = {kind: slots[kind][others[kind]] for kind in Kind}
        result = submit(plan, masks)
        assert all(torch.equal(held[kind], slots[kind][others[kind]]) for kind in Kind)
        sizes.add(plan.num_decodes)
        return result

    llm.executor.submit = submit_and_compare
    prompts = [tokens(20, seed) for seed in range(size)]
    assert_matches(model, llm.generate(prompts, [greedy(2 + seed) for seed in range(size)]))
    assert sizes >= {*range(1, size + 1)} > set(graph_sizes(size + 1)[:-1])

    scheduler._running[paused.id], scheduler._rows.decoding[running.row] = running, True
    while llm.engine.busy:
        progress = llm.engine.step()
        before += progress.tokens.tolist() if progress else []
    llm.executor.submit = submit
    results = llm.generate(tokens(45), greedy(6), cache_salt="alone")
    assert before == results[0].outputs[0].token_ids
    assert_matches(model, results)


@pytest.mark.parametrize("overlap", [False, True])
def test_eight_long_generations_with_memory_for_three(start, model, overlap):
    llm = start(model, cache_memory=3 * (220 * KV_BYTES + STATE_BYTES), overlap=overlap)
    prompts = [tokens(20, seed) for seed in range(8)]
    results = llm.generate(prompts, greedy(180))
    assert llm.cache_stats()["preemptions"] >= 3
    assert {len(result.outputs[0].token_ids) for result in results} == {180}
    assert {result.num_cached_tokens for result in results} == {0}
    assert_matches(model, results)


def test_seeded_sampling_and_penalties_survive_preemption(start, model):
    params = greedy(150, temperature=0.9, seed=5, frequency_penalty=0.3, repetition_penalty=1.2)
    prompts = [tokens(20, seed) for seed in range(4)]
    tight = start(model, cache_memory=2 * (220 * KV_BYTES + STATE_BYTES))
    found, wanted = (llm.generate(prompts, params) for llm in (tight, start(model)))
    assert tight.cache_stats()["preemptions"] > 0
    assert [r.outputs[0].token_ids for r in found] == [r.outputs[0].token_ids for r in wanted]


def test_short_then_long_then_short_requests_each_get_the_whole_budget(start, model):
    budget = 2000 * KV_BYTES
    llm = start(model, cache_memory=budget, max_batch_size=200, max_batch_tokens=4096)
    longest = llm.cache_stats()["max_request_tokens"]
    spec = llm.cache.spec
    assert longest * spec.kv_bytes_per_token + spec.state_bytes > 0.95 * budget
    short = [tokens(24, seed) for seed in range(200)]
    for prompts in (short, [tokens(longest - 20, seed) for seed in range(2)], short):
        llm.peak_active_bytes = 0
        results = llm.generate(prompts, greedy(20))
        assert 0.9 * budget < llm.peak_active_bytes <= budget
        assert_matches(model, results[::10] + results[-1:])
    assert llm.cache_stats()["tiers"]["device"]["active_bytes"] == 0


def test_memory_moves_both_ways_under_running_requests(start, model):
    llm = start(model, cache_memory=1000 * KV_BYTES, max_batch_size=64, page_size=16)
    rng = np.random.default_rng(0)
    prompts = [tokens(400 if seed % 20 == 19 else 10, seed) for seed in range(70)]
    results = llm.generate(prompts, [greedy(int(n)) for n in rng.integers(1, 40, len(prompts))])
    busy = [plan for plan in llm.plans if plan.num_decodes]
    assert {op.kind for plan in busy for op in plan.ops if isinstance(op, Copy)} == set(Kind)
    assert_matches(model, results)


def test_a_burst_while_every_state_is_held(start, model):
    llm = start(model, cache_memory=3 * STATE_BYTES + 128 * KV_BYTES, page_size=16)
    results = llm.generate([tokens(18) + tokens(5, seed) for seed in range(24)], greedy(6))
    assert max(len(plan.rows) for plan in llm.plans) < 8
    assert_matches(model, results)


def test_a_request_that_can_never_fit_is_refused_and_the_largest_finishes(start, model):
    llm = start(model, cache_memory=300 * KV_BYTES + STATE_BYTES)
    longest = llm.cache_stats()["max_request_tokens"]
    with pytest.raises(RequestError, match=f"needs {longest + 1} tokens.*at most {longest} tokens"):
        llm.generate([tokens(5), tokens(longest - 9)], greedy(10))
    assert not llm.plans
    # The second has a snapshot to resume from, and no room to hold it beside its own state.
    results = llm.generate([tokens(longest - 10)] * 2, [greedy(10), greedy(None)])
    assert [len(result.outputs[0].token_ids) for result in results] == [10, 10]
    assert_matches(model, results)


def test_ctrl_c_aborts_the_call_and_keeps_the_cache(start, model):
    llm = start(model)
    submit = llm.executor.submit

    def interrupt(plan, masks):
        if len(llm.plans) == 3:
            signal.raise_signal(signal.SIGINT)
        return submit(plan, masks)

    llm.executor.submit = interrupt
    with pytest.raises(KeyboardInterrupt):
        llm.generate(tokens(50), greedy(100))
    assert len(llm.plans) == 4 and llm.cache_stats()["tiers"]["device"]["active_bytes"] == 0
    results = llm.generate(tokens(50), greedy())
    assert results[0].num_cached_tokens == 49
    assert_matches(model, results)


def test_a_grow_fails_cleanly_if_another_process_has_just_taken_the_memory(
    start, tiny, monkeypatch
):
    model = tiny("qwen3_5")
    llm = start(model)
    llm.generate(tokens(80), greedy())
    before, executor = llm.cache_stats()["tiers"]["device"], llm.executor
    if GPU:
        backing = executor.arena._backing
        create, chunks_left = backing._create, iter(range(3))

        def create_three(*arguments):
            if next(chunks_left, None) is None:
                raise RuntimeError("The CUDA driver answered CUDA_ERROR_OUT_OF_MEMORY.")
            return create(*arguments)

        monkeypatch.setattr(backing, "_create", create_three)
    else:
        monkeypatch.setattr(executor.arena._backing, "reserve", lambda _, total, size: not total)
    with pytest.raises(ConfigError, match="another process"):
        llm.resize_cache("device", 2 * before["budget_bytes"])
    assert llm.cache_stats()["tiers"]["device"] == before
    monkeypatch.undo()
    llm.resize_cache("device", 2 * before["budget_bytes"])
    results = llm.generate(tokens(80), greedy())
    assert results[0].num_cached_tokens == 79
    assert_matches(model, results)
