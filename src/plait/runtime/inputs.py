"""Turns a plan into the arrays that a `Pass` reads."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.kernels.planning import Splitting, plan_decodes, plan_layout
from plait.runtime.domain_streams import DomainStreams
from plait.runtime.images import axis_offsets
from plait.runtime.shapes import Shape
from plait.scheduler.plan import Plan
from plait.sizes import ramps

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Inputs:
    """In a padded step, the arrays' names and sizes depend only on the shape."""

    padding_row: int
    splitting: Splitting
    width: int
    """Of a plan with drafts."""
    max_draws: int
    domain_streams: DomainStreams | None = None
    ahead_until: int = 0
    """If a head drafts after the step, as in a pipeline: the length at which it must stop."""

    def forks(self, plan: Plan) -> bool:
        if self.domain_streams is None or plan.domains is None:
            return False
        decodes = slice(plan.num_decodes)
        lengths = plan.starts[decodes] - plan.dropped[decodes] + 1
        return self.domain_streams.pays(lengths, plan.domains[decodes])

    def blank(self, shape: Shape) -> Arrays:
        return self.padded(replace(Plan.empty(), width=self.width if shape.width > 1 else 1), shape)

    def padded(self, plan: Plan, shape: Shape) -> Arrays:
        arrays = self._of(shape.padded(plan, self.padding_row), shape.decodes, shape.fork)
        for name, length in shape.lengths(self.max_draws).items():
            own, arrays[name] = arrays[name], np.zeros((length, *arrays[name].shape[1:]), np.int32)
            arrays[name][: len(own)] = own
        return arrays

    def of(self, plan: Plan) -> Arrays:
        return self._of(plan, plan.num_decodes, self.forks(plan))

    def _of(self, plan: Plan, num_drafting: int, fork: bool) -> Arrays:
        stepped, stored = plan.num_decodes, plan.starts - plan.dropped
        splitting, wide = self.splitting, plan.width > 1
        if fork and self.domain_streams:
            domains = np.zeros(stepped, np.int32) if plan.domains is None else plan.domains
            splitting = self.domain_streams.splitting(domains[:stepped])
        arrays = plan_layout(
            plan.rows, stored, plan.counts, plan.snapshots, stepped, splitting, wide
        )
        arrays["rotations_at"] = arrays["positions"] + (plan.dropped + plan.shifts).repeat(
            plan.counts
        )
        arrays |= {"sources": plan.sources, "targets": plan.targets}
        arrays |= {"sequence_rows": plan.rows, "starts": plan.starts[:stepped]}
        if wide:
            counts = plan.counts[:stepped]
            arrays["owners"] = np.arange(stepped).repeat(counts)
            arrays["guessed_at"] = arrays["owners"] * plan.width + ramps(counts) % plan.width
            arrays |= _for_drafts(plan, num_drafting, splitting, self.ahead_until)
        if plan.spans:
            arrays["axis_offsets"] = axis_offsets(plan)
        if len(plan.tokens):
            ends = np.cumsum(plan.counts, dtype=np.int32) - 1
            draws = np.where(plan.sampled < stepped, plan.counts[plan.sampled], 1)
            wanted = (ends[plan.sampled] + 1 - draws).repeat(draws) + ramps(draws)
            arrays |= {"tokens": plan.tokens, "wanted": wanted, "prefill_ends": ends[stepped:]}
            arrays["next_tokens"] = plan.next_tokens[stepped:]
        return arrays


def _for_drafts(plan: Plan, count: int, splitting: Splitting, ahead_until: int) -> Arrays:
    """A drafter runs one position behind each guess, but never past the row's own pages."""
    stored, counts = (plan.starts - plan.dropped)[:count], plan.counts[:count]
    if ahead_until:
        stored, counts = stored + counts, ahead_until - plan.starts[:count] - counts
    positions = (stored - 1 + np.minimum(np.arange(plan.width - 1)[:, None], counts)).clip(min=0)
    if splitting.domains is not None:
        splitting = splitting._replace(domains=splitting.domains[:count])
    copies = np.full((count, 2 * plan.width - 1), -1, np.int32)
    if plan.copies is not None:
        copies[: len(plan.copies)] = plan.copies
    arrays = plan_decodes(stored + 1, splitting)
    # Each row of these is a kernel's argument, so it must start on a 16-byte edge too.
    for index, own in enumerate(positions):
        arrays[f"positions_{index}"] = own
        arrays[f"rotations_at_{index}"] = own + (plan.dropped + plan.shifts)[:count]
    return {f"draft_{name}": array for name, array in arrays.items()} | {"copies": copies}
