"""Token budget, admission and preemption."""

from collections import OrderedDict
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from plait.cache.manager import CacheManager, Lease
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints
from plait.cache.tree import Match
from plait.scheduler import forks
from plait.scheduler.capacity import Capacity
from plait.scheduler.plan import Admission, FinishReason, Plan, Progress, StepResult
from plait.scheduler.request import Request
from plait.scheduler.sequence import Rows, Running, Sequence

# How far into the queue one step looks, for requests to admit and for shared prefixes.
_LOOKAHEAD = 512


@dataclass(frozen=True)
class Limits:
    max_batch_size: int
    max_batch_tokens: int
    max_seq_len: int

    @property
    def num_rows(self) -> int:
        """Every running request is sure of one token a step."""
        return min(self.max_batch_size, self.max_batch_tokens)


class _Prefill(NamedTuple):
    running: Running
    start: int
    end: int


class Scheduler:
    """First come, first served. Each step, computed tokens catch up with known tokens.

    `schedule` may run ahead of `update`, which must be given the plans in their order.
    """

    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self.cache = cache
        self.limits = limits
        self.preemptions = 0
        self._rows = Rows(limits.num_rows)
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._running: dict[int, Running] = {}
        self._prefilling: dict[int, Running] = {}
        """Those of `_running` whose prefill has not come back yet."""
        self._grown: set[Running] = set()
        self._page_moves = 0
        self._plans_in_flight = 0

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def capacity(self) -> Capacity:
        return Capacity.of(self.cache, self.limits.max_seq_len)

    def add(self, request: Request) -> None:
        """Queue `request`, or raise RequestError if it could never finish."""
        max_length = self.capacity.max_length(len(request.prompt), request.max_tokens)
        sequence = self._waiting[request.id] = Sequence(request, request.prompt, max_length)
        for leader in self._prefilling.values():
            fork = forks.fork_between(sequence, leader.sequence, leader.lease.hit_length)
            if self.cache.reuse and fork is not None:
                self._plan_snapshots(leader, [fork])

    def abort(self, request_id: int) -> None:
        """Forget a request. One that has already finished is ignored."""
        self._waiting.pop(request_id, None)
        running = self._running.get(request_id)
        if running is not None:
            self._retire(running, NO_IDS)

    def schedule(self) -> Plan | None:
        """The next step, or None if there is nothing to do before the next `update`."""
        decodes = self._make_room_for_decodes()
        if decodes is None:
            return None
        budget = self.limits.max_batch_tokens - len(decodes)
        admissions = self._admit(budget)
        prefills = []
        for running in self._prefilling.values():
            start = int(self._rows.computed[running.row])
            end = min(len(running.sequence.tokens), start + budget)
            if end > start:
                prefills.append(_Prefill(running, start, end))
                self._reserve_snapshots(prefills[-1])
                budget -= end - start
        if not len(decodes) and not prefills and not self.cache.memory.ops:
            return None
        self._plans_in_flight += 1
        return self._build_plan(decodes, prefills, admissions)

    def update(self, plan: Plan, result: StepResult) -> Progress:
        self._plans_in_flight -= 1
        cached_tokens = self._commit_prefills(plan)
        table = self._rows
        rows, request_ids = plan.rows[plan.sampled], plan.request_ids[plan.sampled]
        # A request may have finished or been aborted since this plan was made.
        live = table.request_ids[rows] == request_ids
        rows, request_ids, tokens = rows[live], request_ids[live], result.tokens[live]
        table.tokens[rows, table.known[rows]] = tokens
        table.known[rows] += 1
        stopped = (table.stop_ids[rows] == tokens[:, None]).any(axis=1)
        finished: dict[int, FinishReason] = {}
        for index in np.flatnonzero(stopped | (table.known[rows] == table.max_length[rows])):
            request_id, row = int(request_ids[index]), rows[index]
            finished[request_id] = "stop" if stopped[index] else "length"
            self._retire(self._running[request_id], table.tokens[row, : table.known[row] - 1])
        logprobs = result.logprobs and result.logprobs.select(live)
        return Progress(request_ids, tokens, logprobs, cached_tokens, finished)

    def _make_room_for_decodes(self) -> Ints | None:
        """The rows that decode this step, or None if the steps in flight must land first."""
        table = self._rows
        while True:
            rows = np.flatnonzero(table.decoding & (table.computed < table.max_length - 1))
            if all(map(self._add_page, rows[table.computed[rows] == table.room[rows]])):
                return rows.astype(np.int32)
            # Those steps may free memory, and a preempted request must know all its tokens.
            if self._plans_in_flight:
                return None
            self._preempt(next(reversed(self._running.values())))

    def _add_page(self, row: int) -> bool:
        running = self._running[int(self._rows.request_ids[row])]
        if not self.cache.extend(running.lease, running.lease.room + 1):
            return False
        self._rows.set_room(row, running.lease.room)
        self._grown.add(running)
        return True

    def _preempt(self, running: Running) -> None:
        sequence, table, row = running.sequence, self._rows, running.row
        sequence.tokens = table.tokens[row, : table.known[row]].copy()
        # Its work stays as a snapshot, to resume from unless the memory is really needed.
        self._retire(running, sequence.tokens[: table.computed[row]])
        self._waiting[sequence.request.id] = sequence
        self._waiting.move_to_end(sequence.request.id, last=False)
        self.preemptions += 1

    def _retire(self, running: Running, kept_tokens: Ints) -> None:
        request_id = running.sequence.request.id
        self.cache.release(running.lease, kept_tokens)
        self._rows.give_back(running.row)
        del self._running[request_id]
        self._prefilling.pop(request_id, None)
        self._grown.discard(running)
        running.sequence.snapshot_points.clear()

    def _admit(self, budget: int) -> list[Admission]:
        """Start waiting requests, in order, while the step has tokens left for them."""
        if not self._waiting or self._rows.full:
            return []
        for running in self._prefilling.values():
            budget -= len(running.sequence.tokens) - int(self._rows.computed[running.row])
        admissions = []
        for sequence in list(islice(self._waiting.values(), _LOOKAHEAD)):
            if budget <= 0 or self._rows.full:
                break
            if sequence.awaited and sequence.awaited[1] in sequence.awaited[0].snapshot_points:
                continue
            request = sequence.request
            match = self.cache.match(sequence.tokens, request.salt)
            leaders = (running.sequence for running in self._prefilling.values())
            sequence.awaited = forks.snapshot_to_await(sequence, match.length, leaders)
            if sequence.awaited:
                continue
            lease = self._acquire(sequence, match)
            if lease is None:
                break
            row = self._start(sequence, lease, match.known_length)
            budget -= len(sequence.tokens) - lease.hit_length
            admissions.append(
                Admission(row, request.sampling, sequence.tokens, len(request.prompt))
            )
        return admissions

    def _acquire(self, sequence: Sequence, match: Match) -> Lease | None:
        length, salt = len(sequence.tokens), sequence.request.salt
        # Leave a page for each running request, or the newcomer would be preempted at once.
        lease = self.cache.acquire(match, length, salt, spare_pages=len(self._running))
        if lease is None and not self._running:
            # A hit holds its snapshot beside the live state. Starting cold always fits.
            return self.cache.acquire(Match(), length, salt)
        return lease

    def _start(self, sequence: Sequence, lease: Lease, known_length: int) -> int:
        request = sequence.request
        running = Running(sequence, lease, self._rows.take(sequence, lease))
        del self._waiting[request.id]
        if sequence.cached_tokens is None:
            sequence.cached_tokens = lease.hit_length
        if self.cache.reuse:
            others = [other.sequence for other in self._prefilling.values()]
            others += islice(self._waiting.values(), _LOOKAHEAD)
            seen = [forks.fork_between(sequence, other, lease.hit_length) for other in others]
            self._plan_snapshots(running, [known_length, *filter(None, seen)])
            # One short of the end, so that the same prompt can use it and still yield logits.
            if len(request.prompt) - 1 > lease.hit_length:
                sequence.snapshot_points.add(len(request.prompt) - 1)
        self._running[request.id] = self._prefilling[request.id] = running
        self._grown.add(running)
        return running.row

    def _plan_snapshots(self, running: Running, at_forks: list[int]) -> None:
        points, computed = running.sequence.snapshot_points, self._rows.computed[running.row]
        for fork in forks.spaced(at_forks, running.lease.hit_length):
            served = any(fork - forks.MIN_GAIN_TOKENS < point <= fork for point in points)
            if fork > computed and not served:
                points.add(fork)

    def _reserve_snapshots(self, prefill: _Prefill) -> None:
        points = prefill.running.sequence.snapshot_points
        for position in sorted(p for p in points if prefill.start < p <= prefill.end):
            if not self.cache.reserve_snapshot(prefill.running.lease, position):
                points.remove(position)

    def _commit_prefills(self, plan: Plan) -> dict[int, int]:
        """Publish what `plan` wrote. Returns the hits of requests that got their first token."""
        cached_tokens = {}
        for index in range(plan.num_decodes, len(plan.rows)):
            request_id = int(plan.request_ids[index])
            running = self._prefilling.get(request_id)
            if running is None:
                continue
            sequence, end = running.sequence, int(plan.starts[index] + plan.counts[index])
            self.cache.commit(running.lease, sequence.tokens[:end])
            sequence.snapshot_points = {p for p in sequence.snapshot_points if p > end}
            if end == len(sequence.tokens):
                del self._prefilling[request_id]
                if end == len(sequence.request.prompt):
                    cached_tokens[request_id] = sequence.cached_tokens or 0
        return cached_tokens

    def _build_plan(
        self, decodes: Ints, prefills: list[_Prefill], admissions: list[Admission]
    ) -> Plan:
        """Look up slots. This comes last, because any allocation may move them."""
        table, num_decodes = self._rows, len(decodes)
        rows = np.concatenate([decodes, np.array([p.running.row for p in prefills], np.int32)])
        starts, counts = table.computed[rows], np.ones(len(rows), np.int32)
        targets = table.states[rows]
        sources, tokens, written = targets.copy(), [NO_IDS], []
        for index, (running, start, end) in enumerate(prefills, num_decodes):
            lease = running.lease
            counts[index] = end - start
            tokens.append(running.sequence.tokens[start:end])
            table.decoding[running.row] = end == len(running.sequence.tokens)
            if start == lease.hit_length:
                sources[index] = lease.source[0] if len(lease.source) else 0
            for position, state in sorted(lease.snapshots.items()):
                if position > start and len(state):
                    written.append((index, position, state[0]))
        snapshots = np.array(written, np.int32).reshape(-1, 3).T
        snapshots[2] = self.cache.state_slots(snapshots[2])
        table.computed[rows] += counts
        return Plan(
            ops=self.cache.take_ops(),
            admissions=admissions,
            table_updates=self._table_updates(),
            rows=rows,
            request_ids=table.request_ids[rows],
            starts=starts,
            counts=counts,
            num_decodes=num_decodes,
            tokens=np.concatenate(tokens),
            sources=self.cache.state_slots(sources),
            targets=self.cache.state_slots(targets),
            snapshots=snapshots,
            sampled=np.flatnonzero(table.decoding[rows]).astype(np.int32),
        )

    def _table_updates(self) -> Ints:
        if self._page_moves != self.cache.memory.page_moves:
            self._page_moves = self.cache.memory.page_moves
            for running in self._running.values():
                running.pages_sent = 0
                self._grown.add(running)
        updates = [np.zeros((3, 0), np.int32)]
        for running in self._grown:
            pages, sent = running.lease.pages, running.pages_sent
            update = np.empty((3, len(pages) - sent), np.int32)
            update[0], update[1] = running.row, np.arange(sent, len(pages))
            update[2] = self.cache.page_slots(pages[sent:])
            updates.append(update)
            running.pages_sent = len(pages)
        self._grown.clear()
        return np.concatenate(updates, axis=1)
