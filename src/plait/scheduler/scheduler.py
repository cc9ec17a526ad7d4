"""Token budget, admission and preemption."""

import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from plait.cache.lease import Reuse
from plait.cache.manager import CacheManager
from plait.cache.ops import Op
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints
from plait.cache.tiers import too_small
from plait.scheduler import exports, forks
from plait.scheduler.admission import Batch, Round
from plait.scheduler.capacity import Capacity
from plait.scheduler.images import Patches
from plait.scheduler.limits import Limits
from plait.scheduler.plan import Admission, FinishReason, Plan, Progress, StepResult
from plait.scheduler.planner import Decodes, Planner, Prefill
from plait.scheduler.policy import Policy, Prompt
from plait.scheduler.request import Request
from plait.scheduler.sequence import Rows, Running, Sequence
from plait.scheduler.speculation import DraftPolicy, Speculation
from plait.scheduler.waiting import Waiting
from plait.sizes import ramps

# Ids from here down belong to no client. -1 marks a free row.
_CATCH_UP_ID = -2
# While nothing arrives or ends, a queue that could not move is looked at only this often.
_ROUND_SECONDS = 0.25


class Scheduler:
    """Each step, computed tokens catch up with known tokens. `Policy` says whose come first.

    `schedule` may run ahead of `update`, which must be given the plans in their order.
    """

    def __init__(
        self,
        cache: CacheManager,
        limits: Limits,
        speculation: Speculation | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.cache = cache
        self.limits = limits
        self.preemptions = 0
        self.generated_tokens = 0
        self.policy, self.clock = Policy(limits), clock
        self._rows = Rows(limits.num_rows)
        self._waiting = Waiting(cache, limits)
        self._running: dict[int, Running] = {}
        self._prefilling: dict[int, Running] = {}
        """Those of `_running` whose prefill has not come back yet."""
        self._aborted: dict[int, Running] = {}
        """Those of `_running` that stay only until their chunks have come back to be cached."""
        self._stale_plans = 0
        """In flight with a request that is queued again, and would be taken for its new run."""
        self._planner = Planner(cache, self._rows, self._running, limits.stages > 1)
        self.draft_policy = DraftPolicy(speculation, limits) if speculation else None
        self._plans_in_flight = 0
        self._row_freed_at = self._next_round_at = clock()
        self._to_pause: list[Running] = []

    @property
    def num_waiting(self) -> int:
        return len(self._waiting)

    @property
    def num_running(self) -> int:
        return len(self._running)

    @property
    def waiting_reasons(self) -> dict[str, int]:
        return self._waiting.reasons()

    @property
    def capacity(self) -> Capacity:
        return Capacity.of(self.cache, self.limits)

    def add(self, request: Request) -> None:
        """Queue `request`, or raise RequestError if it could never finish."""
        max_length = self.capacity.max_length(len(request.prompt), request.max_tokens)
        sequence = Sequence(request, request.keys, max_length, self.clock())
        self._end_catch_up_unless_for(sequence)
        self._queue(sequence)
        for leader in self._prefilling.values():
            self._expect_forks(leader, [sequence])

    def supply_image(self, request_id: int, index: int, patches: Patches) -> None:
        running = self._running.get(request_id)
        sequence = running.sequence if running else self._waiting.get(request_id)
        if sequence and sequence.images:
            sequence.images.supply(index, patches)
            self._next_round_at = self.clock()

    def take_wanted_images(self) -> list[tuple[int, int]]:
        """Requests that need patches, each with the index of the image. Each is given once."""
        wanted, self._waiting.wanted_images = self._waiting.wanted_images, []
        for request_id, running in list(self._prefilling.items()):
            sequence, computed = running.sequence, int(self._rows.computed[running.row])
            if request_id in self._aborted:
                continue
            if not (sequence.images and (indices := sequence.images.to_ask_for(computed))):
                continue
            if ticket := sequence.request.export:
                # Its decode worker has more of the prompt cached, and will compute the rest.
                self.cache.tiers.exchange.withdraw(ticket)
            if ticket or request_id <= _CATCH_UP_ID:
                self.abort(request_id, may_go_on=False)
            else:
                wanted += [(request_id, index) for index in indices]
        return wanted

    def abort(self, request_id: int, *, may_go_on: bool = True) -> None:
        """Forget a request. One that has already finished is ignored.

        A client that gives up on a long prompt and tries again should get further. So if it
        `may_go_on`, a prompt is computed up to the next place where one may resume.
        """
        if running := self._running.get(request_id):
            sequence, table, row = running.sequence, self._rows, running.row
            if table.decoding[row] and not (may_go_on and request_id in self._prefilling):
                self._end(running)
                return
            table.decoding[row], length = False, len(sequence.tokens)
            computed = min(int(table.computed[row]), length)
            sequence.cut_at = self._place_to_resume(running, computed) if may_go_on else computed
            if sequence.cut_at == running.committed:
                self._end(running, sequence.tokens[:computed] if computed < length else NO_IDS)
                return
            self._aborted[request_id] = running
            if sequence.cut_at == computed:
                self._prefilling.pop(request_id, None)
        elif (queued := self._waiting.pop(request_id)) and queued.lease:
            self.cache.release(queued.lease)

    def cut_short(self, request_id: int, length: int) -> None:
        """End a request after `length` tokens that it has already produced: at a stop string."""
        running = self._running.get(request_id)
        if running is None or self._rows.computed[running.row] < length - 1:
            self.abort(request_id)
            return
        kept = self._rows.tokens_of(running.row)[: length - 1]
        overran = self.cache.spec.state_bytes and self._rows.computed[running.row] >= length
        sequence = self._vacate(running)
        shareable = self.cache.keeps_replies and running.lease.may_share(len(kept))
        if overran and shareable and not self._running and not self._waiting:
            # A state cannot be rewound, but an idle engine can afford to compute it again.
            self.cache.pause(running.lease, NO_IDS)
            silent = replace(sequence.request, id=_CATCH_UP_ID - request_id)
            self._queue(Sequence(silent, kept, length, self.clock(), running.lease, is_urgent=True))
        else:
            kept = NO_IDS if overran else kept
            self._planner.write_back(running, len(kept))
            self.cache.release(running.lease, kept)
            self._waiting.returns.ended(running.lease, self.clock())

    def abort_all(self) -> None:
        for request_id in [*(one.request.id for one in self._waiting), *self._running]:
            self.abort(request_id, may_go_on=False)

    def check_resize(self, budget_bytes: int) -> None:
        """Raises ConfigError if an accepted request could not finish within this device budget."""
        running = [(one.sequence, int(self._rows.known[one.row])) for one in self._running.values()]
        accepted = running + [(one, len(one.tokens)) for one in self._waiting]
        # One that asked for as many tokens as fit needs only those that it may already have.
        ahead = self._plans_in_flight + 1
        lengths = (
            one.max_length if one.request.max_tokens else min(one.max_length, length + ahead)
            for one, length in accepted
        )
        needed = max(lengths, default=2) - 1
        needed += self.limits.extra_tokens(needed, self.cache.spec.page_size)
        needed_bytes = self.cache.bytes_for(needed)
        if needed_bytes > budget_bytes:
            raise too_small(budget_bytes, needed_bytes)

    def resize(self, budget_bytes: int) -> None:
        self.check_resize(budget_bytes)
        self.cache.resize("device", budget_bytes)
        longest = self.capacity.max_cached_len
        for sequence in (*(one.sequence for one in self._running.values()), *self._waiting):
            sequence.max_length = min(sequence.max_length, longest)
        np.minimum(self._rows.max_length, longest, out=self._rows.max_length)

    def schedule(self) -> Plan | None:
        """The next step, or None if there is nothing to do before the next `update`."""
        if self._to_pause and self._plans_in_flight:
            return None
        while self._to_pause:
            if (running := self._to_pause.pop()).sequence.request.id in self._running:
                self._preempt(running, is_urgent=False)
        rows = self._make_room_for_decodes()
        if rows is None:
            return None
        if self.limits.stages > 1:
            rows = self._rows.next_turn(rows, self.limits.stages)
        self._admit(len(rows))
        decodes = self._with_drafts(rows) or Decodes(rows)
        prefills = self._choose_prefills(decodes.num_tokens)
        if not len(rows) and not prefills:
            return None
        self._plans_in_flight += 1
        return self._planner.build(decodes, prefills)

    def learn_time(self, plan: Plan, seconds: float) -> None:
        self.policy.times.learn(plan, seconds, self.clock())
        if self.draft_policy:
            self.draft_policy.costs.learn(plan, seconds)

    def take_ops(self) -> list[Op]:
        """The cache's operations, for when there is no plan to carry them."""
        return self._planner.take_ops()

    def update(self, plan: Plan, result: StepResult) -> Progress:
        self._plans_in_flight -= 1
        self._stale_plans = max(0, self._stale_plans - 1)
        broken = plan.request_ids[result.not_finite].tolist()
        failed = [request_id for request_id in broken if self._fail(request_id)]
        reuse = self._commit_prefills(plan)
        queued = {key: self._running[key].sequence.queued_seconds or 0.0 for key in reuse}
        table = self._rows
        rows, request_ids = plan.rows[plan.sampled], plan.request_ids[plan.sampled]
        # A request may have finished or been aborted since this plan was made.
        taken = live = table.request_ids[rows] == request_ids
        rows, request_ids = rows[live], request_ids[live]
        if result.kept is None:
            owners, last = request_ids, result.tokens[live]
            table.append(rows, last)
            if self.draft_policy:
                self.draft_policy.rest(rows)
        else:
            assert self.draft_policy
            draws, kept = plan.draws, result.kept[live]
            taken, drafted = ramps(draws) < (result.kept * live).repeat(draws), draws[live] - 1
            owners, last = request_ids.repeat(kept), result.tokens[taken][kept.cumsum() - 1]
            table.accept(rows, result.tokens[taken], kept, drafted)
            self.draft_policy.learn(rows, drafted, kept - 1)
            if result.next_drafts is not None:
                decoded = np.flatnonzero(live[: plan.num_decodes])
                self.draft_policy.keep(rows[: len(decoded)], result.next_drafts[decoded], table)
        self.generated_tokens += len(owners)
        stopped = (table.stop_ids[rows, : table.most_stop_ids] == last[:, None]).any(axis=1)
        finished: dict[int, FinishReason] = {}
        for index in np.flatnonzero(stopped | (table.known[rows] == table.max_length[rows])):
            request_id, row = int(request_ids[index]), rows[index]
            finished[request_id] = "stop" if stopped[index] else "length"
            running = self._running[request_id]
            self._end(running, table.tokens_of(row)[:-1])
            self._waiting.returns.ended(running.lease, self.clock())
        logprobs = result.logprobs and result.logprobs.select(taken)
        scores = {
            int(plan.request_ids[index]): (int(plan.starts[index]) + 1, found)
            for (index, _, _), found in zip(plan.scorings, result.scores, strict=True)
            if index not in result.not_finite
        }
        tokens = result.tokens[taken]
        return Progress(owners, tokens, logprobs, reuse, finished, scores, {}, queued, failed)

    def _place_to_resume(self, running: Running, computed: int) -> int:
        lease, spec = running.lease, self.cache.spec
        if computed == lease.hit_length or not spec.state_bytes:
            return computed
        reach = min(computed + Prompt(running, computed).ready + 1, len(running.sequence.tokens))
        ahead, block = range(computed, reach), spec.block_tokens
        return next((at for at in ahead if lease.boundaries.may_resume_at(at, block)), computed)

    def _prompts(self) -> list[Prompt]:
        every = (
            Prompt(one, int(self._rows.computed[one.row])) for one in self._prefilling.values()
        )
        return [prompt for prompt in every if prompt.is_worth_a_step]

    def _choose_prefills(self, num_decodes: int) -> list[Prefill]:
        if not self._prefilling:
            return []
        prefills, prompts = [], self._prompts()
        for index, ((running, start), count) in enumerate(self.policy.chunks(prompts, num_decodes)):
            prefills.append(Prefill(running, start, start + count))
            self.cache.reserve_snapshots(
                running.lease, start, start + count, len(prompts) - index - 1
            )
        return prefills

    def _with_drafts(self, rows: Ints) -> Decodes | None:
        """Nothing is preempted for drafts."""
        table, num_prompts = self._rows, len(self._prefilling)
        if not (self.draft_policy and len(rows)):
            return None
        left = np.minimum((table.max_length - table.computed)[rows] - 1, self.cache.spec.page_size)
        decodes = self.draft_policy.choose(rows, left - 1, num_prompts, table)
        if decodes.counts is None:
            return None
        ends = table.computed[rows] + decodes.counts + self.draft_policy.tokens_ahead
        while len(short := rows[np.minimum(ends, self.limits.max_seq_len) > table.room[rows]]):
            if not self._add_pages(short):
                return None
        return decodes

    def _make_room_for_decodes(self) -> Ints | None:
        """The rows that decode this step, or None if what is in flight must land first."""
        table = self._rows
        while True:
            rows = np.flatnonzero(table.decoding & (table.computed < table.max_length - 1))
            if self.limits.stages > 1:
                # The first stage learns a token from the plan, so it must have come back.
                rows = rows[table.computed[rows] < table.known[rows]]
            short = rows[table.computed[rows] == table.room[rows]]
            if self._add_pages(short):
                return rows
            # That may free memory, and a preempted request must know all its tokens.
            if self._plans_in_flight or self.cache.tiers.num_local_transfers:
                return None
            growing = [self._running[key].lease for key in table.request_ids[short].tolist()]
            blocking = (r for r in self._running.values() if self.cache.blocks(r.lease, growing))
            self._preempt(self.policy.to_pause_for_pages(blocking), is_urgent=True)

    def _add_pages(self, rows: Ints) -> bool:
        growing = [
            self._running[request_id] for request_id in self._rows.request_ids[rows].tolist()
        ]
        if growing and not self.cache.add_pages([running.lease for running in growing]):
            return False
        for running in growing:
            self._rows.room[running.row] = running.lease.room
        self._planner.grown.update(growing)
        return True

    def _preempt(self, running: Running, *, is_urgent: bool) -> None:
        sequence, table, row = running.sequence, self._rows, running.row
        if sequence.request.id in self._aborted:
            self.abort(sequence.request.id, may_go_on=False)
            return
        if sequence.request.export:
            # Its offers hold the memory. The decode worker will compute it instead.
            self.abort(sequence.request.id, may_go_on=False)
            self.cache.tiers.exchange.withdraw(sequence.request.export)
            return
        self._planner.write_back(running, int(table.computed[row]))
        sequence.tokens = table.tokens_of(row)
        # Its work stays as a snapshot, to resume from unless the memory is really needed.
        self.cache.pause(running.lease, sequence.tokens[: table.computed[row]])
        self._vacate(running)
        sequence.since, sequence.is_urgent, sequence.has_had_turn = (
            self.clock(),
            is_urgent,
            not is_urgent,
        )
        self._queue(sequence)
        self.preemptions += 1

    def _fail(self, request_id: int) -> bool:
        """Drop a request whose numbers are not finite. Returns whether to tell its client."""
        if (running := self._running.get(request_id)) is None:
            return False
        sequence, hit_length = running.sequence, running.lease.hit_length
        aborted, prefilling = request_id in self._aborted, request_id in self._prefilling
        self.cache.discard(running.lease)
        self._vacate(running)
        if sequence.request.export:
            # The decode worker will compute it, and find out for itself.
            self.cache.tiers.exchange.withdraw(sequence.request.export)
        elif prefilling and hit_length and not (aborted or sequence.suspect_length):
            # The fault may lie in what it resumed from, such as a file of an earlier release.
            sequence.lease, sequence.suspect_length = None, hit_length
            sequence.is_urgent = True
            self._queue(sequence)
            self._stale_plans = self._plans_in_flight
        else:
            return not aborted
        return False

    def _end(self, running: Running, tokens: Ints = NO_IDS) -> None:
        self._planner.write_back(running, len(tokens))
        self.cache.release(running.lease, tokens)
        self._vacate(running)

    def _vacate(self, running: Running) -> Sequence:
        request_id = running.sequence.request.id
        self._rows.give_back(running.row)
        self._row_freed_at = self._next_round_at = self.clock()
        del self._running[request_id]
        self._prefilling.pop(request_id, None)
        self._aborted.pop(request_id, None)
        self._planner.grown.discard(running)
        self._planner.admissions.pop(running.row, None)
        return running.sequence

    def _end_catch_up_unless_for(self, sequence: Sequence) -> None:
        """A catch-up holds up the queue, which is worth it only for those that will hit it."""
        first = next((one.sequence for one in self._running.values()), None)
        first = first or next(iter(self._waiting), None)
        if first and first.request.id <= _CATCH_UP_ID:
            length, request = len(first.tokens), sequence.request
            may_hit = request.boundaries.may_resume_at(length, self.cache.spec.block_tokens)
            is_prefix = np.array_equal(sequence.tokens[:length], first.tokens)
            if not (may_hit and is_prefix and first.request.salt == request.salt):
                self.abort(first.request.id, may_go_on=False)

    def _queue(self, sequence: Sequence) -> None:
        self._waiting.push(sequence)
        self._next_round_at = self.clock()

    def _admit(self, num_decodes: int) -> None:
        """Start waiting requests while the step has tokens left for them."""
        # What arrives after an abort or during a catch-up is likely to hit what that leaves.
        catching_up = next(iter(self._running), 0) <= _CATCH_UP_ID
        if not self._waiting or self._aborted or self._stale_plans or catching_up:
            return
        now, num_running = self.clock(), len(self._running)
        if num_decodes and now < self._next_round_at:
            return

        def start(sequence: Sequence) -> Prompt | None:
            running, request = self._start(sequence, now), sequence.request
            if request.export and self._export(running, running.committed):
                return None
            tokens = sequence.inputs(0, len(sequence.tokens))
            admission = Admission(running.row, request.sampling, tokens, len(request.prompt))
            self._planner.admissions[running.row] = admission
            return Prompt(running, running.committed)

        batch = Batch(self._running.values(), self._prefilling.values())
        this = Round(self.cache, self.limits, self.policy, self._waiting, batch, now)
        if this.queue[0].request.id <= _CATCH_UP_ID:
            del this.queue[1:]
        this.run(self._prompts(), self.policy.tokens_in_step(num_decodes), start)
        started = len(self._running) > num_running
        if not (started or this.is_about_to_move):
            self._next_round_at = now + _ROUND_SECONDS
        if self.limits.max_wait and not started:
            self._choose_who_yields(this, now)

    def _choose_who_yields(self, this: Round, now: float) -> None:
        decoding = [one for key, one in self._running.items() if key not in self._prefilling]
        if this.starved:
            self._to_pause = self.policy.to_pause_for_memory(
                decoding, now - self._row_freed_at, now
            )
        elif self._rows.full:
            queue = [one for one in this.queue if not one.awaited]
            self._to_pause = self.policy.to_pause_for_rows(
                queue, decoding, now - self._row_freed_at, now
            )

    def _start(self, sequence: Sequence, now: float) -> Running:
        request_id, lease = sequence.request.id, sequence.lease
        assert lease
        running = Running(sequence, lease, self._rows.take(sequence, lease), lease.hit_length, now)
        self._waiting.pop(request_id)
        self._row_freed_at = now
        if sequence.images:
            sequence.images.start_at(lease.hit_length)
        if sequence.queued_seconds is None:
            sequence.queued_seconds = now - sequence.since
        others = [other.sequence for other in self._prefilling.values()]
        self._expect_forks(running, [*others, *self._waiting.front()])
        self._running[request_id] = self._prefilling[request_id] = running
        self._planner.grown.add(running)
        if self.draft_policy:
            self.draft_policy.start(running.row)
        return running

    def _export(self, running: Running, computed: int) -> bool:
        """Returns whether that ended it."""
        if ended := exports.offer_computed(self.cache, running, computed):
            self._end(running, running.sequence.tokens[:computed])
        return ended

    def _expect_forks(self, running: Running, others: list[Sequence]) -> None:
        hit_length, computed = running.lease.hit_length, self._rows.computed[running.row]
        block = self.cache.spec.block_tokens
        found = (forks.fork_between(running.sequence, other, hit_length, block) for other in others)
        for fork in sorted(set(filter(None, found))):
            if fork > computed:
                self.cache.expect_fork(running.lease, fork)

    def _commit_prefills(self, plan: Plan) -> dict[int, Reuse]:
        """Publish what `plan` wrote. Returns the reuse of requests that got their first token."""
        reuse = {}
        for index in range(plan.num_decodes, len(plan.rows)):
            request_id = int(plan.request_ids[index])
            running = self._prefilling.get(request_id) or self._aborted.get(request_id)
            if running is None:
                continue
            sequence, end = running.sequence, int(plan.starts[index] + plan.counts[index])
            self.cache.commit(running.lease, sequence.tokens[:end])
            running.committed = end
            if request_id in self._aborted:
                self.abort(request_id, may_go_on=request_id in self._prefilling)
            elif sequence.request.export:
                self._export(running, end)
            elif end == len(sequence.tokens):
                del self._prefilling[request_id]
                running.since = self._next_round_at = self.clock()
                if sequence.suspect_length:
                    self.cache.clear(
                        sequence.tokens[: sequence.suspect_length], sequence.request.salt
                    )
                if end == len(sequence.request.prompt) and running.lease.reuse:
                    reuse[request_id] = running.lease.reuse
                if pruning := self.limits.pruning_of(end):
                    self._prune(running, end - pruning.kept_tokens)
        return reuse

    def _prune(self, running: Running, dropped: int) -> None:
        self.cache.prune(running.lease, dropped)
        self._rows.room[running.row] = running.lease.room
        self._rows.dropped[running.row], self._rows.decoding[running.row] = dropped, True
        running.pages_sent = 0
        self._planner.grown.add(running)
