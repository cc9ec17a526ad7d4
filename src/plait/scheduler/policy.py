"""Who is next, how large a chunk is, and who is paused. No choice here can change an output."""

import math
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import islice, takewhile
from typing import NamedTuple

from plait.scheduler.limits import Limits
from plait.scheduler.sequence import Running, Sequence
from plait.scheduler.step_times import StepTimes
from plait.scheduler.waiting import LOOKAHEAD, Waiting

# Prompts up to this length count as equally short, and longer ones as equal within a factor of two.
_SHORT_TOKENS = 256
# Smaller chunks would spend their time on reading the weights.
_LEAST_CHUNK_TOKENS = 128
# However slow the decodes are, prompts may take this many times as long as they do.
_PROMPT_TO_DECODE_TIME = 2
_OLDEST_SHARE = 1 / 4
_TILE_TOKENS = (1024, 512, 256)
# A full batch in which no row has come free for this long is being held against the queue.
_HELD_SECONDS = 1.0
_PAUSED_SHARE = 1 / 8
_NEARLY_OVERDUE, _STUCK_SHARE = 3 / 4, 1 / 4
# A longer queue is sorted only once in this time for each of its requests: a twentieth of a core.
_SHORT_QUEUE, _RESORT_SECONDS = 128, 160e-6
# With less of the time spent on prompts, computing one again costs less than a long wait.
_SPARE_SHARE, _SPARE_WAIT_SECONDS = 0.3, 20


class Prompt(NamedTuple):
    """A running request's tokens that no step has been given yet."""

    running: Running
    start: int

    @property
    def remaining(self) -> int:
        return self.running.sequence.end - self.start

    @property
    def ready(self) -> int:
        """Those of `remaining` that come before any image whose patches have not arrived."""
        images = self.running.sequence.images
        stop = images.first_missing(self.start) if images else None
        return self.remaining if stop is None else min(self.remaining, stop - self.start)

    @property
    def is_worth_a_step(self) -> bool:
        """A step for a few tokens before an image takes longer than its patches take to come."""
        return self.ready >= max(1, min(self.remaining, _LEAST_CHUNK_TOKENS))


