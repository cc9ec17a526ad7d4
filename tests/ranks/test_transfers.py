"""What a decode worker fetches gives the output of one engine, whatever goes wrong on the way."""

import os
import socket
import struct
import threading
from contextlib import ExitStack, closing
from dataclasses import replace
from importlib.util import find_spec

import numpy as np
import pytest

from plait import SamplingParams
from plait.runtime.peers import setup
from plait.scheduler.request import Request
from support.engines import GPU, assert_matches, greedy, tokens
from support.pairs import DecodeWorker, PrefillWorker, Relay
from support.servers import eventually
from support.tiny_models import with_mtp
from support.tiny_vision import asked, assert_sees, picture

pytestmark = pytest.mark.slow

LENGTHS = [1, 2, 3, 16, 17, 64, 65, 66, 200]
HAS_NIXL = any(map(find_spec, ("nixl", "nixl_cu13")))
os.environ |= dict(UCX_TLS="tcp,sm,self" + ",cuda_copy,cuda_ipc" * GPU, UCX_NET_DEVICES="lo")
NIXL = pytest.param("nixl", marks=pytest.mark.skipif(not HAS_NIXL, reason="NIXL is not installed"))
each_transport = pytest.mark.parametrize("transport", ["tcp", NIXL])


@pytest.fixture
def stack():
    with ExitStack() as opened:
        yield lambda thing: opened.enter_context(closing(thing))


@pytest.fixture
def pair(stack):
    def make(model, prefill=(), decode=(), **both):
        first = stack(PrefillWorker(model, **both | dict(prefill)))
        return first, stack(DecodeWorker(model, first.peer, **both | dict(decode)))

    return make


def exercise(model, prefill, decode):
    """Prompts from one token up, then a second turn of the longest."""
    results = decode.generate([tokens(length) for length in LENGTHS], greedy(6))
    assert decode.totals["fetches"] == len(LENGTHS) - 1
    assert not any(one.num_cached_tokens for one in results)
    results += decode.generate(
        tokens(200) + results[-1].outputs[0].token_ids + tokens(30), greedy()
    )
    assert_matches(model, results)
    assert decode.totals["fetches"] == len(LENGTHS) and not decode.totals["failed_fetches"]
    assert prefill.drained()["generated_tokens"] == 0
    return results[-1]


@each_transport
@pytest.mark.parametrize("family", ["qwen3_5", "nemotron_h", "deepseek_v32"])
def test_a_pair_matches_one_engine(pair, tiny, monkeypatch, family, transport):
    # So that pages and states each take several batches.
    monkeypatch.setattr(setup, "BUFFER_BYTES", 20 << 10)
    sides = dict(page_size=64, domains=2), dict(page_size=16)
    prefill, decode = pair(tiny(family), *sides, transport=transport)
    assert exercise(tiny(family), prefill, decode).num_cached_tokens >= 199
    for size in ("16MiB", "300MiB"):
        prefill.call(lambda engine, size=size: engine.resize_cache("device", size))
        decode.resize_cache("device", size)
        assert_matches(tiny(family), decode.generate(tokens(90, len(size)), greedy()))
    assert decode.totals["fetches"] == len(LENGTHS) + 2


@pytest.mark.parametrize("family", ["qwen4", "qwen4_exp", "kimi_linear", "lfm2_moe"])
def test_chunks_batches_and_prompts_may_end_anywhere(pair, tiny, monkeypatch, family):
    monkeypatch.setattr(setup, "BUFFER_BYTES", 20 << 10)
    _, decode = pair(tiny(family), dict(page_size=64, max_batch_tokens=37), dict(page_size=16))
    results = [decode.generate(tokens(n, n), greedy(12))[0] for n in range(65, 69)]
    assert_matches(tiny(family), results)
    assert decode.totals["fetches"] == 4


@pytest.mark.parametrize(
    ("family", "sides"),
    [
        ("qwen3_5", (dict(tp=2), {})),
        ("qwen3_5", ({}, dict(tp=4))),
        ("nemotron_h", ({}, dict(tp=2, pp_partition=[2, 1, 3]))),
        ("granitemoehybrid", (dict(tp=2, dp=2), dict(tp=4, domains=2))),
    ],
    ids=str,
)
def test_the_two_sides_may_divide_the_model_differently(pair, tiny, family, sides):
    exercise(tiny(family), *pair(tiny(family), *sides))


