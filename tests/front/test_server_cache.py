"""Tiers and resizing through a real server."""

import json
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from support.engines import GPU, tokens
from support.places import POCKET
from support.servers import Server, eventually, has_ended

pytestmark = pytest.mark.slow


def recall(server, code):
    text = f"The code for otter is {code}. {'Then the old tiger hid the river. ' * 20}"
    response = server.client.chat.completions.create(
        model="m",
        messages=[{"role": "user", "content": text + "What is the code for otter?"}],
        temperature=0,
        max_tokens=20,
        extra_body={"chat_template_kwargs": {"enable_thinking": False}},
    )
    assert response.choices[0].message.content == f"The code for otter is {code}."
    reuse = response.usage.prompt_tokens_details.reuse
    assert sum(reuse.values()) == response.usage.prompt_tokens
    return reuse


def test_the_disk_tier_survives_kill_9_and_a_clean_stop(tmp_path):
    flags = "--disk-cache", tmp_path, "--host-cache", "32MiB"
    with Server(POCKET, *flags) as server:
        length = sum(recall(server, 11111).values())
        eventually(lambda: not server.cache()["transfers"])
        everyone = [*server.children(), server.process]
        for process in everyone:
            process.send_signal(signal.SIGKILL)
        eventually(lambda: has_ended(everyone[0]))
    with Server(POCKET, *flags) as server:
        assert recall(server, 11111)["disk"] > length - 10
        assert recall(server, 22222)["disk"] == 0
    with Server(POCKET, *flags) as server:
        # Only a shutdown writes the snapshot that serves nothing but an exact repeat.
        assert recall(server, 22222)["disk"] == length - 1


def test_resizing_under_load():
    def resize(tier, size):
        return server.http.post("/v1/cache/resize", json={"tier": tier, "bytes": size})

    with Server(POCKET, "--max-seq-len", "20000") as server, ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(recall, server, 10007 + 101 * (n % 20)) for n in range(60)]
        sizes = [("device", 24 << 20), ("host", "16MiB"), ("device", "200MiB"), ("host", 1 << 20)]
        while not answers[-1].done():
            for tier, size in sizes:
                assert resize(tier, size).raise_for_status().json()["tiers"][tier]["budget_bytes"]
        assert sum(answer.result()["device"] for answer in answers) > 0

        long = dict(model="m", prompt="Later", max_tokens=19000, extra_body={"ignore_eos": True})
        with server.client.completions.create(**long, n=4 if GPU else 1, stream=True) as stream:
            next(stream)
            refused = resize("device", 8 << 20)
        assert refused.status_code == 400
        assert "(8388608 bytes) is too small: the device tier needs" in refused.text
        server.wait_until_idle()
        assert resize("device", 8 << 20).json()["tiers"]["device"]["budget_bytes"] == 8 << 20
        with pytest.raises(openai.BadRequestError, match="8388608 bytes"):
            server.client.completions.create(**long)
        for tier, size in (
            ("disk", 1),
            ("tape", 1),
            ("host", "lots"),
            ("host", -1),
            ("device", 10**30),
        ):
            assert resize(tier, size).status_code == 400


def test_five_hundred_connections_dropped_during_loads_leak_nothing(tiny, tmp_path):
    def complete(seed):
        response = server.client.completions.create(
            model="m", prompt=tokens(900, seed), max_tokens=1
        )
        return response.usage.prompt_tokens_details.reuse

    flags = "--cache-memory", "8MiB" if GPU else "3MiB", "--disk-cache", tmp_path, "--dtype=float32"
    with Server(tiny("qwen3_5"), *flags, "--page-size=16", "--policy=lru") as server:
        for seed in range(20):
            complete(seed)
            # A disk tier that falls behind may skip snapshots.
            server.wait_until_idle()
        caught = 0
        for attempt in range(500):
            body = dict(prompt=tokens(900, attempt % 20), max_tokens=900, stream=True)
            with server.connect(json.dumps(body)) as connection:
                # The headers come once the request is on its way to the engine.
                connection.recv(1)
                stats = server.cache()
            caught += bool(stats["transfers"] and stats["waiting_requests"])
        assert caught > 20
        stats = server.wait_until_idle()
        assert stats["tiers"]["device"]["active_bytes"] == stats["transfers"] == 0
        assert {(reuse := complete(seed))["device"] + reuse["disk"] for seed in range(20)} == {899}
        assert "Traceback" not in server.log


def test_a_match_foretells_a_hit_at_an_offset_from_the_earlier_prompt_s_end():
    asked = [{"role": "user", "content": "Then the old tiger hid the river. " * 20}]
    later = [*asked, {"role": "assistant", "content": "Yes."}, {"role": "user", "content": "Why?"}]
    with Server(POCKET, "--snapshots", "configured", "--snapshot-offsets=-20") as server:
        first = server.client.chat.completions.create(model="m", messages=asked, max_tokens=4)
        matched = server.http.post("/v1/cache/match", json={"messages": later}).json()
    assert matched["cached_tokens"] == first.usage.prompt_tokens - 20
