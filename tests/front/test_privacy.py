"""Clients that share a cache can neither read each other's prompts nor spoil their replies."""

import json
import shutil

import pytest
from prometheus_client.parser import text_string_to_metric_families

from plait import LLM
from support.chats import user
from support.damage import damaged
from support.engines import SMALL_ENGINE, assert_matches, greedy, tokens
from support.places import POCKET
from support.servers import Server

KNOWN, SECRET, ENDING = tokens(70), tokens(40, 1), tokens(12, 2)
PROSE = "Later the old tiger found the river. "


def complete(server, prompt, **more):
    body = dict(prompt=prompt, max_tokens=1, temperature=0, return_token_ids=True) | more
    return server.http.post("/v1/completions", json=body)


def counts_in(server):
    """Every figure that the server shows, but for times."""
    stats = server.wait_until_idle()
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    found = {
        (sample.name, str(sample.labels)): sample.value
        for family in families
        for sample in family.samples
        if "_tokens" in sample.name or "_cache_" in sample.name
    }
    return (
        found
        | stats["prompt_tokens"]
        | {
            (tier, name): count
            for tier, own in stats["tiers"].items()
            for name, count in own.items()
        }
    )


def seen_by_a_guesser(server, num_right):
    """The victim asks once. Then the guesser tries prompts that end in or after the guess."""
    server.http.post("/v1/cache/clear").raise_for_status()
    complete(server, KNOWN + SECRET + ENDING).raise_for_status()
    guess = KNOWN + SECRET[:num_right] + [1] * (len(SECRET) - num_right)
    short = [[*guess[: len(KNOWN) + length], 2] for length in (1, 8, 20, 36)]
    probes = [guess + ENDING, guess + tokens(60, 3), *short, [guess + tokens(30, 4)] * 2]
    before, seen = counts_in(server), []
    for prompt in probes:
        matched = server.http.post("/v1/cache/match", json=dict(prompt=prompt))
        usage = complete(server, prompt).json()["usage"]
        grown = {name: count - before[name] for name, count in counts_in(server).items()}
        seen.append((matched.json(), usage, grown))
    return seen


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_no_count_tells_a_better_guess_from_a_worse_one(tiny, tmp_path, family):
    flags = "--page-size", 16, "--host-cache", "32MiB", "--disk-cache", tmp_path
    with Server(tiny(family), *flags) as server:
        wrong, *better, right = (seen_by_a_guesser(server, n) for n in (0, 1, 9, 21, 39, 40))
    assert better == [wrong] * 4
    # The probes do see a match with the whole request.
    assert right[0][0]["cached_tokens"] == len(KNOWN + SECRET + ENDING) - 1
    assert wrong[0][0]["cached_tokens"] <= 64


def seen_by_one_who_plants(server, num_right):
    """The guesser leaves snapshots at the end of a guess, and then the victim's chat comes."""
    server.http.post("/v1/cache/clear").raise_for_status()
    chat = dict(messages=[user(f"{PROSE * 8}the code is 4 8 2 1 3 9 0 7 5 6. {PROSE * 9}")])
    whole = server.http.post("/tokenize", json=chat).json()["tokens"]
    # Well into a block, and across the edge of a page.
    length = len(whole) // 2 // 64 * 64 + 40
    guess = whole[: length - 8 + num_right] + [1] * (8 - num_right)
    complete(server, [*guess, 2]).raise_for_status()
    before = counts_in(server)
    server.http.post("/v1/chat/completions", json=chat | dict(max_tokens=1)).raise_for_status()
    grown = {name: count - before[name] for name, count in counts_in(server).items()}
    probes = [[*guess[:end], 5, 5] for end in (length, length - 40)]
    return grown, [complete(server, one).json()["usage"] for one in probes]


@pytest.mark.parametrize("family", ["qwen3_5", "llama"])
def test_a_chat_shows_nothing_to_one_who_has_left_a_guess_in_the_cache(tiny, tmp_path, family):
    model = shutil.copytree(tiny(family, vocab_size=1024), tmp_path / "model")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(POCKET / name, model)
    flags = "--page-size", 16, "--host-cache", "32MiB", "--disk-cache", tmp_path / "cache"
    with Server(model, *flags) as server:
        wrong, nearly, right = (seen_by_one_who_plants(server, n) for n in (0, 7, 8))
    assert wrong == nearly == right
    assert right[1][0]["prompt_tokens_details"]["cached_tokens"] % 64 == 40


def test_a_request_that_turns_to_nan_gets_an_error_and_harms_nobody(tiny, tmp_path):
    model, folder = damaged(tiny("qwen3_5"), tmp_path / "model", 2), tmp_path / "cache"
    bad, good = [*tokens(130), 2, *tokens(9)], tokens(130) + tokens(9)
    with Server(model, "--dtype", "float32", "--page-size", 16, "--disk-cache", folder) as server:
        # The second would save a snapshot where it leaves the first.
        whole, streamed = complete(server, bad), complete(server, [*tokens(130), 5, 2], stream=True)
        assert whole.status_code == 500 and "not finite" in whole.json()["error"]["message"]
        first_event = json.loads(streamed.text.splitlines()[0].removeprefix("data: "))
        assert first_event["error"] == whole.json()["error"]
        assert not any(tier["snapshots"] for tier in server.wait_until_idle()["tiers"].values())
        reply = complete(server, good).json()["choices"][0]["token_ids"]
        scored = complete(server, good, echo=True, logprobs=0).json()["usage"]
        assert scored["prompt_tokens_details"]["reuse"]["bypassed"] == len(good)
        assert "Traceback" not in server.log
    with LLM(model, **SMALL_ENGINE, page_size=16, disk_cache=folder) as llm:
        results = llm.generate(good, greedy(1))
    assert results[0].reuse.disk == len(good) - 1 and results[0].outputs[0].token_ids == reply
    assert_matches(model, results)
