"""How much is drafted, on a simulated clock. Nothing tells the scheduler what steps cost."""

import numpy as np
import pytest

from plait.cache import CacheManager, CacheSpec
from plait.engine.engine import Engine
from plait.scheduler.limits import Limits
from plait.scheduler.plan import StepResult
from plait.scheduler.request import Request
from plait.scheduler.scheduler import Scheduler
from plait.scheduler.speculation import Speculation
from support.hash_executor import KV


class Drafting(Engine):
    """Is its own executor. Each request accepts a draft with the chance that it was given."""

    def __init__(self, chances, seconds, drafts=True):
        """`seconds` is a step's time, from its drafts and its context."""
        self.now, self.chances, self.seconds, self.plans = 0.0, chances, seconds, []
        self.rng = np.random.default_rng(0)
        speculation = Speculation(3, lambda *_: None, True, 0.23, 1 / 400) if drafts else None
        cache, limits = CacheManager(CacheSpec((KV,)), 1 << 26, 1 << 16), Limits(64, 8192, 1 << 20)
        super().__init__(Scheduler(cache, limits, speculation, lambda: self.now), self, 2)
        for key in range(len(chances)):
            self.add(Request(key, np.full(10, key, np.int32), None))

    def submit(self, plan, masks):
        self.plans.append(plan)
        draws = plan.draws
        accepts = (
            self.rng.random((len(draws), 3)) < np.take(self.chances, plan.request_ids)[:, None]
        )
        kept = np.minimum(accepts.cumprod(1).sum(1) + 1, draws) if plan.width > 1 else None
        noise = self.rng.uniform(0.95, 1.05) * (5 if self.rng.random() < 0.01 else 1)

        def result():
            self.now += self.seconds(int(draws.sum()) - len(draws)) * noise
            return StepResult(np.zeros(draws.sum(), np.int32), kept=kept)

        return result

    def apply(self, ops):
        pass

    def rate(self, steps=600):
        began, before = self.now, self.scheduler.generated_tokens
        for _ in range(steps):
            self.step()
        return (self.scheduler.generated_tokens - before) / (self.now - began)


def costing(any_drafts, each_draft):
    return lambda drafts: 1 + any_drafts * bool(drafts) + each_draft * drafts


@pytest.mark.parametrize(
    ("chance", "seconds", "least"),
    [
        (0.9, costing(0.2, 0.005), 2.3),
        # The first guess at the cost is far too low in these two, and too high in the last.
        (0.7, costing(3, 0), 0.95),
        (0.6, costing(0.1, 0.06), 0.95),
        (0.0, costing(0.3, 0.005), 0.98),
        (0.2, costing(0.02, 0), 1.15),
    ],
)
def test_drafts_gain_where_they_can_and_never_lose_much(chance, seconds, least):
    drafting, plain = (Drafting([chance] * 8, seconds, drafts) for drafts in (True, False))
    drafting.rate(150)
    assert drafting.rate() > least * plain.rate()


def test_rows_that_accept_get_the_drafts():
    engine = Drafting([0.95] * 4 + [0.05] * 12, costing(0.1, 0.02))
    engine.rate(300)
    counts = np.mean([plan.counts for plan in engine.plans[-100:]], axis=0)
    assert counts[:4].min() > 3.5 and counts[4:].max() < 2


def test_drafting_comes_back_when_acceptance_does():
    engine = Drafting([0.0] * 2, costing(0.3, 0.005))
    slow = engine.rate(300)
    engine.chances = [0.9] * 2
    engine.rate(100)
    assert engine.rate(300) > 2 * slow
