"""Snapshots follow the chat template."""

import shutil
from dataclasses import astuple

import pytest

from plait import Reuse
from plait.config.checkpoint import Checkpoint
from plait.text.hints import resume_offsets
from plait.text.tokenizer import Tokenizer
from support.engines import assert_matches, greedy, tokens
from support.places import POCKET, outside_file

TOKENIZER = Tokenizer(POCKET)
HEADER, USER = "<|im_start|>assistant\n", "<|im_start|>user\n"
PROSE = "Later the old tiger found the river. "
THINGS = "otter piano tiger river apple lemon cabin eagle".split()


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def upto_last(result, marker):
    """The tokens of a prompt up to the end of the last `marker`."""
    return len(TOKENIZER.encode(result.prompt[: result.prompt.rindex(marker) + len(marker)]))


def ask(llm, messages, thinking=True, **how):
    variables = {"enable_thinking": thinking}
    params = greedy(24, ignore_eos=False)
    (result,) = llm.chat(messages, params, chat_template_kwargs=variables, **how)
    assert_matches(POCKET, [result])
    reasoning, _, content = result.outputs[0].text.rpartition("\n</think>\n\n")
    return result, said("assistant", content, reasoning_content=reasoning)


@pytest.fixture
def llm(start):
    return start(POCKET, cache_memory="128MiB")


