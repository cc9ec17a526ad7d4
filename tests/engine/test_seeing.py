"""Images through the engine, against transformers."""

from dataclasses import replace

import numpy as np
import pytest

from plait.cache.spec import UNFINISHED_KEYS
from plait.scheduler.images import Image, keys_of
from plait.text.images.patches import Patcher
from support.engines import GPU, TOLERANCE, greedy, tokens
from support.tiny_models import with_mtp
from support.tiny_vision import asked, assert_sees, error_of, picture, without_placeholders

WIDE, TALL, LARGE = picture(90, 41), picture(24, 70, 1), picture(120, 100, 2)
SEVERAL = [asked("Compare ", WIDE, TALL, " with ", LARGE, " please.")]


def said(text):
    return {"role": "assistant", "content": text}


def encoded(llm):
    return sum(span.patches is not None for plan in llm.plans for span in plan.spans)


@pytest.mark.parametrize(
    ("family", "chunk"),
    [("qwen3_5", 512), ("qwen3_5", 37), ("qwen3_5_moe", 37), ("qwen4", 512), ("qwen4_exp", 37)],
)
def test_images_of_several_sizes_beside_text_and_in_chunks(start, seeing, family, chunk):
    folder = seeing(family)
    llm = start(folder, max_batch_tokens=chunk)
    llm.pad_steps()
    chats = [[asked("Only text.")], [asked(TALL)], SEVERAL]
    results = assert_sees(folder, llm, chats)
    assert encoded(llm) == 4
    assert any(span.offset for plan in llm.plans for span in plan.spans) == (chunk == 37)
    other = [asked("Compare ", WIDE, TALL, " with ", picture(120, 100, 3), " please.")]
    assert error_of(folder, other, results[2]) > 10 * TOLERANCE


def test_a_later_turn_neither_decodes_nor_encodes_an_image_again(
    start, seeing, tmp_path, monkeypatch
):
    llm, decoded = start(seeing(), host_cache="16MiB", disk_cache=tmp_path), []
    cut = Patcher.cut
    monkeypatch.setattr(Patcher, "cut", lambda *given: decoded.append(0) or cut(*given))
    (first,) = assert_sees(seeing(), llm, [SEVERAL])
    for number, (above, tier) in enumerate(
        [([], "device"), (["device"], "host"), (["device", "host"], "disk")]
    ):
        llm.push_down(*above)
        later = [*SEVERAL, said(f"Like {number}."), asked("And ", picture(40, 40, 5 + number))]
        (result,) = assert_sees(seeing(), llm, [later])
        assert getattr(result.reuse, tier) > len(first.prompt_token_ids) - 8
        assert len(decoded) == encoded(llm) == 4 + number
    llm.clear_cache()
    assert_sees(seeing(), llm, [SEVERAL])
    assert len(decoded) == encoded(llm) == 9


def test_the_few_tokens_before_an_image_take_no_step_of_their_own(start, seeing):
    llm = start(seeing())
    assert_sees(seeing(), llm, [[asked("Look at ", WIDE)]])
    assert next(plan for plan in llm.plans if len(plan.tokens)).spans


def test_a_hit_may_end_inside_an_image(start, seeing):
    llm = start(seeing(), snapshot_interval=128)
    assert_sees(seeing(), llm, [[asked(LARGE, "One")]])
    tier = llm.cache.tiers.device.tiers[0]
    for point in [point for point in tier.nodes if point.position != 128]:
        tier.remove(point)
    # Its row's last owner has other settings, and ends on a stop token.
    llm.generate([5, 6], greedy(3, logit_bias={77: 100}, stop_token_ids=[77]))
    (result,) = assert_sees(seeing(), llm, [[asked(LARGE, "Two")]])
    assert result.outputs[0].token_ids != [77] * 5
    assert result.num_cached_tokens == 128 and encoded(llm) == 2


