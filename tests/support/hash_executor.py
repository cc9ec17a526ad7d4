"""An executor whose slots hold hashes of the prefixes they stand for, checked at every read."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from plait.cache import (
    CacheArray,
    CacheManager,
    CacheSpec,
    Copy,
    Discard,
    Domains,
    Kind,
    Partition,
    Transfer,
    Transferred,
)
from plait.cache.ops import WriteBack
from plait.engine.engine import Engine
from plait.scheduler.limits import Limits
from plait.scheduler.plan import StepResult
from plait.scheduler.scheduler import Scheduler
from plait.scheduler.speculation import Speculation

VOCAB, PAGE, CHUNK_BYTES, SPAN = 5, 4, 256, 10**6
STEP_SECONDS, TOKEN_SECONDS = 0.01, 0.001
KV = CacheArray("kv", Kind.PAGE, (8,), "float32")  # 128 bytes a page
STATE = CacheArray("state", Kind.STATE, (160,), "float32")  # 640 bytes, straddling chunks


class Rubbish(NamedTuple):
    """Only the request that wrote it may read it."""

    request_id: int


def prefix_hashes(salt, tokens):
    """Entry i stands for the first i tokens."""
    hashes = [sum(salt.encode())]
    for token in tokens:
        hashes.append((hashes[-1] * 1_000_003 + int(token) + 1) % (2**61 - 1))
    return hashes


def next_token(prefix_hash):
    return prefix_hash // 7 % VOCAB


def expected_reply(request, max_length):
    tokens = request.prompt.tolist()
    while len(tokens) < max_length:
        tokens.append(next_token(prefix_hashes(request.salt, tokens)[-1]))
        if tokens[-1] in request.sampling.stop_ids:
            break
    return tokens[len(request.prompt) :]


def _guess(tokens, count):
    """Mostly right, for requests with no salt."""
    known = list(tokens)
    for _ in range(count):
        own = prefix_hashes("", known)[-1]
        known.append((next_token(own) + (own % 11 < 2)) % VOCAB)
    return np.array(known[-count:], np.int32)


def _mostly_right(tokens, count):
    return _guess(tokens.tolist(), count) if len(tokens) % 7 else None


class HashExecutor:
    def __init__(self, spec):
        self.spec, self.salts = spec, {}
        self.slots = {kind: {} for kind in Kind}
        self.capacity = {}
        self.table, self.rows, self.stopped = {}, {}, set()
        self.prefilled, self.pruning, self.exact = 0, None, {}
        self.logs = {}
        """By row: what its slot holds, and the length and state that its decodes reached."""
        self.stores = {"host": {}, "disk": {}}
        self.records, self.queued, self.reports = {}, [], []
        self.late = False
        """Transfers wait for `run_transfers`, unless the engine has nothing else to do."""
        self.pipelined, self.waits, self.now = False, 0, 0.0
        self.doomed = set()
        """Requests whose steps write rubbish from now on, and report that."""
        self.with_peers, self.withdrawn, self.exports = [], set(), {}
        """No wait ends a transfer with a peer, which may be frozen: only `answer` does."""

    def is_mapped(self, kind, slot):
        domain, place = divmod(slot - 1, SPAN)
        return place < self.capacity.get((kind, domain), 0)

    def poll(self, wait_seconds):
        if wait_seconds or not self.late:
            self.run_transfers()
        reports, self.reports = self.reports, []
        self.waits = self.waits + 1 if wait_seconds >= 1 and not reports else 0
        assert self.waits < 100, "the engine is waiting for a peer"
        return reports

    def answer(self, op, fail=False):
        """End a fetch, or an offer that was withdrawn. A failure leaves rubbish behind."""
        self.with_peers = [other for other in self.with_peers if other is not op]
        errand = op.errand
        if op.target == "peer":
            assert errand.ticket in self.withdrawn
            self.read_offer(op)
            self.reports.append(Transferred(op.id))
            return
        hashes = prefix_hashes(errand.salt, errand.tokens[: errand.length])
        for kind, slot, offset, at in self._cells(op.pages, op.states[1], errand.length):
            assert self.is_mapped(kind, slot)
            self.slots[kind].setdefault(slot, {})[offset] = None if fail else hashes[at]
        failed, reuse = frozenset([errand.ticket] * fail), (0, 0, 0, errand.length + 1, 0, 0)
        self.reports.append(Transferred(op.id, failed, () if fail else reuse))

    def read_offer(self, op):
        request = self.exports[op.errand.ticket]
        hashes = prefix_hashes(request.salt, request.prompt)
        for kind, slot, offset, at in self._cells(op.pages[::-1], op.states[0], op.errand.length):
            assert self.slots[kind][slot][offset] == hashes[at]

    def collect(self, ticket):
        """Read what is on offer, as a decode worker would. Returns whether that is everything."""
        offers = [op for op in self.with_peers if op.errand.ticket == ticket]
        for op in offers:
            self.read_offer(op)
        if not (offers and offers[-1].errand.reuse):
            return False
        length, spec = len(self.exports[ticket].prompt) - 1, self.spec
        pages = [index for op in offers for index in op.pages[1].tolist()]
        assert pages == list(range(spec.pages_for(length) * bool(spec.kv_bytes_per_token)))
        assert offers[-1].errand.length == length
        assert offers[-1].states.shape[1] == bool(spec.state_bytes)
        return True

    def _cells(self, pages, states, length):
        """Each with the length of the prefix that it stands for."""
        for index, slot in pages.T.tolist():
            for at in range(index * PAGE, min(length, (index + 1) * PAGE)):
                yield Kind.PAGE, slot, at % PAGE, at + 1
        for slot in states.tolist():
            yield Kind.STATE, slot, 0, length

    def run_transfers(self, count=None, fail=False):
        """Bytes move only now, so a slot that was given away too early shows."""
        due, self.queued = self.queued[:count], self.queued[count:] if count else []
        for op in due:
            if isinstance(op, Discard):
                for key in op.keys:
                    self.stores[op.tier].pop(key, None)
                    self.records.pop(key, None)
            else:
                self.reports.append(Transferred(op.id, self._transfer(op, fail)))

    def _transfer(self, op, fail):
        on_disk = "disk" in (op.source, op.target)
        for kind, places in zip(Kind, (op.pages, op.states), strict=True):
            source, target = (self.stores.get(t, self.slots[kind]) for t in (op.source, op.target))
            for index, (old, new) in enumerate(places.T.tolist()):
                if op.source == "disk" and (fail or old not in source):
                    return frozenset([old])
                if on_disk and fail:
                    return frozenset([*places[1, index:].tolist(), op.record.key])
                assert op.target != "device" or self.is_mapped(kind, new)
                target[new] = dict(source[old])
        if op.record:
            self.records[op.record.key] = op.record
        return frozenset()

    def settle(self):
        self.run_transfers()

    def max_budget_bytes(self, tier):
        return 2**40

    def reserve(self, budget_bytes):
        return True

    def close(self):
        pass

    def apply(self, ops):
        for op in ops:
            if isinstance(op, Discard) and op.tier == "peer":
                self.withdrawn.update(op.keys)
            elif isinstance(op, Transfer) and op.errand:
                assert op.errand.ticket not in self.withdrawn, "nobody would ever end it"
                self.with_peers.append(op)
            elif isinstance(op, Transfer | Discard):
                self.queued.append(op)
            elif isinstance(op, Copy | Partition):
                self._apply(op)
            elif isinstance(op, WriteBack):
                stored, length, state = self.logs.pop(op.row)
                own = self.slots[Kind.STATE][op.slot]
                assert isinstance(own[0], Rubbish) or (own[0], op.length) == (stored, length)
                own[0] = own[0] if isinstance(own[0], Rubbish) else state

    def submit(self, plan, masks=None):
        plan = replace(plan, starts=plan.starts.copy())
        self.apply(plan.ops)
        for admission in plan.admissions:
            self.rows[admission.row] = admission.tokens.tolist(), admission.sampling.stop_ids
            self.stopped.discard(admission.row)
            self.logs.pop(admission.row, None)
            kept_tokens = self.pruning.kept_tokens if self.pruning else 10**9
            self.exact[admission.row] = max(kept_tokens, len(admission.tokens))
        for row, index, slot in plan.table_updates.T.tolist():
            self.table[row, index] = slot
        self.prefilled += len(plan.tokens)
        seconds = STEP_SECONDS + len(plan.tokens) * TOKEN_SECONDS
        self.now += seconds
        self._check_no_state_is_shared(plan)
        # Any order within a step must do, so nothing may be read that the same step writes.
        writes, sampled, kept, given = [], [], [], iter(plan.tokens.tolist())
        broken = [at for at, key in enumerate(plan.request_ids) if key in self.doomed]
        for index, row in enumerate(plan.rows.tolist()):
            (history, stop_ids), own_id = self.rows[row], plan.request_ids[index]
            lag = plan.starts[index] + 1 - len(history) if index < plan.num_decodes else 0
            assert 0 <= lag <= plan.max_lag
            plan.starts[index] -= lag
            start, end = plan.starts[index], plan.starts[index] + plan.counts[index]
            drafts = []
            if index >= plan.num_decodes:
                assert [next(given) for _ in range(start, end)] == history[start:end]
            elif self.pipelined:
                # The first stage sees nothing sampled: neither the token, nor that it is a stop.
                assert plan.last_tokens[index] == history[start] and row not in self.stopped
            if plan.width > 1 and index < plan.num_decodes:
                drafts = plan.copies[index, max(0, plan.width - lag) :][: end - start - 1].tolist()
            hashes = prefix_hashes(self.salts[max(own_id, -2 - own_id)], history[:end] + drafts)
            drawn = [next_token(one) for one in hashes[-1 - len(drafts) :]]
            # Approximate contents are marked, so that any other reader fails.
            hashes = [-one if at > self.exact[row] else one for at, one in enumerate(hashes)]
            first_write = len(writes)
            writes += self._attend(plan, index, hashes)
            count = 1
            while count <= len(drafts) and drawn[count - 1] == drafts[count - 1] not in stop_ids:
                count += 1
            if row not in self.stopped:
                writes += self._recur(plan, index, hashes[: len(hashes) - len(drawn) + count])
            if index in broken:
                writes[first_write:] = [(*one[:3], Rubbish(own_id)) for one in writes[first_write:]]
            if index in plan.sampled:
                assert end == len(history) + len(drafts)
                history += drawn[:count]
                sampled += drawn
                kept.append(count)
                if history[-1] in stop_ids:
                    self.stopped.add(row)
        assert len({write[:3] for write in writes}) == len(writes), "two writers"
        for kind, slot, offset, value in writes:
            assert self.is_mapped(kind, slot)
            self.slots[kind].setdefault(slot, {})[offset] = value
        counts = np.array(kept, np.int32) if plan.width > 1 else None
        result = StepResult(np.array(sampled, np.int32), None, [], counts, broken, seconds=seconds)
        if self.pipelined and plan.width > 1:
            rows = plan.rows[: plan.num_decodes].tolist()
            result = replace(result, next_drafts=np.array([self._draft(plan, row) for row in rows]))
        return lambda: result

    def _draft(self, plan, row):
        """As a pipeline's head does, which writes KV for all of its drafts but the last two."""
        history = self.rows[row][0]
        dropped = plan.dropped[plan.rows == row][0]
        for at in range(len(history) - 1, len(history) + plan.width - 3):
            if self.spec.kv_bytes_per_token:
                slot = self.table[row, (at - dropped) // PAGE]
                assert self.is_mapped(Kind.PAGE, slot)
                self.slots[Kind.PAGE].setdefault(slot, {})[(at - dropped) % PAGE] = None
        return _guess(history, plan.width - 1)

    def _attend(self, plan, index, hashes):
        if not self.spec.kv_bytes_per_token:
            return []
        row, start, dropped = plan.rows[index], plan.starts[index], plan.dropped[index]
        stored = hashes[1 + dropped :]
        if dropped:
            stored[: self.pruning.kept_tokens] = [
                -one for one in stored[: self.pruning.kept_tokens]
            ]
        for at in range(start - dropped):
            found = self.slots[Kind.PAGE][self.table[row, at // PAGE]][at % PAGE]
            assert found in (stored[at], Rubbish(plan.request_ids[index]))
        written = list(enumerate(stored))[start - dropped :]
        if index in plan.pruned:
            assert plan.counts[index] >= self.pruning.window
            spare = self.spec.pages_for(len(stored)) * PAGE
            written += enumerate((-one for one in stored[-self.pruning.kept_tokens :]), spare)
        return [(Kind.PAGE, self.table[row, at // PAGE], at % PAGE, one) for at, one in written]

    def _recur(self, plan, index, hashes):
        if not self.spec.state_bytes:
            return []
        start, source = plan.starts[index], plan.sources[index]
        assert plan.domains is None or plan.domains[index] == (plan.targets[index] - 1) // SPAN
        row, current = plan.rows[index], hashes[start]
        stored, length, state = self.logs.get(row, (current, start, current))
        assert (length, state) == (start, current)
        allowed = stored, Rubbish(plan.request_ids[index])
        assert self.slots[Kind.STATE][source][0] in allowed if start else source == 0
        if index < plan.num_decodes:
            assert source == plan.targets[index]
            # Now and then, a step stores the state that it starts from.
            stored = stored if start % 5 else current
            self.logs[row] = stored, len(hashes) - 1, hashes[-1]
            return [(Kind.STATE, source, 0, stored)]
        own = [(at, slot) for which, at, slot in plan.snapshots.T.tolist() if which == index]
        assert all(start < at < len(hashes) for at, _ in own)
        return [(Kind.STATE, slot, 0, hashes[at]) for at, slot in [*own, (-1, plan.targets[index])]]

    def _check_no_state_is_shared(self, plan):
        foreign = set(plan.sources[plan.sources != plan.targets].tolist()) - {0}
        assert not foreign & {*plan.targets.tolist(), *plan.snapshots[2].tolist()}

    def _apply(self, op):
        if isinstance(op, Copy):
            slots = self.slots[op.kind]
            assert all(self.is_mapped(op.kind, slot) for slot in (*op.sources, *op.targets))
            for source, target in zip(op.sources.tolist(), op.targets.tolist(), strict=True):
                slots[target] = dict(slots.get(source, {}))
                for moving in self.queued + self.with_peers if op.is_move else ():
                    if isinstance(moving, Transfer) and "device" in (moving.source, moving.target):
                        own = (moving.pages, moving.states)[op.kind][int(moving.target == "device")]
                        own[own == source] = target
            return
        assert sum(op.pool_chunks) <= op.total_chunks
        for kind in Kind:
            most = op.pool_chunks[kind] * CHUNK_BYTES // (self.spec.slot_bytes(kind) or 1)
            assert op.pool_slots[kind] <= most
            self.capacity[kind, op.domain] = op.pool_slots[kind]
            self.slots[kind] = {
                k: v for k, v in self.slots[kind].items() if self.is_mapped(kind, k)
            }


class HashedEngine(Engine):
    """Keeps what each request has received."""

    def __init__(
        self,
        arrays=(KV, STATE),
        chunks=400,
        rows=8,
        batch_tokens=64,
        depth=2,
        drafts=0,
        pruning=None,
        domains=1,
        stages=1,
        match_tokens=64,
        max_wait=0,
        step_seconds=math.inf,
        **cache_options,
    ):
        spec = CacheSpec(arrays, PAGE, match_tokens)
        cache_options["domains"] = Domains(domains, (SPAN, SPAN))
        cache = CacheManager(spec, chunks * CHUNK_BYTES, CHUNK_BYTES, **cache_options)
        speculation = Speculation(drafts, _mostly_right, stages > 1, 0.02, 0) if drafts else None
        limits = Limits(rows, batch_tokens, 4096, pruning, stages, max_wait, step_seconds)
        executor = HashExecutor(spec)
        scheduler = Scheduler(cache, limits, speculation, lambda: executor.now)
        super().__init__(scheduler, executor, depth + stages - 1)
        self._start, scheduler._start = scheduler._start, self._start_in_turn
        self.executor.pruning, self.executor.pipelined = pruning, stages > 1
        self.open, self.replies, self.reuse = {}, {}, {}
        self.orders = {}
        """The request of each ticket that a decode worker still waits for."""

    def add(self, request):
        length = self.scheduler.capacity.max_length(len(request.prompt), request.max_tokens)
        self.scheduler.add(request)
        self.executor.salts[request.id] = request.salt
        if request.export:
            self.executor.exports[request.export], self.orders[request.export] = request, request.id
            self.replies[request.id] = []
            return
        self.open[request.id], self.replies[request.id] = expected_reply(request, length), []

    def _start_in_turn(self, sequence, now):
        """Only one that waits for its own prefix may be passed once it is overdue."""
        for other in self.scheduler._waiting:
            is_earlier = other.since < sequence.since and not sequence.is_urgent
            if is_earlier and now - other.since >= self.scheduler.limits.max_wait:
                assert other.reason in ("loading", "shared_prefix"), "passed for too long"
        return self._start(sequence, now)

    def end_step(self):
        if self.is_stepping or self.cache.tiers.num_transfers:
            return super().end_step()
        self.executor.now += STEP_SECONDS
        return None

    def hang_up(self, ticket):
        self.withdraw(self.orders.pop(ticket), ticket)

    def let_peers_answer(self, count=None, fail=False):
        executor = self.executor
        for ticket in list(self.orders)[:count]:
            if ticket in executor.withdrawn or executor.collect(ticket):
                self.hang_up(ticket)
        due = [
            op
            for op in executor.with_peers
            if op.source == "peer" or op.errand.ticket in executor.withdrawn
        ]
        for op in due[:count]:
            executor.answer(op, fail)

    def abort(self, request_id):
        self.scheduler.abort(request_id)
        del self.open[request_id]

    def step(self):
        progress = super().step()
        for request_id in progress.not_finite if progress else ():
            assert request_id in self.executor.doomed
            del self.open[request_id]
        for index, request_id in enumerate(progress.request_ids.tolist() if progress else ()):
            if request_id < 0:
                continue
            self.replies[request_id].append(int(progress.tokens[index]))
            if request_id in progress.reuse:
                self.reuse[request_id] = progress.reuse[request_id]
            assert (
                self.replies[request_id] == self.open[request_id][: len(self.replies[request_id])]
            )
            if (
                request_id in progress.finished
                and request_id not in progress.request_ids[index + 1 :]
            ):
                assert self.replies[request_id] == self.open.pop(request_id)
                assert request_id in self.reuse
        return progress

    @property
    def hits(self):
        return {request_id: reuse.cached for request_id, reuse in self.reuse.items()}

    def finish(self):
        for _ in range(50_000):
            if not (self.busy or self.orders):
                break
            self.step()
            self.let_peers_answer()
        assert not self.open and not self.orders, "a request never finished"
        assert self.cache.tiers.memory.active_bytes == 0
