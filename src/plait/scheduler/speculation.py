"""How many tokens each row drafts in a step, and drafts from a sequence's own text."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from plait.cache.spec import Ints
from plait.scheduler.draft_costs import DraftCosts
from plait.scheduler.limits import Limits
from plait.scheduler.planner import Decodes
from plait.scheduler.sequence import Rows

FindCopy = Callable[[Ints, int], Ints | None]
"""From a sequence's tokens and a count to that many guesses at what follows, if it has any."""

# Past this a step is bound by arithmetic, and checking a draft costs as much as decoding it.
_MAX_CHECKED_TOKENS = 256

_FIRST_ESTIMATE = 0.75
_MEMORY = 0.9
# Added at each step without drafts, so that a row tries again after fifty or so.
_RECOVERY = 0.0005
MIN_MATCH, MAX_MATCH = 2, 6


@dataclass(frozen=True)
class Speculation:
    max_drafts: int
    find_copy: FindCopy
    has_head: bool
    """Whether the executor can draft for a row that has nothing to copy."""
    step_cost: float
    """Until steps have been timed: what drafts add to one, as a share of a plain step."""
    token_cost: float
    """And what each draft adds."""

    @property
    def width(self) -> int:
        return self.max_drafts + 1

    def drafts_ahead(self, limits: Limits) -> bool:
        """Whether the head drafts after a step, for the next: it is in a pipeline's last stage."""
        return self.has_head and limits.stages > 1

    def max_tokens(self, limits: Limits) -> int:
        """Of the decodes in a step with drafts."""
        return min(_MAX_CHECKED_TOKENS, limits.max_batch_tokens, limits.max_seq_len)

    def max_rows(self, limits: Limits) -> dict[int, int]:
        """The largest batch at each mean width that steps are padded to, for their graphs."""
        rows = {width: self.max_tokens(limits) // width for width in sorted({2, self.width})}
        return {width: min(most, limits.num_rows) for width, most in rows.items() if most}


class DraftPolicy:
    """Spends each step's drafts on the rows likeliest to accept them, as far as that is faster."""

    def __init__(self, speculation: Speculation, limits: Limits) -> None:
        self.speculation, self._limits = speculation, limits
        self._max_rows = speculation.max_rows(limits)
        costs = speculation.step_cost, speculation.token_cost
        # In a pipeline, the time between two results depends on the steps in the other stages.
        self.costs = DraftCosts(list(self._max_rows), *costs, tries=limits.stages == 1)
        self.always_drafts = False
        """For benchmarks and tests: make every draft, however badly it pays."""
        self._chances = np.zeros(limits.num_rows)
        self._usual_chance = _FIRST_ESTIMATE
        self.drafted = self.accepted = 0
        self._drafts_ahead = speculation.drafts_ahead(limits)
        self.tokens_ahead = (speculation.max_drafts - 1) * self._drafts_ahead
        """Past a step's own tokens: those whose KV the head writes, to draft for the next."""
        self._next_drafts = np.zeros((limits.num_rows, speculation.max_drafts), np.int32)
        self._drafted_after = np.zeros(limits.num_rows, np.intp)

    def start(self, row: int) -> None:
        self._chances[row], self._drafted_after[row] = self._usual_chance, 0

    def keep(self, rows: Ints, next_drafts: Ints, table: Rows) -> None:
        self._next_drafts[rows], self._drafted_after[rows] = next_drafts, table.known[rows]

    def choose(self, rows: Ints, most_drafts: Ints, num_prompts: int, table: Rows) -> Decodes:
        """Each row may have up to its `most_drafts`."""
        own, limits = self.speculation, self._limits
        # Each prompt may sample a token too, and is sure of a chunk.
        spare = own.max_tokens(limits) - len(rows) - num_prompts
        if num_prompts:
            window = limits.pruning.window if limits.pruning else 1
            spare = min(spare, (limits.max_batch_tokens - len(rows) - window) // 2)
        context = int(table.computed[rows].sum())
        drafts = self._share_out(rows, most_drafts, spare, context)
        if not drafts.any():
            return Decodes(rows)
        copies = self._copies(rows, drafts if own.has_head else most_drafts, table)
        if self._drafts_ahead:
            for index in np.flatnonzero(self._drafted_after[rows] == table.known[rows]).tolist():
                if copies[index, -1] < 0:
                    last = table.tokens_of(rows[index])[-1]
                    copies[index, -own.width :] = last, *self._next_drafts[rows[index]]
            # Even with no draft at hand, it takes such a step for the head to make some.
            return Decodes(rows, drafts * (copies[:, -1] >= 0) + 1, own.width, copies)
        if not own.has_head:
            has_copy = copies[:, -1] >= 0
            drafts = self._share_out(rows, most_drafts * has_copy, spare, context)
        return Decodes(rows, drafts + 1, own.width, copies) if drafts.any() else Decodes(rows)

    def learn(self, rows: Ints, drafted: Ints, accepted: Ints) -> None:
        """Drafts after the first rejected one say nothing."""
        chances = 1 - (1 - self._chances[rows]) * _MEMORY**accepted
        self._chances[rows] = np.where(accepted < drafted, chances * _MEMORY, chances)
        self.rest(rows[drafted == 0])
        if len(rows):
            self._usual_chance += (1 - _MEMORY) * (self._chances[rows].mean() - self._usual_chance)
        self.drafted += int(drafted.sum())
        self.accepted += int(accepted.sum())

    def rest(self, rows: Ints) -> None:
        self._chances[rows] += _RECOVERY * (self._chances[rows] < _FIRST_ESTIMATE)

    def _share_out(self, rows: Ints, most_drafts: Ints, spare: int, context: int) -> Ints:
        """A row's nth draft gains a token only if all n are accepted."""
        steps, count = np.arange(1, self.speculation.width), len(rows)
        possible = steps <= most_drafts[:, None]
        gains = np.where(possible, self._chances[rows, None] ** steps, -1).ravel()
        best_first = np.argsort(-gains, kind="stable")[: max(0, min(spare, possible.sum()))]
        chosen: dict[int, NDArray[np.intp]] = {1: best_first[:0]}
        for width, most_rows in self._max_rows.items():
            # A wider step that the drafts do not fill is padded to the narrower one.
            if count <= most_rows and len(best_first) > len(chosen[max(chosen)]):
                chosen[width] = best_first[: (width - 1) * count]
        tokens = {width: count + float(gains[own].sum()) for width, own in chosen.items()}
        width = max(chosen) if self.always_drafts else self.costs.choose(tokens, count, context)
        return np.bincount(chosen[width] // len(steps), minlength=count).astype(np.int32)

    def _copies(self, rows: Ints, wanted: Ints, table: Rows) -> Ints:
        """As `Plan.copies`. A copy begins after the known tokens, and covers those in flight."""
        width = self.speculation.width
        copies = np.full((len(rows), 2 * width - 1), -1, np.int32)
        for index in np.flatnonzero(wanted).tolist():
            known = table.tokens_of(row := rows[index])
            in_flight = int(table.computed[row]) + 1 - len(known)
            found = self.speculation.find_copy(known, in_flight + width - 1)
            if found is not None:
                guess = np.concatenate([known[-1:], found])[-copies.shape[1] :]
                # An image's keys are negative, and no tokens.
                copies[index, -len(guess) :] = guess.clip(min=0)
        return copies


def repeat_earlier_text(
    tokens: Ints, count: int, longest: int = MAX_MATCH, shortest: int = MIN_MATCH
) -> Ints | None:
    """What followed the latest of the longest earlier copies of the sequence's last few tokens."""
    ends, matched = np.flatnonzero(tokens[:-1] == tokens[-1]), 1
    while matched < min(longest, len(tokens)):
        longer = ends[(ends >= matched) & (tokens[ends - matched] == tokens[-1 - matched])]
        if not len(longer):
            break
        ends, matched = longer, matched + 1
    if not len(ends) or matched < min(shortest, longest):
        return None
    # A copy that runs into the end is a loop, which `resize` goes on repeating.
    return np.resize(tokens[ends[-1] + 1 :][:count], count)
