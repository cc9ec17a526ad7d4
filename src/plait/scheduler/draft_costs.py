"""Learns from the steps that have run what drafts add to a step's time."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from plait.scheduler.plan import Plan

_CONTEXT_UNIT = 16384
# Another width is tried this often, in steps: at first, and once each has had its first trials.
_EARLY_PERIOD, _PERIOD, _FIRST_TRIALS = 12, 128, 2
# In steps, for each step of a trial. One that loses more is made less often.
_USUAL_LOSS = 0.3
# Two times are compared only if they were taken this few steps apart.
_NEAR_STEPS = 16
_LEAST_WEIGHT = 0.25
# One step may be held up by anything, so a single time moves an estimate only by such a factor.
_MAX_FIRST_CHANGE, _MAX_CHANGE = 3, 1.3


@dataclass
class _Load:
    """What is known of steps whose rows and context are within a factor of two."""

    costs: dict[int, float]
    """By mean width, in plain steps."""
    samples: Counter[int] = field(default_factory=Counter)
    trials: Counter[int] = field(default_factory=Counter)
    steps_since_trial: int = 0
    best: int = 1


class _Timed(NamedTuple):
    step: int
    load: _Load
    rows: int
    width: int
    seconds: float


class DraftCosts:
    """Compares only neighbouring steps, so that a change in the machine's speed cancels out."""

    def __init__(
        self, widths: list[int], step_cost: float, token_cost: float, *, tries: bool
    ) -> None:
        self._widths, self._step_cost, self._token_cost = [1, *widths], step_cost, token_cost
        self._tries = tries
        self._loads: dict[tuple[int, int], _Load] = {}
        self._steps = 0
        self._last_width: int | None = None
        self._timed: _Timed | None = None
        self._trial: int | None = None

    def choose(self, tokens: dict[int, float], rows: int, context: int) -> int:
        """From the tokens that each width should give: the fastest, or now and then another."""
        load = self._load(rows, context)
        load.best = max(tokens, key=lambda width: tokens[width] / load.costs[width])
        others = [width for width in tokens if width != load.best]
        if self._trial is None and self._tries and others:
            width = min(others, key=load.trials.__getitem__)
            lost_steps = (
                load.costs[width] / load.costs[load.best] - tokens[width] / tokens[load.best]
            )
            period = _PERIOD * max(1, lost_steps / _USUAL_LOSS)
            if load.trials[width] < _FIRST_TRIALS:
                period = _EARLY_PERIOD
            if load.steps_since_trial >= period:
                self._trial, load.steps_since_trial = width, 0
                load.trials[width] += 1
        if self._trial not in tokens:
            self._trial = None
        return self._trial or load.best

    def learn(self, plan: Plan, seconds: float) -> None:
        self._steps += 1
        if not (rows := plan.num_decodes):
            return
        load, tokens = self._load(rows, int(plan.starts[:rows].sum())), plan.counts[:rows].sum()
        width = next(width for width in self._widths if tokens <= width * rows)
        load.steps_since_trial += 1
        # A step's head catches up while the next is timed, so a width must run twice in a row.
        is_steady, self._last_width = width == self._last_width, width
        if is_steady and width == self._trial:
            self._trial = None
        if is_steady and rows == len(plan.rows) and seconds > 0:
            before, self._timed = self._timed, _Timed(self._steps, load, rows, width, seconds)
            alike = before and before.load is load and before.rows == rows
            if (
                before
                and alike
                and before.width != width
                and self._steps - before.step < _NEAR_STEPS
            ):
                _compare(before, self._timed)

    def _load(self, rows: int, context: int) -> _Load:
        key = rows.bit_length(), (context // _CONTEXT_UNIT).bit_length()
        if key not in self._loads:
            costs = {
                w: 1 + self._step_cost + (w - 1) * rows * self._token_cost for w in self._widths
            }
            self._loads[key] = _Load(costs | {1: 1.0})
        return self._loads[key]


def _compare(first: _Timed, second: _Timed) -> None:
    """Correct the cost of the width that is less sure: never a plain step's, which is 1."""
    load = first.load
    sure, other = sorted((first, second), key=lambda one: (one.width != 1, one.width != load.best))
    load.samples[other.width] += 1
    wanted = load.costs[sure.width] * other.seconds / sure.seconds
    change = (wanted / load.costs[other.width]) ** max(1 / load.samples[other.width], _LEAST_WEIGHT)
    most = _MAX_CHANGE if load.samples[other.width] > 1 else _MAX_FIRST_CHANGE
    load.costs[other.width] *= min(max(change, 1 / most), most)
