"""The scheduler's record of requests: an object each, and a row of shared arrays while running."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from plait.cache.boundaries import Boundaries
from plait.cache.lease import Claim, Lease
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints
from plait.scheduler.images import PromptImages
from plait.scheduler.request import MAX_STOP_IDS, Request
from plait.sizes import ceil_div, ramps

Reason = Literal[
    "batch", "memory", "cached_conversations", "earlier_requests", "shared_prefix", "loading"
]
"""Why a request is waiting."""

# Sampled tokens gather in a table this wide before they join each row's own array.
_RECENT_TOKENS = 128


@dataclass(eq=False, slots=True)
class Sequence:
    request: Request
    tokens: Ints
    """What the next prefill must cover: the prompt's keys, and any reply before a preemption."""
    max_length: int
    since: float
    """When it arrived, or was last paused."""
    lease: Lease | None = None
    """Opened when its turn first comes, and kept through preemptions."""
    claim: Claim = field(default_factory=Claim)
    """While it waits."""
    awaited: tuple[Lease, int] | None = None
    """Another sequence's snapshot that is worth waiting for."""
    reason: Reason = "earlier_requests"
    is_urgent: bool = False
    """It was paused through no choice of the policy's, and goes on before anything else starts."""
    has_had_turn: bool = False
    """It was paused to give its row or its memory to another."""
    queued_seconds: float | None = None
    """Until it first ran."""
    suspect_length: int = 0
    """It failed after a hit of this length, and is being computed again without the cache."""
    images: PromptImages | None = None
    cut_at: int = 0
    """Once it is aborted: where its prefill ends, so that a later prompt can resume there."""

    def __post_init__(self) -> None:
        if self.request.images:
            self.images = PromptImages(self.request.images)

    def inputs(self, start: int, end: int) -> Ints:
        """What the model reads for these of its `tokens`."""
        if not self.images:
            return self.tokens[start:end]
        prompt = self.request.prompt[:end]
        return np.concatenate([prompt[start:], self.tokens[max(start, len(prompt)) : end]])

    def wait_for(self, reason: Reason) -> None:
        """A step that is full of prompts does not change that there was no room for it."""
        if reason != "earlier_requests" or self.reason not in ("memory", "cached_conversations"):
            self.reason = reason

    @property
    def lookup(self) -> tuple[Ints, str, Boundaries]:
        """What to find its hit by."""
        if self.lease and self.lease.tracked:
            return self.lease.keys_for(self.tokens), self.request.salt, self.lease.boundaries
        return self.tokens, self.request.salt, self.request.boundaries

    @property
    def end(self) -> int:
        """Of its prefill."""
        return self.cut_at or len(self.tokens) - bool(self.request.export)

    @property
    def work(self) -> int:
        """While it waits: the tokens that it will probably have to compute."""
        return self.end - self.claim.length * (self.request.prompt_logprobs is None)


@dataclass(eq=False, slots=True)
class Running:
    sequence: Sequence
    lease: Lease
    row: int
    committed: int
    """Tokens of its prefill whose steps have come back."""
    since: float
    """When it started, and then when it began to decode."""
    pages_sent: int = 0
    """How much of the lease the executor's page table has."""
    offered: int = 0
    """Tokens of an export whose pages are on offer."""


class Rows:
    """What a decode step needs of every running request, so that it takes no Python loop."""

    def __init__(self, num_rows: int) -> None:
        self.request_ids = np.full(num_rows, -1, np.int64)
        self.decoding = np.zeros(num_rows, np.bool_)
        self.computed = np.zeros(num_rows, np.int32)
        """Tokens covered by the steps planned so far. Drafts count until they fail."""
        self.drafts_in_flight = np.zeros(num_rows, np.int32)
        self.known = np.zeros(num_rows, np.intp)
        self.max_length = np.zeros(num_rows, np.int32)
        self.room = np.zeros(num_rows, np.int32)
        self.dropped = np.zeros(num_rows, np.int32)
        self.shifts = np.zeros(num_rows, np.int32)
        self.domains = np.zeros(num_rows, np.int32)
        self.states = np.zeros(num_rows, np.intp)
        self.stop_ids = np.zeros((num_rows, MAX_STOP_IDS), np.int32)
        self.most_stop_ids = 0
        self._tokens = [NO_IDS] * num_rows
        self._stored = np.zeros(num_rows, np.intp)
        self._recent, self._most_recent = np.zeros((num_rows, _RECENT_TOKENS), np.int32), 0
        self._turns = np.zeros(num_rows, np.int64)
        self._free = list(reversed(range(num_rows)))

    @property
    def full(self) -> bool:
        return not self._free

    def take(self, sequence: Sequence, lease: Lease) -> int:
        row, request = self._free.pop(), sequence.request
        self.request_ids[row] = request.id
        self.computed[row], self.known[row] = lease.hit_length, len(sequence.tokens)
        self.max_length[row], self.dropped[row] = sequence.max_length, 0
        self.drafts_in_flight[row] = self.shifts[row] = 0
        self.states[row] = lease.state[0] if len(lease.state) else 0
        self.domains[row], self.stop_ids[row] = lease.domain, -1
        self.stop_ids[row, : len(request.sampling.stop_ids)] = request.sampling.stop_ids
        self.most_stop_ids = max(self.most_stop_ids, len(request.sampling.stop_ids))
        self._tokens[row], self._stored[row] = sequence.tokens, len(sequence.tokens)
        self.room[row] = lease.room
        return row

    def tokens_of(self, row: int) -> Ints:
        """All that it knows. Later tokens never change the answer."""
        own, stored, known = self._tokens[row], int(self._stored[row]), int(self.known[row])
        if known > stored:
            if known > len(own):
                own = self._tokens[row] = np.pad(own[:stored], (0, known - stored + known // 8))
            own[stored:known], self._stored[row] = self._recent[row, : known - stored], known
        return own[:known]

    def extend(self, row: int, tokens: Ints) -> None:
        """Like `append`, for many tokens of one row."""
        self._tokens[row] = np.concatenate([self.tokens_of(row), tokens])
        self._stored[row] = self.known[row] = len(self._tokens[row])

    def next_turn(self, ready: Ints, stages: int) -> Ints:
        """One stage's share of the decodes, from those of `ready` that have waited longest."""
        share = ceil_div(int(self.decoding.sum()), stages)
        chosen = np.sort(ready[np.argsort(self._turns[ready], kind="stable")[:share]])
        self._turns[chosen] = self._turns.max() + 1
        return chosen

    def append(self, rows: Ints, tokens: Ints) -> None:
        self._make_room(1)
        known = self.known[rows]
        self._recent[rows, known - self._stored[rows]], self.known[rows] = tokens, known + 1

    def accept(self, rows: Ints, tokens: Ints, kept: Ints, drafted: Ints) -> None:
        """After drafts: each row has the next `kept` of `tokens`."""
        self._make_room(int(kept.max(initial=0)))
        places = (self.known - self._stored)[rows].repeat(kept) + ramps(kept)
        self._recent[rows.repeat(kept), places] = tokens
        self.known[rows] += kept
        self.computed[rows] -= drafted + 1 - kept
        self.drafts_in_flight[rows] -= drafted

    def give_back(self, row: int) -> None:
        self.request_ids[row], self.decoding[row] = -1, False
        self._tokens[row] = NO_IDS
        self._free.append(row)

    def _make_room(self, count: int) -> None:
        self._most_recent += count
        if self._most_recent > _RECENT_TOKENS:
            for row in np.flatnonzero(self.request_ids != -1).tolist():
                self.tokens_of(row)
            self._most_recent = count