def test_the_second_chat_reuses_the_system_prompt_and_raw_tokens_need_a_third(llm):
    system = said("system", PROSE * 30)
    chats = [[system, said("user", f"{thing} {PROSE * 85}")] for thing in THINGS]
    results = [ask(llm, chat)[0] for chat in chats]
    shared = upto_last(results[0], USER)
    assert len(results[0].prompt_token_ids) > shared + 680
    assert [result.num_cached_tokens for result in results] == [0] + [shared] * 7

    raw = [llm.generate(r.prompt_token_ids, greedy(1), cache_salt="raw")[0] for r in results]
    assert [result.num_cached_tokens for result in raw] == [0, 0] + [shared // 64 * 64] * 6
    assert raw[1].reuse.no_snapshot == shared // 64 * 64


@pytest.mark.parametrize("thinking", [True, False])
def test_each_turn_resumes_at_the_previous_assistant_header(llm, thinking):
    messages, previous = [], None
    for thing in THINGS[:5]:
        messages.append(said("user", f"The code for {thing} is 48213. {PROSE * 3}"))
        result, reply = ask(llm, messages, thinking)
        assert result.num_cached_tokens == (upto_last(previous, HEADER) if previous else 0)
        assert not result.reuse.no_snapshot and not result.reuse.evicted
        messages.append(reply)
        previous = result


def test_an_edit_resumes_just_before_it_and_the_first_branch_still_hits(llm):
    messages, results = [said("system", PROSE * 3)], []
    for thing in THINGS[:4]:
        messages.append(said("user", f"The code for {thing} is 48213. {PROSE * 3}"))
        result, reply = ask(llm, messages)
        messages.append(reply)
        results.append(result)
    edited, _ = ask(llm, [*messages[:3], said("user", "Count from 3 to 5.")])
    assert edited.num_cached_tokens == upto_last(results[1], USER)
    continued, _ = ask(llm, [*messages, said("user", "What is the code for otter?")])
    assert continued.num_cached_tokens == upto_last(results[3], HEADER)


def test_snapshots_take_no_extra_step(llm):
    history = [
        said(role, f"{thing} {PROSE}") for thing in THINGS[:4] for role in ("user", "assistant")
    ]
    ask(llm, [*history, said("user", "Count from 3 to 5.")])
    (prefill,) = (plan for plan in llm.plans if len(plan.tokens))
    assert prefill.snapshots.shape[1] == 4 + 2


def test_tool_rounds_resume_from_the_disk_when_the_reply_is_not_repeated(start, tmp_path):
    llm, messages, previous = start(POCKET, disk_cache=tmp_path), [said("user", PROSE * 4)], None
    for round_ in range(3):
        messages += said("assistant", f"{round_}", reasoning_content="x"), said("tool", PROSE * 9)
        result, _ = ask(llm, messages)
        assert result.reuse.disk == (len(previous.prompt_token_ids) - 1 if previous else 0)
        llm.push_down("device")
        previous = result


def test_chats_of_three_times_the_device_fit_a_host_little_larger_than_they_are(start):
    chats = [[said("user", f"{n} {PROSE * 30}")] for n in range(24)]
    each_bytes = 290_000 + 272 * 2048
    llm = start(POCKET, cache_memory=8 * each_bytes, host_cache=28 * each_bytes, page_size=16)
    firsts = [llm.chat(chat, greedy(4))[0] for chat in chats]
    for chat, first in zip(chats, firsts, strict=True):
        (result,) = llm.chat([*chat, said("assistant", "Noted."), said("user", "a")], greedy(4))
        assert result.num_cached_tokens == upto_last(first, HEADER)
    assert_matches(POCKET, [result])


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_every_token_is_accounted_for(start, tiny, family):
    llm = start(tiny(family))
    results = [
        llm.generate(prompt, greedy(2))[0] for prompt in (tokens(200), tokens(200)[:128] + [1] * 9)
    ]
    llm.push_down("device")
    results += llm.generate(tokens(200) + tokens(7), greedy(2))
    middle = dict(no_snapshot=128) if family == "qwen3_5" else dict(device=128)
    assert [result.reuse for result in results] == [
        Reuse(new_text=200),
        Reuse(new_text=9, **middle),
        Reuse(new_text=8, evicted=199),
    ]
    totals = sum((result.reuse for result in results), Reuse())
    assert tuple(llm.cache_stats()["prompt_tokens"].values()) == astuple(totals)


def test_periodic_and_fixed_snapshots(start, tiny):
    llm = start(tiny("qwen3_5"), snapshot_interval=100, snapshot_offsets="7,-20")
    llm.generate(tokens(270), greedy(1))
    results = [llm.generate([*tokens(270)[:at], 1], greedy(2))[0] for at in (9, 110, 249, 251)]
    assert [result.num_cached_tokens for result in results] == [7, 100, 200, 250]
    assert_matches(tiny("qwen3_5"), results)


def offsets_with(template, messages, tmp_path, **how):
    folder = shutil.copytree(POCKET, tmp_path / "model", ignore=shutil.ignore_patterns("*.safet*"))
    (folder / "chat_template.jinja").write_text(template)
    tokenizer = Tokenizer(Checkpoint.open(folder).folder)
    text = tokenizer.render_chat(messages, **how)
    found = resume_offsets(lambda probe: tokenizer.render_chat(probe, **how), messages, text)
    return [text[:offset] for offset in found]


def test_the_published_qwen_template_in_a_tool_round(tmp_path):
    template = outside_file("configs/Qwen3.5-4B.chat_template.jinja").read_text()
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    messages = [
        said("user", "  first"),
        said("assistant", "", reasoning_content="hm", tool_calls=[call]),
        said("tool", "3"),
    ]
    opening, _ = offsets_with(template, messages, tmp_path, tools=[{"name": "add"}])
    assert opening.endswith(f"</IMPORTANT><|im_end|>\n{USER}")


def test_a_tool_round_points_at_the_header_after_the_last_user_message(tmp_path):
    template = (POCKET / "chat_template.jinja").read_text()
    call = {"function": {"name": "add", "arguments": {"a": 1}}}
    messages = [said("user", "a"), said("assistant", "", tool_calls=[call]), said("tool", "3")]
    # `<think>` and `<tool_call>` begin alike; a hint is rounded down to a whole token.
    assert offsets_with(template, messages, tmp_path) == [USER, f"{USER}a<|im_end|>\n{HEADER}<t"]


def test_a_template_of_another_style_that_keeps_its_history(tmp_path):
    template = "{% for m in messages %}{{ '[Q] ' if m.role == 'user' else '[A] ' }}"
    template += "{{ m.content }}{% endfor %}"
    messages = [said("user", "a"), said("assistant", "b"), said("user", "c")]
    assert offsets_with(template, messages, tmp_path) == [
        "[Q] ",
        "[Q] a[A] b[Q] ",
        "[Q] a[A] b[Q] c",
    ]


def test_a_template_that_refuses_the_probe_still_works(tmp_path):
    template = "{{ raise_exception('one only') if messages[1:] else 'say ' + messages[0].content }}"
    assert offsets_with(template, [said("user", "a")], tmp_path) == ["say "]


def each_message(message, opening):
    return (
        "{% for m in messages %}"
        + message
        + "{% endfor %}{% if add_generation_prompt %}"
        + opening
        + "{% endif %}"
    )


CHATML = each_message("<|im_start|>{{m.role}}\n{{m.content}}<|im_end|>\n", HEADER)
OWN_TEMPLATES = {
    "plain text": each_message("{{m.role|capitalize}}: {{m.content}}\n\n", "Assistant:"),
    "keeps its history": CHATML,
    "needs a system": "{{raise_exception('no') if messages[0].role != 'system'}}" + CHATML,
}


@pytest.mark.parametrize("template", OWN_TEMPLATES.values(), ids=OWN_TEMPLATES)
def test_later_turns_hit_with_any_template_and_after_a_continued_reply(start, tmp_path, template):
    (tmp_path / "own.jinja").write_text(template)
    llm = start(POCKET, chat_template=tmp_path / "own.jinja")
    asked = [said("system", "Be kind."), said("user", PROSE * 20)]
    later = [*asked, said("assistant", "The old tiger left."), said("user", "And then?")]
    (first,) = llm.chat(asked, greedy(2))
    assert llm.chat(later, greedy(2))[0].num_cached_tokens >= len(first.prompt_token_ids) - 1
    llm.clear_cache()
    begun = [*asked, said("assistant", "The old tiger found the")]
    llm.chat(begun, greedy(2), continue_final_message=True, add_generation_prompt=False)
    assert llm.chat(later, greedy(2))[0].num_cached_tokens >= len(first.prompt_token_ids) - 1


def test_an_offset_from_the_end_hits_although_the_next_turn_drops_the_prompt_s_end(start):
    llm = start(POCKET, snapshots="configured", snapshot_offsets=[-32])
    asked = [said("user", PROSE * 20)]
    first, reply = ask(llm, asked)
    second, _ = ask(llm, [*asked, reply, said("user", "And then?")])
    assert second.num_cached_tokens == len(first.prompt_token_ids) - 32


def test_no_chat_resumes_inside_a_system_message_that_its_template_moves(start, tmp_path):
    message = "[INST] {{messages[0].content if loop.last}} {{m.content}} [/INST]"
    message = (
        "{% if m.role == 'user' %}"
        + message
        + "{% elif not loop.first %}{{m.content}}</s>{% endif %}"
    )
    (tmp_path / "own.jinja").write_text(each_message(message, ""))
    llm = start(POCKET, chat_template=tmp_path / "own.jinja")
    chat = [
        said("system", PROSE * 3),
        said("user", "Hi"),
        said("assistant", "Yes"),
        said("user", "Why?"),
    ]
    whole = llm.chat(chat, greedy(1))[0].prompt_token_ids
    llm.clear_cache()
    llm.generate([whole[: len(whole) * 2 // 3]], greedy(1))
    assert llm.chat(chat, greedy(1))[0].num_cached_tokens == 0
