import itertools
import subprocess
import sys

import numpy as np
import pytest

from plait.cache import CacheArray, CacheManager, CacheSpec, Copy, Kind, Policy
from plait.cache.boundaries import Boundaries
from plait.cache.memory import choose_chunk_bytes
from plait.scheduler.request import Request, Sampling
from support.hash_executor import KV, STATE, HashedEngine

IDS = itertools.count()
both_kinds = pytest.mark.parametrize("arrays", [(KV, STATE), (KV,)], ids=["hybrid", "attention"])


def text(length, seed=0):
    """Texts of different seeds differ from their first token on."""
    return [1000 + seed, *np.random.default_rng(seed).integers(50, size=length - 1).tolist()]


def send(engine, prompt, max_tokens=3, stop_ids=(), salt="", **more):
    sampling = Sampling(stop_ids=stop_ids)
    request = Request(next(IDS), np.array(prompt, np.int32), max_tokens, sampling, salt, **more)
    engine.add(request)
    return request.id


def hit(engine, prompt, **how):
    request_id = send(engine, prompt, **how)
    engine.finish()
    return engine.hits[request_id]


@both_kinds
def test_a_cold_prefix_that_arrives_together_is_computed_once(arrays):
    engine = HashedEngine(arrays)
    for seed in range(1, 9):
        send(engine, text(301) + text(10, seed))
    engine.finish()
    assert engine.executor.prefilled == 256 + 8 * (45 + 10)


@both_kinds
def test_prefixes_shared_at_two_depths_are_each_computed_once(arrays):
    engine = HashedEngine(arrays)
    for seed in range(6):
        send(engine, text(128) + text(64, 1 + seed % 2) + text(10, 10 + seed))
    engine.finish()
    assert engine.executor.prefilled == 128 + 2 * 64 + 6 * 10


def test_a_latecomer_gets_a_snapshot_from_a_prefill_in_progress():
    engine = HashedEngine()
    send(engine, text(301) + text(10, 1))
    engine.step()
    assert hit(engine, text(301) + text(10, 2)) == 256


@pytest.mark.parametrize(("may_go_on", "again"), [(False, 64), (True, 0)])
def test_followers_go_on_when_their_leader_is_aborted(may_go_on, again):
    engine = HashedEngine(batch_tokens=80)
    leader, *_ = (send(engine, text(64) + text(10, seed)) for seed in range(1, 4))
    engine.step()
    engine.scheduler.abort(leader, may_go_on=may_go_on)
    del engine.open[leader]
    engine.finish()
    assert engine.executor.prefilled == 74 + again + 2 * 10


def test_a_waiting_follower_does_not_hold_up_others():
    engine = HashedEngine(batch_tokens=512, depth=1)
    leader, _, other = (send(engine, text(100, seed)) for seed in (0, 0, 1))
    assert engine.step().request_ids.tolist() == [leader, other]


def test_a_fork_that_was_seen_gets_a_snapshot():
    engine = HashedEngine()
    assert [hit(engine, text(101) + text(30, seed)) for seed in (1, 2, 3)] == [0, 0, 64]


@pytest.mark.parametrize("depth", [1, 2, 3])
@pytest.mark.parametrize("stop_ids", [(), (3,)], ids=["length", "stop"])
def test_the_next_turn_reuses_all_but_the_last_token(depth, stop_ids):
    engine, history = HashedEngine(depth=depth), []
    for turn in range(4):
        request_id = send(engine, history + text(21, turn), max_tokens=30, stop_ids=stop_ids)
        engine.finish()
        assert engine.hits[request_id] == max(0, len(history) - 1)
        history += text(21, turn) + engine.replies[request_id]


@both_kinds
def test_salts_separate_tenants(arrays):
    engine = HashedEngine(arrays)
    together = [send(engine, text(60), salt=salt) for salt in ("a", "b")]
    engine.finish()
    assert [engine.hits[request_id] for request_id in together] == [0, 0]
    assert [hit(engine, text(60), salt=salt) for salt in ("", "a", "b")] == [0, 59, 59]


