"""Engines with several ranks."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch.distributed as dist

from plait import LLM
from plait.build import _own_vocabulary, _start_caches
from plait.compat.options import read_options
from plait.config.checkpoint import Checkpoint
from plait.runtime.communicators import make_communicators
from plait.runtime.design import design_engine
from plait.runtime.loading import DeviceInfo, start_executor
from plait.scheduler.request import Request, Sampling
from support.engines import SMALL_ENGINE, draft_at_any_cost

# One GPU is enough, since ranks may share it over gloo.
RANKED = SMALL_ENGINE | dict(collectives="gloo")


class RankedLLM(LLM):
    """Real processes. Checks each group's cache before every step, and keeps its plans."""

    def __init__(self, model, **options):
        super().__init__(model, **RANKED | options)
        self.engines = self._engine.engines
        self.plans, self.most_in_flight = [[] for _ in self.engines], 0
        for engine, plans in zip(self.engines, self.plans, strict=True):
            engine.executor.submit = self._watched(engine, plans)

    def always_draft(self, find_copy=None):
        for engine in self.engines:
            has_head = engine.scheduler.draft_policy.speculation.has_head
            draft_at_any_cost(engine, None if has_head else find_copy)

    def _watched(self, engine, plans):
        submit = engine.executor.submit

        def watch(plan, masks=None):
            engine.cache.check()
            plans.append(plan)
            self.most_in_flight = max(self.most_in_flight, len(engine._in_flight) + 1)
            return submit(plan, masks)

        return watch


def logprobs_in_threads(model, prompt, count, tp, **sampling):
    """A thread and an engine for each rank: far quicker to start than processes."""
    store, checkpoint = dist.HashStore(), Checkpoint.open(model)
    options = read_options(RANKED | dict(tp=tp, device="cpu", max_batch_tokens=50))

    def rank(number):
        design = design_engine(checkpoint, options)
        device_info, parallel = DeviceInfo.here(design, tp), design.settings.parallel
        domains = design.domains(device_info.total_bytes, device_info.granularity_bytes)
        comms = make_communicators(
            store, parallel, parallel.places[number], "gloo", "127.0.0.1", False
        )
        executor = start_executor(checkpoint, options, design, device_info, domains, number, comms)
        common = options, design, domains, device_info.granularity_bytes
        (engine,), _ = _start_caches([executor], [[[]]], _own_vocabulary(checkpoint), *common)
        engine.add(Request(0, np.array(prompt, np.int32), count, Sampling(logprobs=0, **sampling)))
        steps = []
        while engine.busy:
            steps += filter(lambda step: step and len(step.tokens), [engine.step()])
        engine.close()
        return [(int(step.tokens[0]), float(step.logprobs.chosen[0])) for step in steps]

    with ThreadPoolExecutor(tp) as threads:
        return list(threads.map(rank, range(tp)))
