"""The messages around one step: the plan, the executor's result, and what requests gained."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.cache.lease import Reuse
from plait.cache.ops import Op
from plait.cache.spec import Ints
from plait.scheduler.request import Sampling

Floats = NDArray[np.float32]
RequestIds = NDArray[np.int64]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Admission:
    """A request has taken `row`. After a preemption, `tokens` runs past the prompt."""

    row: int
    sampling: Sampling
    tokens: Ints
    prompt_length: int


class Scoring(NamedTuple):
    """Asks how likely `tokens` are, each after the next of a sequence's tokens in the plan."""

    sequence: int
    tokens: Ints
    alternatives: int


class Masks(NamedTuple):
    """Some of a plan's sampled sequences may take only the tokens whose bits are set."""

    sampled: Ints
    allowed: NDArray[np.int32]


@dataclass(frozen=True)
class Plan:
    """One step, as flat arrays with an entry per sequence. It may have no sequences.

    The first `num_decodes` sequences take one token each: the one last sampled for their row,
    which the scheduler may not have seen yet. The rest take theirs from `tokens`.

    Once a row has sampled one of its stop ids, later steps must leave its state alone. That
    keeps the state at the reply's end although steps are planned ahead of results.
    """

    ops: list[Op]
    admissions: list[Admission]
    table_updates: Ints
    """Changes to the page table, shaped (3, count): row, index in the row, slot."""
    rows: Ints
    request_ids: RequestIds
    starts: Ints
    """Tokens of each sequence that are computed before this step."""
    counts: Ints
    num_decodes: int
    tokens: Ints
    sources: Ints
    """The state slot that each sequence reads. Slot 0 means start from zero."""
    targets: Ints
    snapshots: Ints
    """More states to write, shaped (3, count) and sorted: sequence, position, slot."""
    sampled: Ints
    """The sequences that reach their last token, and so yield a new one."""
    scorings: list[Scoring] = field(default_factory=list)

    @classmethod
    def empty(cls) -> "Plan":
        none, triples = np.zeros(0, np.int32), np.zeros((3, 0), np.int32)
        ids = none.astype(np.int64)
        return cls([], [], triples, none, ids, none, none, 0, none, none, none, triples, none)


@dataclass(frozen=True)
class Logprobs:
    """One row per token, from the model's own distribution."""

    chosen: Floats
    top_ids: Ints
    top: Floats

    def select(self, rows: NDArray[np.bool_] | slice) -> "Logprobs":
        return Logprobs(self.chosen[rows], self.top_ids[rows], self.top[rows])


@dataclass(frozen=True)
class StepResult:
    """One entry for each of the plan's `sampled` sequences."""

    tokens: Ints
    logprobs: Logprobs | None = None
    scores: list[Logprobs] = field(default_factory=list)
    """One for each of the plan's `scorings`."""


@dataclass(frozen=True)
class Progress:
    """A new token for each of `request_ids`."""

    request_ids: RequestIds
    tokens: Ints
    logprobs: Logprobs | None = None
    reuse: dict[int, Reuse] = field(default_factory=dict)
    """For the requests whose first token this is."""
    finished: dict[int, FinishReason] = field(default_factory=dict)
    scores: dict[int, tuple[int, Logprobs]] = field(default_factory=dict)
    """Of prompt tokens from a position on. After a preemption, positions come again."""
    failed: dict[int, str] = field(default_factory=dict)
    """Requests that cannot go on, and why."""