@pytest.mark.parametrize("before", [2, 55, 58, 59, 60, 61])
def test_prompts_that_differ_in_one_pixel_share_nothing_past_its_start(start, seeing, before):
    changed = LARGE.copy()
    changed.putpixel((119, 99), (1, 2, 3))
    llm = start(seeing(), snapshot_interval=1 if before == 2 else 8, cache_memory="64MiB")
    chats = [[asked("~" * before, image)] for image in (LARGE, changed)]
    first, second = (assert_sees(seeing(), llm, [chat], 1)[0] for chat in chats)
    image_start = first.prompt_token_ids.index(846)
    assert first.prompt_token_ids == second.prompt_token_ids
    assert image_start - 14 < second.num_cached_tokens <= image_start
    for node in llm.cache.tiers.device.tiers[0].tree.nodes():
        assert node.snapshot is None or node.tokens[-1] >= UNFINISHED_KEYS


@pytest.mark.parametrize("image_start", range(56, 67))
def test_the_block_where_an_image_starts_holds_its_whole_digest(image_start):
    prompt = np.array(tokens(200), np.int32)
    keys = keys_of(prompt, [Image(image_start, 5, 5, b"a")])
    block = slice(image_start // 64 * 64, (image_start // 64 + 1) * 64)
    assert (keys[block] < 0).sum() == (keys != prompt).sum() == 6 and keys[image_start] < 0
    prompt[np.flatnonzero(keys < 0)[0]] += 1
    assert (keys_of(prompt, [Image(image_start, 5, 5, b"a")]) != keys).sum() == 6


def test_a_prompt_that_is_paused_inside_an_image_goes_on(start, seeing):
    llm = start(seeing(), max_batch_tokens=50, overlap=False)
    scheduler, step = llm.engine.scheduler, llm.engine.step

    paused = set()

    def step_and_pause():
        progress, count = step(), len(llm.plans)
        if count in {3, 9} - paused and not llm.engine.is_stepping:
            paused.add(count)
            scheduler._preempt(*scheduler._running.values(), is_urgent=True)
        return progress

    llm.engine.step = step_and_pause
    (result,) = assert_sees(seeing(), llm, [[asked("See ", LARGE)]], 9)
    assert (scheduler.preemptions, encoded(llm)) == (2, 2)
    assert llm.computed_tokens == len(result.prompt_token_ids) + 1


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_drafts_run_beside_and_after_images(start, seeing, tmp_path, method):
    llm = start(with_mtp(seeing(), tmp_path), speculate=method, max_batch_tokens=80)
    llm.always_draft(None if method == "mtp" else lambda known, count: known[-count:])
    assert_sees(seeing(), llm, [[asked(TALL)], SEVERAL], 12)
    assert any(plan.spans and plan.max_lag for plan in llm.plans)


def test_several_replies_and_a_scored_prompt(start, seeing):
    llm, params = start(seeing()), without_placeholders(3)
    (result,) = llm.chat(SEVERAL, replace(params, n=3, temperature=1.0))
    assert encoded(llm) == 3 and error_of(seeing(), SEVERAL, result) < TOLERANCE
    (scored,) = llm.chat(SEVERAL, replace(params, prompt_logprobs=0))
    assert len(scored.prompt_logprobs) == len(scored.prompt_token_ids) and encoded(llm) == 6


def test_a_request_that_starts_by_waiting_for_an_image_has_its_own_settings(start, seeing):
    llm, hits = start(seeing()), []
    for seed in range(4):
        params = greedy(2, logit_bias={70 + seed: 100})
        (result,) = llm.chat([asked("~" * 188, picture(64, 64, seed))], params)
        assert result.outputs[0].token_ids == [70 + seed] * 2
        hits.append(result.num_cached_tokens)
    assert hits[-1] == result.prompt_token_ids.index(846)


@pytest.mark.skipif(not GPU, reason="a CPU has only the one memory")
def test_an_image_can_wait_for_its_next_chunk_on_the_host(start, seeing):
    llm = start(seeing(), max_batch_tokens=64)
    llm.executor.decoder.vision.max_tokens = 100
    assert_sees(seeing(), llm, [[asked(LARGE)]])
    assert encoded(llm) == 1 and not llm.executor.encoder._unfinished
