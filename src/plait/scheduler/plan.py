"""The messages around one step: the plan, the executor's result, and what requests gained."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from plait.cache.lease import Reuse
from plait.cache.ops import Op
from plait.cache.spec import Ints
from plait.errors import NotFiniteError, PlaitError, RequestError
from plait.scheduler.images import Patches
from plait.scheduler.request import Sampling

Floats = NDArray[np.float32]
RequestIds = NDArray[np.int64]
FinishReason = Literal["stop", "length"]

_NOT_FINITE = (
    "The model's numbers are not finite (NaN or infinity) for this request. Its weights may be "
    "damaged, or its values too large for float16: --dtype bfloat16 has a wider range."
)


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


class Span(NamedTuple):
    """`length` of a plan's `tokens`, from `first`, are an image's, from its token `offset` on."""

    sequence: int
    first: int
    length: int
    offset: int
    rows: int
    columns: int
    patches: Patches | None
    """Given with the first span of the image since its request took its row."""


class Masks(NamedTuple):
    """Some of a plan's draws may take only the tokens whose bits are set."""

    sampled: Ints
    """Indices into the step's result."""
    allowed: NDArray[np.int32]


class Lockstep(NamedTuple):
    """What each data-parallel group brings to the experts that they share, in one step."""

    tokens: list[int]
    drafting: list[int]
    """Rows, in each of `draft_passes` passes through an MTP head."""
    draft_passes: int
    alike: bool
    """All decode, and all with drafts or none, so they can pad to one size and run its graph."""

    @classmethod
    def of(cls, plans: "list[Plan]") -> "Lockstep":
        return cls(
            [int(plan.counts.sum()) for plan in plans],
            [plan.num_decodes * (plan.width > 1) for plan in plans],
            max(plan.width for plan in plans) - 1,
            all(
                0 < one.num_decodes == len(one.rows) and one.width == plans[0].width
                for one in plans
            ),
        )


@dataclass(frozen=True)
class Plan:
    """One step, as flat arrays with an entry per sequence. It may have no sequences.

    The first `num_decodes` sequences take the token last sampled for their row, which the
    scheduler may not have seen yet, and then drafts: each has its own count. The rest take their
    tokens from `tokens`.

    A decode may leave its state behind its tokens, until a `WriteBack`.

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
    """Tokens of each sequence that are computed before this step, if no draft in flight fails."""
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
    next_tokens: Ints
    """What follows each of the others. -1 for the sampled."""
    dropped: Ints
    """Tokens that pruning has taken from each sequence's pages."""
    shifts: Ints
    """What each sequence's rotary position is ahead of its place, after its images so far."""
    spans: list[Span] = field(default_factory=list)
    width: int = 1
    """1 without drafts. With them, the most tokens that a decode can have in any plan."""
    copies: Ints | None = None
    """With drafts, the scheduler's guesses for each decode, or -1. Shaped (decodes, 2 * width - 1).

    They are for the positions up to `starts + width - 1`.
    """
    max_lag: int = 0
    """The most drafts that a decode has in flight. Those that fail come off its start."""
    scorings: list[Scoring] = field(default_factory=list)
    pruned: list[int] = field(default_factory=list)
    """Sequences whose best tokens this step copies to the pages that follow their own."""
    domains: Ints | None = None
    """Of each sequence, if there is more than one."""
    last_tokens: Ints | None = None
    """Of the decodes, in a pipeline: only its last stage sees them sampled."""
    lockstep: Lockstep | None = None

    @property
    def unsampled(self) -> Ints:
        return np.delete(np.arange(len(self.rows)), self.sampled)

    @property
    def draws(self) -> Ints:
        """How many tokens are drawn for each of `sampled`: one after each token of a decode."""
        draws = np.ones(len(self.sampled), np.int32)
        draws[: self.num_decodes] = self.counts[: self.num_decodes]
        return draws

    @classmethod
    def empty(cls) -> "Plan":
        none, triples = np.zeros(0, np.int32), np.zeros((3, 0), np.int32)
        ids = none.astype(np.int64)
        return cls(
            [],
            [],
            triples,
            none,
            ids,
            none,
            none,
            0,
            none,
            none,
            none,
            triples,
            none,
            none,
            none,
            none,
        )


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
    """An entry for each of the plan's `draws`."""

    tokens: Ints
    logprobs: Logprobs | None = None
    scores: list[Logprobs] = field(default_factory=list)
    """One for each of the plan's `scorings`."""
    kept: Ints | None = None
    """With drafts, how many of each sequence's entries count: one more than were accepted."""
    not_finite: list[int] = field(default_factory=list)
    """The plan's sequences whose numbers have turned to NaN or infinity."""
    next_drafts: Ints | None = None
    """From a pipeline's head, after a step with drafts: each decode's guesses for its next step.

    They go back in `Plan.copies`, so that the first stage need not wait for the last.
    """
    seconds: float = 0
    """Given by a CPU, which computes a step as it is submitted, and not while it is awaited."""


@dataclass(frozen=True)
class Progress:
    """A new token for each of `request_ids`. A request's tokens are together, and in order."""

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
    queued_seconds: dict[int, float] = field(default_factory=dict)
    """For the same requests as `reuse`."""
    not_finite: list[int] = field(default_factory=list)
    """Requests that have ended because their numbers turned to NaN or infinity."""
    wanted_images: list[tuple[int, int]] = field(default_factory=list)
    """Requests that need patches, each with the index of the image."""

    @property
    def errors(self) -> dict[int, PlaitError]:
        errors: dict[int, PlaitError] = {key: RequestError(why) for key, why in self.failed.items()}
        return errors | {key: NotFiniteError(_NOT_FINITE) for key in self.not_finite}