def test_draft_state_comes_along(pair, start, tiny, tmp_path):
    model = with_mtp(tiny("qwen3_5"), tmp_path)
    _, decode = pair(model, speculate="mtp")
    alone, heads = start(model, speculate="mtp"), []
    for llm in (alone, decode):
        llm.generate(tokens(100), greedy(1))
        heads.append(llm._engine.executor._workspace.drafters[0]._hidden[0].cpu())
    np.testing.assert_allclose(*heads, atol=1e-3)
    assert decode.totals["fetches"] == 1
    assert_matches(tiny("qwen3_5"), decode.generate(tokens(70), greedy(12)))


def test_only_what_the_decode_side_lacks_is_sent(pair, tiny):
    prefill, decode = pair(tiny("qwen3_5"), page_size=16)
    spec, sent = decode._engine.cache.spec, []
    for prompt in (tokens(161), tokens(161) + tokens(40), tokens(161) + tokens(40)):
        decode.generate(prompt, greedy(1))
        sent.append(decode.totals["fetched_bytes"] - sum(sent))
    assert sent == [n * spec.kv_bytes_per_token + spec.state_bytes for n in (160, 40)] + [0]

    decode.peer = replace(decode.peer, max_local_tokens=10)
    results = decode.generate([tokens(161) + tokens(10), tokens(161) + tokens(11)], greedy())
    replies = decode.generate(tokens(90), SamplingParams(n=3, max_tokens=2, ignore_eos=True))
    assert decode.totals["fetches"] == 4 and len(replies[0].outputs) == 3
    decode.clear_cache()
    results += decode.generate(tokens(161), greedy())
    assert results[-1].num_cached_tokens == 160
    assert_matches(tiny("qwen3_5"), results)
    prefill.drained()


def test_a_pair_with_reuse_off_keeps_nothing(pair, tiny):
    prefill, decode = pair(tiny("qwen3_5"), prefix_cache=False)
    assert exercise(tiny("qwen3_5"), prefill, decode).num_cached_tokens == 0
    for stats in (prefill.drained(), decode.cache_stats()):
        assert stats["tiers"]["device"]["cached_bytes"] == 0


def through_relay(stack, decode, rank=0):
    ranks = list(decode.peer.ranks)
    relay = stack(Relay(ranks[rank]))
    ranks[rank] = relay.address
    decode.peer = replace(decode.peer, ranks=tuple(ranks))
    return relay


def test_sending_overlaps_the_prefill(pair, stack, tiny):
    prefill, decode = pair(tiny("qwen3_5"))
    relay, submit, overlapped = through_relay(stack, decode), prefill.engine.executor.submit, []
    relay.limit, relay.fault = 30_000, "stall"
    relay.resume.set()

    def last_chunk_waits(plan, masks):
        if plan.starts[0] >= 280:
            overlapped.append(relay.reached.wait(60))
        return submit(plan, masks)

    prefill.engine.executor.submit = last_chunk_waits
    assert_matches(tiny("qwen3_5"), decode.generate(tokens(300), greedy()))
    assert overlapped == [True] and decode.totals["fetches"] == 1


@each_transport
@pytest.mark.parametrize("fault", ["stall", "cut", "truncate"])
def test_a_broken_transfer_is_computed_locally_and_both_sides_drain(
    pair, stack, tiny, fault, transport
):
    timeout = dict(transfer_timeout=0.3 if fault == "stall" else 60)
    prefill, decode = pair(tiny("qwen3_5"), decode=timeout, transport=transport)
    relay = through_relay(stack, decode)
    # In the greeting, at the first batch, among the pages, and in the state.
    cases = [(2, 5), (70, 100)] + [(200, 80_000), (201, 215_000)] * (transport == "tcp")
    for length, relay.limit in cases:
        relay.fault = fault
        assert_matches(tiny("qwen3_5"), decode.generate([tokens(length), tokens(1)], greedy()))
        prefill.drained()
    stats = decode.cache_stats()
    assert stats["peers"] == dict(fetches=0, failed_fetches=len(cases), fetched_bytes=0)
    assert stats["tiers"]["device"]["active_bytes"] == 0