def test_a_conversation_holds_each_page_once():
    engine, history = HashedEngine(), []
    for turn in range(5):
        request_id = send(engine, history + text(7, turn))
        engine.finish()
        history += text(7, turn) + engine.replies[request_id]
    assert engine.cache.tiers.memory.pages.num_used == engine.cache.spec.pages_for(len(history) - 1)


def test_a_burst_with_every_state_taken_skips_snapshots_and_waits():
    engine = HashedEngine(chunks=12)
    for seed in range(30):
        send(engine, text(5, seed), max_tokens=3)
    engine.step()
    assert engine.scheduler.num_waiting > 20
    engine.finish()
    assert len(engine.hits) == 30


def leased(cache, length, seed=0):
    tokens = np.array(text(length, seed), np.int32)
    lease = cache.open(tokens)
    return lease if cache.acquire(lease, tokens) else None


def test_a_refused_lease_changes_nothing():
    engine = HashedEngine(chunks=30)
    hit(engine, text(20))
    cache, before = engine.cache, engine.cache.usage()
    assert leased(cache, 4000) is None
    assert cache.usage() == before
    lease = leased(cache, 4)
    before = cache.usage()
    assert not cache.extend(lease, 4000)
    assert cache.usage() == before


@both_kinds
def test_a_prompt_that_was_abandoned_midway_gets_further_next_time(arrays):
    engine = HashedEngine(arrays)
    request_id = send(engine, text(300))
    engine.step(), engine.step()
    engine.abort(request_id)
    assert hit(engine, text(300)) == 128


@both_kinds
def test_so_does_a_chat_on_every_try_though_none_resumes_inside_a_block(arrays):
    engine, hits = HashedEngine(arrays, batch_tokens=50), []
    for seed in range(6):
        prompt, chat = text(900) + text(10, seed), Boundaries(open_from=909)
        hits.append(engine.cache.match(np.array(prompt, np.int32), "", chat))
        request_id = send(engine, prompt, boundaries=chat)
        engine.step(), engine.step()
        engine.abort(request_id)
        engine.finish()
    assert hits == [tries * (128 if STATE in arrays else 64) for tries in range(6)]


@pytest.mark.parametrize(("length", "export"), [(120, 0), (100, 0), (120, 7)])
def test_a_chat_that_is_aborted_near_its_end_hits_as_a_whole(length, export):
    engine, chat = HashedEngine(batch_tokens=50), Boundaries(open_from=length - 1)
    request_id = send(engine, text(length), boundaries=chat, export=export)
    engine.step(), engine.step()
    engine.hang_up(export) if export else engine.abort(request_id)
    engine.finish()
    assert hit(engine, text(length), boundaries=chat) == length - 1


def test_an_aborted_chat_s_last_tokens_wait_for_no_other_prompt():
    engine = HashedEngine(batch_tokens=50, chunks=4000, max_wait=120)
    how = dict(boundaries=Boundaries(open_from=899), priority=5)
    _, second = (send(engine, text(900, seed), **how) for seed in range(2))
    engine.step(), engine.step()
    send(engine, text(2000, 2))
    engine.step(), engine.step()
    engine.abort(second)
    short = send(engine, text(5, 3), 1)
    for _ in range(8):
        engine.step()
    assert engine.replies[short]


def test_a_catch_up_goes_on_only_for_a_chat_that_may_resume_at_its_end():
    for boundaries, is_kept in ((Boundaries(), True), (Boundaries(open_from=99), False)):
        engine, prompt = HashedEngine(), text(70)
        first = send(engine, prompt, 20)
        while len(engine.replies[first]) < 4:
            engine.step()
        known = prompt + engine.replies[first][:2]
        engine.scheduler.cut_short(first, 73)
        del engine.open[first]
        send(engine, known + text(28, 1), boundaries=boundaries)
        engine.finish()
        assert (engine.cache.match(np.array([*known, 0], np.int32)) == 72) == is_kept


