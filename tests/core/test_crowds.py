"""Crowds of requests on a simulated clock, with the default limits and the 9B model's sizes."""

import itertools

import numpy as np
import pytest

from plait.cache import CacheArray, CacheManager, CacheSpec, Kind
from plait.engine.engine import Engine
from plait.scheduler.limits import Limits
from plait.scheduler.plan import StepResult
from plait.scheduler.request import Request
from plait.scheduler.scheduler import Scheduler

KV = CacheArray("kv", Kind.PAGE, (16384,), "bfloat16")
STATE = CacheArray("state", Kind.STATE, (49 << 18,), "float32")


class Timed(Engine):
    """Is its own executor: a step only moves the clock."""

    pair_cost = 0.0

    def __init__(self, arrays=(KV, STATE), gib=44, rows=256, tokens=8192, wait=120, costs=None):
        self.now, self.ids, self.first, self.sent, self.reuse = 0.0, itertools.count(), {}, {}, {}
        self.prefilled, self.plans = 0, []
        self.step_cost, self.token_cost = costs or (0.02, 4e-5)
        cache = CacheManager(CacheSpec(arrays), int(gib * 2**30), 2 << 20)
        limits = Limits(rows, tokens, 262144, None, 1, wait, 0.075)
        super().__init__(Scheduler(cache, limits, None, lambda: self.now), self, 1)

    def submit(self, plan, masks):
        self.prefilled += len(plan.tokens)
        self.plans.append(plan)
        counts, starts = plan.counts[plan.num_decodes :], plan.starts[plan.num_decodes :]
        deep = float(counts @ (starts + counts / 2)) * self.pair_cost
        self.now += self.step_cost + len(plan.tokens) * self.token_cost + deep
        return lambda: StepResult(np.full(len(plan.sampled), 3, np.int32))

    def apply(self, ops):
        pass

    def send(self, length, max_tokens=2, before=(), **fields):
        key = next(self.ids)
        prompt = np.array([*before, *[1000 + key] * length], np.int32)
        self.add(Request(key, prompt, max_tokens, **fields))
        self.sent[key] = self.now
        return key

    def run(self, seconds, until=lambda: False):
        end = self.now + seconds
        while self.now < end and not until():
            progress = self.step()
            self.now += 0 if progress else 0.002
            for key, reuse in progress.reuse.items() if progress else ():
                self.first[key], self.reuse[key] = self.now, reuse

    def wait_of(self, key, most=400):
        self.run(most, lambda: key in self.first)
        return self.first.get(key, self.now) - self.sent[key]


@pytest.mark.parametrize(("loops", "tenant"), [(65, ""), (72, ""), (128, "bob"), (256, "bob")])
def test_more_looping_chats_than_rows_do_not_hold_the_batch(loops, tenant):
    engine = Timed(rows=64, gib=200)
    for _ in range(loops):
        engine.send(20, None)
    engine.run(20)
    before = engine.scheduler.preemptions
    waited = engine.wait_of(engine.send(20, tenant=tenant))
    assert waited < 5, f"after {engine.scheduler.preemptions - before} pauses"


def test_a_reply_that_outgrew_the_budget_does_not_block_everyone():
    engine = Timed(gib=4)
    for _ in range(2):
        engine.send(63000, None)
    engine.run(600, lambda: engine.scheduler.preemptions)
    short = engine.send(20, tenant="bob")
    engine.run(1)
    device = engine.cache.usage()["device"]
    share = device["active_bytes"] / device["budget_bytes"]
    assert share < 0.6 and engine.wait_of(short) < 2


@pytest.mark.parametrize("priority", [0, -1])
def test_a_priority_does_not_hold_up_another_key(priority):
    engine = Timed()
    for _ in range(40):
        engine.send(128000, tenant="ann", priority=priority)
    engine.run(0.1)
    assert engine.wait_of(engine.send(200, tenant="bob")) < 1


@pytest.mark.parametrize("shared", [0, 64])
def test_without_state_a_short_prompt_does_not_wait_for_a_long_one_to_save_a_block(shared):
    engine = Timed(arrays=(KV,), rows=64, tokens=1024, costs=(0.02, 1e-3))
    engine.send(30000, before=[5] * shared)
    engine.run(0.1)
    assert engine.wait_of(engine.send(20, before=[5] * shared)) < 3


@pytest.mark.parametrize("token_seconds", [0.001, 0.002])
def test_a_short_prompt_passes_a_long_one_on_a_slow_machine(token_seconds):
    engine = Timed(rows=64, tokens=1024, costs=(0.02, token_seconds))
    engine.send(200, None)
    engine.run(2)
    engine.send(30000)
    engine.run(1)
    assert engine.wait_of(engine.send(20)) < 3


def test_traffic_that_never_returns_fills_the_batch_as_in_arrival_order():
    running = {}
    for wait in (0, 120):
        engine = Timed(gib=4, wait=wait)
        for _ in range(40):
            engine.send(2200, 1000)
        engine.run(10)
        running[wait] = engine.scheduler.num_running
    assert running[120] >= running[0] - 1, running