@pytest.mark.parametrize("ending", ["cancelled", "silent"])
def test_the_prefill_side_lets_go_of_a_prompt_that_nobody_collects(pair, stack, tiny, ending):
    timeout = dict(transfer_timeout=1 if ending == "silent" else 600)
    prefill, decode = pair(tiny("qwen3_5"), timeout, transfer_timeout=600)
    relay, engine = through_relay(stack, decode), decode._engine
    relay.limit, relay.fault = 5000, "stall"
    engine.add(Request(10**6, np.array(tokens(200), np.int32), 5, peer=decode.peer))
    engine.step()
    assert relay.reached.wait(60)
    if ending == "cancelled":
        assert prefill.call(lambda own: own.clear_cache())["transfers"]
        engine.abort(10**6)
        eventually(lambda: engine.step() or not engine.busy)
        assert engine.cache_stats()["tiers"]["device"]["active_bytes"] == 0
    prefill.drained()


def test_decode_waits_for_both_of_two_uneven_stages(pair, stack, tiny):
    prefill, decode = pair(tiny("qwen3_5"), dict(pp_partition=[3, 1]))
    exercise(tiny("qwen3_5"), prefill, decode)
    relay, results = through_relay(stack, decode, rank=1), []
    relay.limit, relay.fault = 2000, "stall"
    asking = threading.Thread(target=lambda: results.extend(decode.generate(tokens(150), greedy())))
    asking.start()
    assert relay.reached.wait(60)
    eventually(lambda: not prefill.call(lambda own: own.cache_stats()["running_requests"]))
    asking.join(0.3)
    assert asking.is_alive() and not decode._engine.scheduler.num_running
    relay.resume.set()
    asking.join()
    assert_matches(tiny("qwen3_5"), results)
    assert not decode.totals["failed_fetches"]


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (dict(seed=1), "its model is"),
        pytest.param(
            dict(kv_dtype="fp8"),
            "its kv_dtype is float8_e4m3fn, and the decode worker's is float32",
            marks=pytest.mark.needs_fp8,
        ),
        (dict(state_dtype="bfloat16"), "its state_dtype is bfloat16"),
        (dict(peer_key="other"), "different keys"),
        (dict(peer_key=None), "different keys"),
        (dict(max_seq_len=20), "maximum context length is 20"),
    ],
    ids=str,
)
def test_a_peer_that_differs_is_refused_on_contact(stack, tiny, caplog, given, cause):
    given = dict(peer_key="shared") | given
    prefill = stack(PrefillWorker(tiny("qwen3_5", seed=given.pop("seed", 0)), **given))
    decode = stack(DecodeWorker(tiny("qwen3_5", seed=0), prefill.peer, peer_key="shared"))
    assert_matches(tiny("qwen3_5", seed=0), decode.generate(tokens(30), greedy()))
    assert cause in caplog.text and prefill.drained()["prompt_tokens"]["new_text"] == 0


def test_strangers_and_other_versions_do_not_disturb_a_prefill_worker(pair, tiny):
    prefill, decode = pair(tiny("qwen3_5"), peer_key="shared")
    frames = [(1, 2**31, b""), (2, 1, b"\xc0"), (1, 4, b"\x80\x04N.")]
    said = [struct.pack("<6sHI", b"plait\1", *frame[:2]) + frame[2] for frame in frames]
    for address in (prefill.peer.scheduler, *prefill.peer.ranks):
        for data in [b"GET / HTTP/1.1\r\n\r\n", *said]:
            with (
                socket.create_connection(address, 60) as stranger,
                stranger.makefile("rb") as answer,
            ):
                stranger.sendall(data)
                assert b"Challenge" in answer.read1() and not _rest(answer)
    assert_matches(tiny("qwen3_5"), decode.generate(tokens(30), greedy()))
    assert decode.totals["fetches"] == 1


def _rest(answer):
    try:
        return answer.read()
    except ConnectionResetError:
        return b""


def test_images_go_with_the_order_and_only_once(pair, seeing):
    prefill, decode = pair(seeing())
    first = [asked("See ", picture(90, 41), picture(100, 100, 1))]
    later = [*first, {"role": "assistant", "content": "Yes."}, asked(picture(70, 70, 2), "And?")]
    for count, chat in enumerate((first, later), 1):
        assert_sees(seeing(), decode, [chat])
        assert (decode.totals["fetches"], decode.totals["failed_fetches"]) == (count, 0)
    # The order has only the newest image, and the prefill worker has forgotten the others.
    prefill.call(lambda engine: engine.clear_cache())
    last = [*later, {"role": "assistant", "content": "No."}, asked(picture(60, 60, 3))]
    assert assert_sees(seeing(), decode, [last])[0].num_cached_tokens > 250
    assert decode.totals["failed_fetches"] == 1
    prefill.drained()
