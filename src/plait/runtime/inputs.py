"""Turns a plan into the arrays that a `Pass` reads."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.cache.spec import Ints
from plait.kernels.layout import plan_decodes, plan_layout
from plait.scheduler.plan import Plan

Arrays = dict[str, NDArray[Any]]


@dataclass(frozen=True)
class Inputs:
    """For decodes alone, the arrays' names and sizes depend only on the batch and the width."""

    padding_row: int
    wanted_splits: int
    drafts_on_device: bool
    prunes: bool

    def of(self, plan: Plan, padding: int = 0) -> Arrays:
        """Only a plan of decodes alone may be padded."""

        def padded(array: Ints, fill: int = 0) -> Ints:
            return np.concatenate([array, np.full(padding, fill, np.int32)]) if padding else array

        rows, dropped = padded(plan.rows, self.padding_row), padded(plan.dropped)
        starts, width = padded(plan.starts) - dropped, plan.width
        arrays: Arrays = {
            "sequence_rows": rows,
            "sources": padded(plan.sources),
            "targets": padded(plan.targets),
        }
        if width > 1 and self.drafts_on_device:
            one_each = {"positions": starts} | plan_decodes(starts + 1, self.wanted_splits)
            one_each |= {"rotations_at": starts + dropped} if self.prunes else {}
            arrays |= {f"draft_{name}": array for name, array in one_each.items()}
        if width > 1:
            # To attention, each of a row's tokens is a decode of its own.
            rows, starts = rows.repeat(width), (starts[:, None] + np.arange(width)).ravel()
        num_decodes = (plan.num_decodes + padding) * width
        arrays |= plan_layout(
            rows, starts, plan.counts, plan.snapshots, num_decodes, self.wanted_splits
        )
        if self.prunes:
            arrays["rotations_at"] = arrays["positions"] + dropped.repeat(
                padded(plan.counts, width)
            )
        if len(plan.tokens):
            ends = np.cumsum(plan.counts, dtype=np.int32) - 1
            arrays |= {"tokens": plan.tokens, "wanted": ends[plan.sampled]}
            arrays |= {"ends": ends, "next_tokens": plan.next_tokens}
        return arrays