def test_a_catch_up_holds_nobody_up():
    engine = Timed(rows=64, tokens=1024, costs=(0.02, 1e-3))
    key = engine.send(100, None)
    engine.run(999, lambda: engine.scheduler.generated_tokens > 3000)
    engine.cut_short(key, 3090)
    engine.run(0.1)
    assert engine.scheduler.num_running == 1 and engine.wait_of(engine.send(20)) < 0.1


@pytest.mark.parametrize("arrays", [(KV, STATE), (KV,)], ids=["hybrid", "attention"])
def test_a_pause_is_no_place_to_match_another_reply(arrays):
    engine = Timed(arrays, rows=1)
    engine.send(70, None)
    for _ in range(4):
        engine.run(0.07)
        engine.wait_of(engine.send(5, 1, priority=-1))
    text = np.array([1000] * 70 + [3] * 40, np.int32)
    assert {engine.cache.match(text[:end]) for end in range(71, 110)} == {69}
    engine.run(1)
    assert engine.scheduler.preemptions == 4 and engine.prefilled == 70 + 4 * (5 + 1)


@pytest.mark.parametrize("arrays", [(KV, STATE), (KV,)], ids=["hybrid", "attention"])
def test_totals_do_not_show_a_hit_on_a_planted_guess(arrays):
    engine, known, secret, read = Timed(arrays), [50] * 70, [4, 7, 1, 9, 0, 2, 8, 6], []
    for _, digit in itertools.product(secret, range(10)):
        engine.wait_of(engine.send(1, 1, before=[*known, *read, digit]))
        before = engine.cache_stats()["prompt_tokens"]["device"]
        engine.wait_of(engine.send(30, 1, before=known + secret))
        if engine.cache_stats()["prompt_tokens"]["device"] - before > len(known + read):
            read.append(digit)
    assert not read and engine.cache.totals.cached > engine.cache.totals_in_blocks.cached


def test_a_step_costs_no_more_behind_a_longer_queue():
    tried = []
    for count in (1000, 4000):
        engine = Timed()
        for _ in range(count):
            engine.send(600, 1)
        calls, ahead = [], engine.scheduler.policy.tokens_ahead
        engine.scheduler.policy.tokens_ahead = lambda *a, c=calls, f=ahead: c.append(0) or f(*a)
        engine.step()
        tried.append(len(calls))
    assert tried[1] < 2 * tried[0]


def test_within_a_key_the_lowest_priority_is_computed_first():
    engine = Timed()
    late, soon = (engine.send(length, priority=own) for length, own in ((20000, 1), (40000, 0)))
    engine.run(9)
    assert engine.first[soon] < engine.first[late]


def test_the_key_with_the_most_rows_gives_one_up():
    engine = Timed(rows=4)
    for tenant in ("bob", "ann", "ann", "ann"):
        engine.send(20, None, tenant=tenant)
        engine.run(0.1)
    engine.wait_of(engine.send(20, None, tenant="cat"))
    assert [one.request.tenant for one in engine.scheduler._waiting] == ["ann"]


def test_a_long_queue_of_one_key_is_not_all_started_by_pausing():
    engine = Timed(rows=4)
    for _ in range(40):
        engine.send(20, None)
    engine.run(30)
    assert len(engine.first) == 8


def test_the_highest_priority_is_paused_when_replies_outgrow_the_budget():
    engine = Timed(gib=1)
    first = engine.send(13000, None, priority=1)
    engine.wait_of(first)
    engine.wait_of(engine.send(13000, None))
    engine.run(600, lambda: engine.scheduler.preemptions)
    assert [one.request.id for one in engine.scheduler._waiting] == [first]


def test_chunks_shrink_as_attention_takes_longer():
    engine = Timed()
    engine.pair_cost = 1e-9
    engine.send(20, None)
    engine.run(1)
    engine.wait_of(engine.send(100000))
    sizes = [len(plan.tokens) for plan in engine.plans if len(plan.tokens) > 20]
    assert sizes[5] > 2.5 * sizes[-2]


def test_a_step_that_is_cut_short_for_time_has_whole_tiles():
    engine = Timed()
    for _ in range(3):
        engine.wait_of(engine.send(100, None))
    engine.run(1)
    first = len(engine.plans)
    engine.wait_of(engine.send(20_000))
    sizes = [int(plan.counts.sum()) for plan in engine.plans[first:-1]]
    assert len(sizes) > 8 and {size % 256 for size in sizes if size > 768} == {0}


def test_a_submission_that_blocks_until_the_step_before_has_ended_skews_no_chunk():
    class Overlapped(Timed):
        ends_at = 0.0

        def submit(self, plan, masks):
            queued_at = self.now + 0.02
            if len(self.plans) % 3 == 0:
                queued_at = max(queued_at, self.ends_at)
            self.now = max(queued_at, self.ends_at)
            result = super().submit(plan, masks)
            self.ends_at = end = self.now
            self.now = queued_at

            def wait():
                self.now = max(self.now, end)
                return result()

            return wait

    engine = Overlapped()
    engine._depth = 2
    engine.wait_of(engine.send(100, None))
    engine.run(1)
    engine.wait_of(engine.send(100_000))
    longest = max(len(plan.tokens) for plan in engine.plans[-40:])
    assert 0.05 < engine.step_cost + longest * engine.token_cost <= 0.08
