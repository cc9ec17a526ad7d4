"""Writes the scheduler's decisions out as a plan."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from plait.cache.manager import CacheManager
from plait.cache.ops import Copy, Op, WriteBack
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints, Kind
from plait.scheduler.images import PromptImages
from plait.scheduler.plan import Admission, Plan, Scoring, Span
from plait.scheduler.sequence import Rows, Running
from plait.sizes import ramps

_NO_UPDATES = np.zeros((3, 0), np.int32)


class Decodes(NamedTuple):
    rows: Ints
    counts: Ints | None = None
    """Without drafts, None."""
    width: int = 1
    copies: Ints | None = None

    @property
    def num_tokens(self) -> int:
        return len(self.rows) if self.counts is None else int(self.counts.sum())


class Prefill(NamedTuple):
    running: Running
    start: int
    end: int


class Planner:
    """Looks up slots. That must come last, because any allocation may move them."""

    def __init__(
        self, cache: CacheManager, rows: Rows, running: dict[int, Running], pipelined: bool
    ) -> None:
        self._pipelined = pipelined
        self._cache, self._rows, self._running = cache, rows, running
        self._has_domains = len(cache.domain_usage()) > 1
        self._pages_moved = False
        self.grown: set[Running] = set()
        """Those with pages that the executor's table lacks."""
        self.admissions: dict[int, Admission] = {}
        """By row, until a plan carries them: a request may start with nothing to compute yet."""

    def build(self, decodes: Decodes, prefills: list[Prefill]) -> Plan:
        cache, table, num_decodes = self._cache, self._rows, len(decodes.rows)
        rows = np.concatenate([decodes.rows, np.array([p.running.row for p in prefills], np.intp)])
        starts, counts = table.computed[rows], np.ones(len(rows), np.int32)
        max_lag = int(table.drafts_in_flight[decodes.rows].max(initial=0))
        if decodes.counts is not None:
            counts[:num_decodes] = decodes.counts
            table.drafts_in_flight[decodes.rows] += decodes.counts - 1
        targets, next_tokens = table.states[rows], np.full(len(rows), -1, np.int32)
        sources, tokens, written, scorings, pruned = targets.copy(), [NO_IDS], [], [], []
        shifts, spans = table.shifts[rows], list[Span]()
        for index, (running, start, end) in enumerate(prefills, num_decodes):
            lease, sequence, request = running.lease, running.sequence, running.sequence.request
            counts[index] = end - start
            if images := sequence.images:
                shifts[index], table.shifts[running.row] = map(images.shift_at, (start, end))
                spans += _spans(images, index, sum(map(len, tokens)), start, end)
            tokens.append(sequence.inputs(start, end))
            if end < len(sequence.tokens):
                (next_tokens[index],) = sequence.inputs(end, end + 1)
            elif lease.extra_tokens:
                # It decodes only once its snapshots are published and its pages are swapped.
                pruned.append(index)
            else:
                table.decoding[running.row] = True
            if request.prompt_logprobs is not None and start + 1 < len(request.prompt):
                following = request.prompt[start + 1 : end + 1]
                scorings.append(Scoring(index, following, request.prompt_logprobs))
            if start == lease.hit_length:
                sources[index] = lease.source[0] if len(lease.source) else 0
            for position, state in sorted(lease.snapshots.items()):
                if position > start and len(state):
                    written.append((index, position, state[0]))
        snapshots = np.array(written, np.int32).reshape(-1, 3).T
        if written:
            snapshots[2] = cache.state_slots(snapshots[2])
        table.computed[rows] += counts
        admissions, self.admissions = list(self.admissions.values()), {}
        return Plan(
            ops=self.take_ops(),
            admissions=admissions,
            table_updates=self._table_updates(),
            rows=rows,
            request_ids=table.request_ids[rows],
            starts=starts,
            counts=counts,
            num_decodes=num_decodes,
            tokens=np.concatenate(tokens),
            sources=cache.state_slots(sources),
            targets=cache.state_slots(targets),
            snapshots=snapshots,
            sampled=(next_tokens < 0).nonzero()[0],
            next_tokens=next_tokens,
            dropped=table.dropped[rows],
            shifts=shifts,
            spans=spans,
            width=decodes.width,
            copies=decodes.copies,
            max_lag=max_lag,
            scorings=scorings,
            pruned=pruned,
            domains=table.domains[rows] if self._has_domains else None,
            last_tokens=np.array([table.tokens_of(row)[-1] for row in decodes.rows], np.int32)
            if self._pipelined
            else None,
        )

    def write_back(self, running: Running, length: int) -> None:
        """Call before the cache gets the state of a row's first `length` tokens."""
        lease = running.lease
        if len(lease.state) and lease.tracked and length > len(running.sequence.tokens):
            (slot,) = self._cache.state_slots(lease.state).tolist()
            self._cache.tiers.ops.append(WriteBack(running.row, slot, length))

    def take_ops(self) -> list[Op]:
        """The cache's operations. One that moves pages outdates the executor's page table."""
        ops = self._cache.take_ops()
        self._pages_moved |= any(
            isinstance(op, Copy) and op.is_move and op.kind is Kind.PAGE for op in ops
        )
        return ops

    def _table_updates(self) -> Ints:
        if self._pages_moved:
            self._pages_moved = False
            for running in self._running.values():
                running.pages_sent = 0
                self.grown.add(running)
        if not self.grown:
            return _NO_UPDATES
        grown, self.grown = list(self.grown), set()
        rows, sent = np.array([(one.row, one.pages_sent) for one in grown], np.int32).T
        pages = [one.lease.pages[one.pages_sent :] for one in grown]
        for running in grown:
            running.pages_sent = len(running.lease.pages)
        counts, slots = (
            np.array(list(map(len, pages))),
            self._cache.page_slots(np.concatenate(pages)),
        )
        return np.array([rows.repeat(counts), sent.repeat(counts) + ramps(counts), slots], np.int32)


def _spans(images: PromptImages, sequence: int, first: int, start: int, end: int) -> Iterator[Span]:
    """Of a chunk from `start` to `end`, which is in the plan's tokens from `first`."""
    for image, patches in images.take(start, end):
        begin, stop = max(start, image.start), min(end, image.end)
        place = first + begin - start, stop - begin, begin - image.start
        yield Span(sequence, *place, image.rows, image.columns, patches)