def test_an_offset_from_the_end_opens_only_its_own_places_in_a_chat():
    engine = HashedEngine(policy=Policy(snapshot_offsets=(-8,)))
    hit(engine, text(100), boundaries=Boundaries(open_from=99))
    later = np.array(text(100)[:95] + text(60, 1), np.int32)
    found = [engine.cache.match(later, "", Boundaries(frozenset([at]), 154)) for at in (99, 120)]
    assert found == [92, 0]


def test_without_state_a_latecomer_waits_for_a_leader_that_is_past_the_fork():
    engine = HashedEngine((KV,), batch_tokens=512)
    send(engine, text(301) + text(10, 1))
    engine.step()
    assert hit(engine, text(301) + text(10, 2)) == 256


@both_kinds
@pytest.mark.parametrize("depth", [1, 2])
def test_the_turn_after_a_stop_string_reuses_all_but_the_last_token(arrays, depth):
    engine = HashedEngine(arrays, depth=depth)
    request_id = send(engine, text(20), max_tokens=50)
    while len(engine.replies[request_id]) < 9:
        engine.step()
    engine.scheduler.cut_short(request_id, 29)
    del engine.open[request_id]
    assert hit(engine, text(20) + engine.replies[request_id] + text(5, 1)) == 28


def test_a_stalled_disk_holds_up_neither_requests_nor_growth():
    engine = HashedEngine(chunks=400, disk_bytes=10**8)
    engine.executor.poll = lambda _: []
    for seed in range(60):
        send(engine, text(100, seed))
    for _ in range(2000):
        engine.step()
    assert not engine.open and engine.cache.tiers.num_transfers
    assert engine.resize_cache("device", 10**6)["tiers"]["device"]["budget_bytes"] == 10**6


def test_a_turn_that_needs_the_whole_budget_still_hits():
    engine = HashedEngine(chunks=30)
    longest = engine.scheduler.capacity.max_cached_len
    first = send(engine, text(longest - 6))
    engine.finish()
    assert hit(engine, text(longest - 6) + engine.replies[first]) == longest - 4


def test_scattered_slots_are_packed_to_make_room_for_the_other_kind():
    cache = HashedEngine(chunks=50).cache
    leases = [leased(cache, 4, seed) for seed in range(16)]
    for lease in leases[:-1]:
        cache.release(lease)
    cache.take_ops()
    assert cache.extend(leases[-1], cache.max_tokens(4096))
    copies = [op for op in cache.take_ops() if isinstance(op, Copy)]
    assert [(op.kind, len(op.sources)) for op in copies] == [(Kind.STATE, 1)]
    assert cache.tiers.memory.active_bytes > 0.98 * cache.budget_bytes


@pytest.mark.parametrize("budget_bytes", [256 << 20, 3 * 10**9, 60 << 30])
def test_one_long_request_can_use_nearly_the_whole_budget(budget_bytes):
    arrays = (
        CacheArray("kv", Kind.PAGE, (16384,), "bfloat16"),
        CacheArray("state", Kind.STATE, (12877824,), "float32"),
    )
    spec = CacheSpec(arrays)
    cache = CacheManager(spec, budget_bytes, choose_chunk_bytes(budget_bytes, 2 << 20))
    longest = cache.max_tokens(2**30)
    assert leased(cache, longest)
    assert longest * spec.kv_bytes_per_token + spec.state_bytes > 0.99 * budget_bytes


@pytest.mark.parametrize(
    ("modules", "barred"),
    [
        ("plait.cache", {"torch", "transformers", "msgspec", "yaml"}),
        ("plait.engine.engine, plait.sim.executor, plait.server.run", {"torch"}),
        ("plait.cli.main", {"torch", "transformers", "fastapi"}),
    ],
)
def test_the_core_stays_light(modules, barred):
    code = f"import sys, {modules}; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert not barred & set(loaded.stdout.split())
