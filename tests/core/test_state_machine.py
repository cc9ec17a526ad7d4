"""Hypothesis drives the real cache and scheduler; the executor checks every slot that is read."""

import itertools
from dataclasses import astuple, replace

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from plait.cache import Policy, Split
from plait.cache.boundaries import Boundaries
from plait.cache.lease import Pruning
from plait.cache.ops import Peer
from plait.errors import ConfigError, RequestError
from plait.scheduler.request import Request, Sampling
from support.hash_executor import CHUNK_BYTES, KV, PAGE, STATE, VOCAB, HashedEngine

TOKEN = st.integers(0, VOCAB - 1)
PEERS = [Peer("scripted", ("", 0), (), max_local_tokens) for max_local_tokens in (0, 6)]


class Serving(RuleBasedStateMachine):
    @initialize(
        arrays=st.sampled_from([(KV, STATE), (KV, STATE), (KV,), (STATE,), ()]),
        chunks=st.sampled_from([8, 14, 20, 32, 64]),
        rows=st.integers(1, 6),
        max_wait=st.sampled_from([0, 0.1, 2, 120]),
        step_seconds=st.sampled_from([0.012, 1.0]),
        match_tokens=st.sampled_from([PAGE, 2 * PAGE, 5 * PAGE, 64]),
        batch_tokens=st.sampled_from([1, 3, 8, 21, 200]),
        drafts=st.sampled_from([0, 0, 1, 3]),
        pruning=st.sampled_from([None, None, Pruning(6, 1), Pruning(20, 3)]),
        domains=st.sampled_from([1, 1, 2, 3]),
        split=st.sampled_from([None, None, None, Split(0.3, 1, elastic=False)]),
        depth=st.integers(1, 3),
        stages=st.sampled_from([1, 1, 2, 4]),
        role=st.sampled_from(["both", "prefill", "decode"]),
        reuse=st.sampled_from([True] * 7 + [False]),
        host_bytes=st.sampled_from([0, 3000, 50_000]),
        disk_bytes=st.sampled_from([None, 60_000, 10**7]),
        policy=st.sampled_from([Policy(), Policy("lru"), Policy("value", 7, (2, -3))]),
    )
    def start(self, role, **settings):
        if not settings["reuse"]:
            settings |= dict(host_bytes=0, disk_bytes=None)
        if settings["pruning"]:
            settings["batch_tokens"] = max(settings["batch_tokens"], settings["pruning"].window)
        # With more than one, each domain gets half, so that long requests spill.
        settings["chunks"] = settings["chunks"] * max(2, settings["domains"]) // 2
        self.settings, self.engine = settings, HashedEngine(**settings)
        self.engine.executor.late = True
        self.ids, self.prompts, self.role = itertools.count(), {}, role

    @rule(
        data=st.data(),
        new=st.tuples(st.integers(0, 40), st.integers(0, 3)),
        cut=st.none() | st.integers(0, 60),
        copies=st.integers(1, 3),
        max_tokens=st.integers(1, 30),
        stop_ids=st.lists(TOKEN, max_size=1),
        hints=st.lists(st.integers(10, 60), max_size=3),
        salt=st.sampled_from(["", "", "", "tenant"]),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
        peer=st.sampled_from([*PEERS, PEERS[0], None]),
        is_chat=st.booleans(),
    )
    def add(
        self, data, new, cut, copies, max_tokens, stop_ids, hints, salt, priority, peer, is_chat
    ):
        """Continue, repeat or branch from an earlier conversation."""
        earlier = [prompt + self.engine.replies[key] for key, prompt in self.prompts.items()]
        prefix = data.draw(st.sampled_from([*earlier[::-1], []]))[:cut]
        prompt = prefix + np.random.default_rng(new).integers(VOCAB, size=new[0]).tolist() or [0]
        group = len(self.prompts) if copies == 2 else None
        for request_id in itertools.islice(self.ids, copies):
            sampling = Sampling(stop_ids=tuple(stop_ids))
            request = Request(
                request_id, np.array(prompt, np.int32), max_tokens, sampling, salt, tuple(hints)
            )
            if is_chat:
                boundaries = Boundaries(frozenset([*hints, len(prefix) - 1]), len(prompt) - 1)
                request = replace(request, boundaries=boundaries)
            if self.role == "decode":
                request = replace(request, peer=peer)
            elif self.role == "prefill" and peer and len(prompt) > 1:
                request = replace(request, max_tokens=1, export=request_id + 1)
            try:
                self.engine.add(
                    replace(request, group=group, call=group, priority=priority, tenant=salt)
                )
                self.prompts[request_id] = prompt
            except RequestError:
                cache, computed = self.engine.cache, len(prompt) + request.max_tokens - 1
                computed += self.engine.scheduler.limits.extra_tokens(computed, PAGE)
                assert cache.bytes_for(computed) > cache.budget_bytes

    @rule(count=st.integers(1, 25))
    def step(self, count):
        for _ in range(count):
            self.engine.step()
            self.engine.cache.check()

    @rule(seconds=st.sampled_from([0.3, 1.5, 200]))
    def let_time_pass(self, seconds):
        self.engine.executor.now += seconds

    @precondition(lambda self: self.engine.open)
    @rule(data=st.data())
    def abort(self, data):
        self.engine.abort(data.draw(st.sampled_from(sorted(self.engine.open))))

    @precondition(lambda self: self.engine.open or self.engine.orders)
    @rule(data=st.data())
    def turn_to_nan(self, data):
        running = sorted([*self.engine.open, *self.engine.orders.values()])
        self.engine.executor.doomed.add(data.draw(st.sampled_from(running)))

    @precondition(lambda self: any(map(self.engine.replies.get, self.engine.open)))
    @rule(data=st.data())
    def meet_a_stop_string(self, data):
        engine = self.engine
        key = data.draw(st.sampled_from(sorted(filter(engine.replies.get, engine.open))))
        del engine.replies[key][data.draw(st.integers(1, len(engine.replies[key]))) :]
        engine.scheduler.cut_short(key, len(self.prompts[key] + engine.replies[key]))
        del engine.open[key]

    @precondition(lambda self: self.engine.executor.queued)
    @rule(count=st.integers(1, 6), fail=st.sampled_from([False, False, True]))
    def let_transfers_run(self, count, fail):
        self.engine.executor.run_transfers(count, fail)

    @precondition(lambda self: self.engine.executor.with_peers)
    @rule(count=st.integers(1, 4), fail=st.sampled_from([False, False, True]))
    def let_peers_answer(self, count, fail):
        self.engine.let_peers_answer(count, fail)

    @precondition(lambda self: self.engine.orders)
    @rule(data=st.data())
    def give_up_an_order(self, data):
        self.engine.hang_up(data.draw(st.sampled_from(sorted(self.engine.orders))))

    @rule(tier=st.sampled_from(["device", "device", "host", "disk"]), chunks=st.integers(0, 70))
    def resize(self, tier, chunks):
        size = chunks * CHUNK_BYTES * (10 if tier == "disk" else 1)
        before = self.engine.cache.usage()[tier]["budget_bytes"]
        try:
            self.engine.resize_cache(tier, size)
        except ConfigError:
            size = before
        usage = self.engine.cache.usage()[tier]
        assert usage["active_bytes"] + usage["cached_bytes"] <= usage["budget_bytes"] == size

    @precondition(lambda self: not self.engine.open)
    @rule()
    def push_everything_off_the_device(self):
        self.engine.finish()
        self.engine.cache.tiers.device.clear()

    @precondition(lambda self: self.settings["disk_bytes"])
    @rule(clean=st.booleans())
    def restart(self, clean):
        old = self.engine
        if clean:
            old.close()
        self.engine = HashedEngine(**self.settings)
        self.engine.replies, self.engine.executor.late = old.replies, True
        self.engine.executor.stores["disk"] = old.executor.stores["disk"]
        self.engine.executor.records = old.executor.records
        self.engine.cache.restore(list(old.executor.records.values()))

    @rule()
    def clear(self):
        assert {tier["cached_bytes"] for tier in self.engine.clear_cache()["tiers"].values()} == {0}

    @invariant()
    def consistent(self):
        self.engine.cache.check()
        for key, reuse in self.engine.reuse.items():
            assert min(astuple(reuse)) >= 0 and reuse.total == len(self.prompts[key])

    def teardown(self):
        if hasattr(self, "engine"):
            self.engine.finish()
            assert self.settings["reuse"] or self.engine.cache.tiers.memory.used_bytes == 0
            self.engine.clear_cache()
            assert self.engine.cache.tiers.memory.used_bytes == 0
            assert not self.engine.executor.stores["host"] and not self.engine.executor.with_peers
            assert not self.engine.cache._tracker.rates.claims.any()


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=300, stateful_step_count=50)


def test_a_pause_restored_from_the_host_leaves_nothing_there():
    sizes = dict(chunks=8, rows=2, batch_tokens=3, depth=1, stages=2, match_tokens=PAGE)
    engine = HashedEngine(max_wait=0.1, step_seconds=0.012, **sizes)
    engine.executor.late = True
    for key in range(2):
        engine.add(Request(key, np.array([0], np.int32), 13, group=0, call=0))
    engine.resize("host", 8 * CHUNK_BYTES)
    engine.finish()
    engine.clear_cache()
    assert engine.scheduler.preemptions and not engine.executor.stores["host"]
