"""Long contexts without the minutes that computing them takes. Only for random weights."""

from contextlib import contextmanager
from dataclasses import replace
from itertools import product

import numpy as np
import torch

from plait.cache.spec import Kind


@contextmanager
def random_contexts(built):
    """Each chunk of prompt fills its own pages and states with noise, and runs only its last token.

    The scheduler learns nothing from the times of such steps.
    """
    executor, scheduler = built.executor, built.engine.scheduler
    submit, arena = executor.submit, executor.arena

    def fill(kind, slots):
        slots = torch.as_tensor(slots, device=arena.device).long()
        # The cache may have left little memory free.
        parts = slots.split(256 if kind is Kind.PAGE else 16)
        for array, part in product(arena.spec.offsets(kind) if len(slots) else (), parts):
            pool = arena.arrays[array.name]
            noise = torch.randn(len(part), *pool.shape[1:], device=arena.device) / 4
            # torch cannot index FP8.
            pool.view(torch.uint8)[part] = noise.to(pool.dtype).view(torch.uint8)

    def filled(plan, masks=None):
        prefills = np.arange(len(plan.rows)) >= plan.num_decodes
        executor.apply(plan.ops)
        fill(Kind.PAGE, plan.table_updates[2])
        fill(Kind.STATE, np.concatenate([plan.targets[prefills], plan.snapshots[2]]))
        skipped = (plan.counts - 1) * prefills
        short = replace(
            plan,
            ops=[],
            starts=plan.starts + skipped,
            counts=plan.counts - skipped,
            tokens=plan.tokens[plan.counts[prefills].cumsum() - 1],
            sources=plan.targets,
            snapshots=plan.snapshots[:, :0],
        )
        return submit(short, masks)

    executor.submit, scheduler.learn_time = filled, lambda *_: None
    try:
        yield
    finally:
        del executor.submit, scheduler.learn_time
