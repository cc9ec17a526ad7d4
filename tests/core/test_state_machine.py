"""Hypothesis drives the real cache and scheduler; the executor checks every slot that is read."""

import itertools

import numpy as np
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from plait.errors import RequestError
from plait.scheduler.request import Request, Sampling
from support.hash_executor import KV, STATE, VOCAB, HashedEngine

TOKEN = st.integers(0, VOCAB - 1)


class Serving(RuleBasedStateMachine):
    @initialize(
        arrays=st.sampled_from([(KV, STATE), (KV, STATE), (KV,), (STATE,), ()]),
        chunks=st.sampled_from([8, 14, 20, 32, 64]),
        rows=st.integers(1, 6),
        batch_tokens=st.sampled_from([1, 3, 8, 21, 200]),
        depth=st.integers(1, 3),
    )
    def start(self, **settings):
        self.engine = HashedEngine(**settings)
        self.ids, self.prompts = itertools.count(), {}

    @rule(
        data=st.data(),
        new=st.tuples(st.integers(0, 40), st.integers(0, 3)),
        cut=st.none() | st.integers(0, 60),
        copies=st.integers(1, 3),
        max_tokens=st.integers(1, 30),
        stop_ids=st.lists(TOKEN, max_size=1),
        salt=st.sampled_from(["", "", "", "tenant"]),
    )
    def add(self, data, new, cut, copies, max_tokens, stop_ids, salt):
        """Continue, repeat or branch from an earlier conversation."""
        earlier = [prompt + self.engine.replies[key] for key, prompt in self.prompts.items()]
        prefix = data.draw(st.sampled_from([*earlier[::-1], []]))[:cut]
        prompt = prefix + np.random.default_rng(new).integers(VOCAB, size=new[0]).tolist() or [0]
        for request_id in itertools.islice(self.ids, copies):
            sampling = Sampling(stop_ids=tuple(stop_ids))
            request = Request(request_id, np.array(prompt, np.int32), max_tokens, sampling, salt)
            try:
                self.engine.add(request)
                self.prompts[request_id] = prompt
            except RequestError:
                cache = self.engine.cache
                assert cache.bytes_for(len(prompt) + max_tokens - 1) > cache.memory.budget_bytes

    @rule(count=st.integers(1, 25))
    def step(self, count):
        for _ in range(count):
            self.engine.step()
            self.engine.cache.check()

    @precondition(lambda self: self.engine.open)
    @rule(data=st.data())
    def abort(self, data):
        self.engine.abort(data.draw(st.sampled_from(sorted(self.engine.open))))

    @rule()
    def clear(self):
        assert self.engine.clear_cache()["tiers"]["device"]["cached_bytes"] == 0

    @invariant()
    def consistent(self):
        self.engine.cache.check()

    def teardown(self):
        if hasattr(self, "engine"):
            self.engine.finish()
            self.engine.clear_cache()
            assert self.engine.cache.memory.used_bytes == 0


TestServing = Serving.TestCase
TestServing.settings = settings(max_examples=250, stateful_step_count=40)