def _size(tokens: int) -> int:
    return (tokens // _SHORT_TOKENS).bit_length()


def _in_whole_tiles(tokens: int) -> int:
    """A product takes as long for a part of a tile, or of a wave of tiles, as for all of it."""
    unit = next((one for one in _TILE_TOKENS if tokens >= 3 * one), 1)
    return tokens - tokens % unit


def _tenant(sequence: Sequence) -> Hashable:
    return sequence.request.tenant


def _call(sequence: Sequence) -> Hashable:
    request = sequence.request
    return request.id if request.call is None else request.call


class Policy:
    """Short work passes long work for up to `max_wait`, and keys and calls take turns."""

    def __init__(self, limits: Limits) -> None:
        self._limits, self.times = limits, StepTimes()
        self._sorted: list[Sequence] = []
        self._sorted_at = -math.inf

    def is_overdue(self, sequence: Sequence, now: float) -> bool:
        """Such a request comes before all others."""
        return sequence.is_urgent or self.has_waited_longest(sequence, now)

    def has_waited_longest(self, sequence: Sequence, now: float) -> bool:
        """Nobody may start before such a request, unless it is waiting for its own prefix."""
        return now - sequence.since >= self._limits.max_wait

    def is_swamped(self, waited_seconds: float | None) -> bool:
        """Far past the bound nobody can be passed, and whatever else the policy does only costs."""
        return (waited_seconds or 0) >= 2 * self._limits.max_wait

    def order(self, waiting: Waiting, running: Collection[Running], now: float) -> list[Sequence]:
        """The front of the queue."""
        count = len(waiting)
        if count <= _SHORT_QUEUE or now - self._sorted_at >= count * _RESORT_SECONDS:
            self._sorted, self._sorted_at = self._sort(waiting, running, now), now
        overdue = takewhile(lambda one: self.is_overdue(one, now), waiting)
        others = (one for one in self._sorted if one in waiting and not self.is_overdue(one, now))
        return [*islice(overdue, LOOKAHEAD), *islice(others, LOOKAHEAD)]

    def tokens_ahead(self, sequence: Sequence, prompts: list[Prompt], now: float) -> int:
        """Of the running prompts: what a step would compute before any of `sequence`."""
        if self.is_overdue(sequence, now):
            return sum(one.remaining for one in prompts)
        *ranks, own = _ranks([*_work_of(prompts), (sequence, sequence.work)])
        return sum(one.remaining for one, rank in zip(prompts, ranks, strict=True) if rank <= own)

    def may_evict(self, sequence: Sequence, prompts: Iterable[Prompt], now: float) -> bool:
        """Whether a cold prompt has waited long enough to evict a conversation that will return."""
        if now - sequence.since < _SPARE_WAIT_SECONDS:
            return self.is_overdue(sequence, now)
        ahead = sum(self.times.seconds_for(one.start, one.remaining) for one in prompts)
        has_time = self.times.prompt_share(now, ahead) < _SPARE_SHARE
        return has_time or self.is_overdue(sequence, now)

    def tokens_promised(self, sequence: Sequence, waiting: Iterable[Sequence], now: float) -> int:
        """The memory that earlier cold prompts will take soon, when they are overdue."""
        arrived_by = min(sequence.since, now - self._limits.max_wait * _NEARLY_OVERDUE)
        earlier = takewhile(lambda one: one.since < arrived_by or one.is_urgent, waiting)
        return sum(one.work for one in earlier if one.work > one.claim.length)

    def chunks(self, prompts: list[Prompt], num_decodes: int) -> list[tuple[Prompt, int]]:
        """How many tokens a step takes from each of `prompts`, which come oldest first."""
        turns = [(one, 1.0) for one in prompts]
        if len(prompts) > 1 and not self.is_swamped(prompts[-1].running.sequence.queued_seconds):
            ranks = dict(zip(prompts, _ranks(_work_of(prompts)), strict=True))
            turns.sort(key=lambda turn: ranks[turn[0]])
            turns.insert(0, (prompts[0], _OLDEST_SHARE))
        # Nothing is admitted until an aborted prompt has had its last few tokens.
        turns[:0] = [(one, 1.0) for one in prompts if one.running.sequence.cut_at]
        counts = self._share_out(turns, self._limits.max_batch_tokens, num_decodes)
        total = num_decodes + counts.total()
        has_more = any(counts[one] < one.ready for one in prompts)
        if (
            has_more
            and num_decodes < _in_whole_tiles(total) < total < self._limits.max_batch_tokens
        ):
            counts = self._share_out(turns, _in_whole_tiles(total), num_decodes)
        return [(prompt, counts[prompt]) for prompt in prompts if counts[prompt]]

    def _share_out(
        self, turns: list[tuple[Prompt, float]], most_tokens: int, num_decodes: int
    ) -> Counter[Prompt]:
        tokens, seconds = most_tokens - num_decodes, self._seconds(num_decodes)
        counts: Counter[Prompt] = Counter()
        sure = 1 + len(turns) - len({prompt for prompt, _ in turns})
        for index, (prompt, share) in enumerate(turns):
            start, left = prompt.start + counts[prompt], prompt.remaining - counts[prompt]
            together = prompt.running.lease.fresh_tokens
            in_time = self.times.tokens_within(start, seconds * share) if seconds > 0 else 0
            if index < sure or not any(counts.values()):
                in_time = max(in_time, _LEAST_CHUNK_TOKENS * share, together)
            count = min(tokens, int(min(max(tokens * share, together), in_time)))
            count = min(count, prompt.ready - counts[prompt])
            count = left if count >= left else min(count, left - together)
            if count > 0:
                counts[prompt] += count
                tokens, seconds = tokens - count, seconds - self.times.seconds_for(start, count)
        return counts

    def tokens_in_step(self, num_decodes: int) -> int:
        """About how many tokens of prompts a step takes."""
        in_time = max(self.times.tokens_within(0, self._seconds(num_decodes)), _LEAST_CHUNK_TOKENS)
        return int(min(self._limits.max_batch_tokens - num_decodes, in_time))

    def to_pause_for_rows(
        self, queue: list[Sequence], decoding: Collection[Running], full_seconds: float, now: float
    ) -> list[Running]:
        """Those of a full batch that should give their rows to the front of `queue`."""
        tenants, calls = (
            Counter(owner(one.sequence) for one in decoding) for owner in (_tenant, _call)
        )

        def excess(running: Running) -> tuple[float, ...]:
            own = running.sequence
            return tenants[_tenant(own)], own.request.priority, calls[_call(own)], -running.since

        def yields_to(running: Running, other: Sequence) -> bool:
            own = running.sequence
            lead = own.request.priority - other.request.priority
            if lead and _tenant(own) == _tenant(other):
                return lead > 0
            hogs = tenants[_tenant(own)] > tenants[_tenant(other)] + 1
            hogs |= calls[_call(own)] > calls[_call(other)] + 1
            return full_seconds >= _HELD_SECONDS and (room or hogs or self.is_overdue(other, now))

        # One that has had its turn waits for a row to come free, or until it is overdue.
        owed = [one for one in queue if not one.has_had_turn or self.is_overdue(one, now)]
        # Each paused request keeps its memory, so many are paused only where fairness needs it.
        room = len(queue) - len(owed) < self._limits.num_rows
        most = max(1, int(len(decoding) * _PAUSED_SHARE))
        pairs = zip(sorted(decoding, key=excess, reverse=True)[:most], owed, strict=False)
        return [running for running, other in pairs if yields_to(running, other)]

    def to_pause_for_memory(
        self, decoding: Collection[Running], full_seconds: float, now: float
    ) -> list[Running]:
        """For an overdue request that does not fit: one that has decoded for `max_wait`."""
        # While requests keep ending, a pause would only have a reply computed twice.
        if full_seconds < self._limits.max_wait * _STUCK_SHARE:
            return []
        oldest = min(decoding, key=lambda one: one.since, default=None)
        return [oldest] if oldest and now - oldest.since >= self._limits.max_wait else []

    def to_pause_for_pages(self, running: Iterable[Running]) -> Running:
        """When replies outgrow the budget: the last to start of those with the lowest priority."""
        return max(reversed(list(running)), key=lambda one: one.sequence.request.priority)

    def _sort(self, waiting: Waiting, running: Collection[Running], now: float) -> list[Sequence]:
        for sequence in waiting:
            if sequence.claim.is_lost:
                waiting.look_again(sequence)
        queue = [one for one in waiting if not self.is_overdue(one, now)]
        queue.sort(key=lambda one: _size(one.work))
        queue = _in_turns(queue, running, _call)
        # One that has given its row up must not take the next from those that have had none.
        # A priority counts only within a key, or one key could put itself before all the others.
        queue.sort(key=lambda one: (one.request.priority, one.has_had_turn))
        return _in_turns(queue, running, _tenant)

    def _seconds(self, num_decodes: int) -> float:
        """For the prompts of a step. With no reply to keep smooth, there is no limit."""
        if not num_decodes:
            return math.inf
        decodes = self.times.decode_seconds
        return max(self._limits.step_seconds - decodes, _PROMPT_TO_DECODE_TIME * decodes)


def _work_of(prompts: list[Prompt]) -> list[tuple[Sequence, int]]:
    return [(one.running.sequence, one.remaining) for one in prompts]


def _ranks(work: list[tuple[Sequence, int]]) -> list[tuple[int, int]]:
    """A priority counts from the best of its own key, so it never puts one key before another."""
    best: dict[Hashable, int] = {}
    for one, _ in work:
        best[_tenant(one)] = min(one.request.priority, best.get(_tenant(one), one.request.priority))
    return [(one.request.priority - best[_tenant(one)], _size(tokens)) for one, tokens in work]


def _in_turns(
    queue: list[Sequence], running: Iterable[Running], owner: Callable[[Sequence], Hashable]
) -> list[Sequence]:
    """Sorted by how many requests of the same owner are running or come before."""
    counts, places = Counter(owner(one.sequence) for one in running), []
    for key in map(owner, queue):
        places.append(counts[key])
        counts[key] += 1
    return [queue[at] for at in sorted(range(len(queue)), key=places.__getitem__)]
