"""Follows conversations through requests, to say where the next ones will resume."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.policy.history import GRID_TOKENS, Hashes, History
from plait.cache.policy.point import SPECULATIVE, TURN_ENDS, Point, Role
from plait.cache.policy.rates import VARIANTS, ReuseRates
from plait.cache.spec import CacheSpec, Ints

# A snapshot costs a whole state and waiting for one costs a step. Fewer tokens repay neither.
MIN_GAIN_TOKENS = 16

_MAX_INNER_POINTS = 8
# One conversation can use a point this often, by retrying. More means many conversations.
_PRIVATE_USES = 2
_COMMON_USES = 8
_ADDED_TOKEN_EDGES = (512, 2048, 8192)


@dataclass(frozen=True)
class Policy:
    eviction: Literal["value", "lru"] = "value"
    snapshot_interval: int | None = None
    """Also snapshot prompts at every multiple of this."""
    snapshot_offsets: tuple[int, ...] = ()
    """And at these positions; a negative one counts from the prompt's end."""
    configured_only: bool = False
    """Save states at the interval and the offsets, and nowhere else."""


@dataclass(eq=False, slots=True)
class TrackedRequest:
    """One request, as the policy sees it."""

    hashes: Hashes
    seen_length: int
    stored_length: int
    """The deepest snapshot that its prompt ever had."""
    boundaries: Boundaries = ANYWHERE
    resumed: Point | None = None
    """The end of the earlier turn that it continues."""
    turns: int = 0
    added: int = 0
    """New tokens in its prompt, as a class."""
    reply_role: Role = Role.REPLY
    shared_length: int = 0
    """A prefix that many conversations pay for together."""
    common_length: int = 0
    """A prefix that so many use that every domain should have it."""
    points: dict[int, Point] = field(default_factory=dict)
    """By position."""
    claimed: list[Point] = field(default_factory=list)
    siblings: list[Point] = field(default_factory=list)


def _promotes(point: Point, role: Role) -> bool:
    return point.role in SPECULATIVE and role in (Role.SHARED, Role.CONFIGURED)


def _common_length(points: list[Point]) -> int:
    common = (one for one in points if one.role is Role.SHARED and one.uses >= _COMMON_USES)
    return max((point.position for point in common), default=0)


class ReuseTracker:
    def __init__(self, spec: CacheSpec, policy: Policy) -> None:
        # Without states to place, recency is hard to beat, so it takes much more to overrule it.
        self.rates = ReuseRates(prior_reuses=16 if spec.state_bytes else 1024)
        self._spec, self._policy = spec, policy
        self._history = History(self._forget)
        self.places_snapshots = not (policy.configured_only and spec.state_bytes)

    def fit_to(self, cache_bytes: int) -> None:
        """Remember many times what the cache holds, to see the reuse that it just misses."""
        block_bytes = GRID_TOKENS * max(self._spec.kv_bytes_per_token, 1)
        snapshot_bytes = self._spec.state_bytes + 4 * block_bytes
        self._history.max_blocks = min(max(32 * cache_bytes // block_bytes, 1 << 12), 1 << 19)
        self._history.max_points = min(max(256 * cache_bytes // snapshot_bytes, 1 << 12), 1 << 17)

    def begin(
        self,
        prompt: Ints,
        salt: str,
        hints: Sequence[int],
        boundaries: Boundaries,
        known_length: int,
    ) -> TrackedRequest:
        """Learn from a new prompt, and choose its points. A tree has `known_length` of it."""
        self.rates.tick()
        hashes, end = self._history.hashes(prompt, salt), len(prompt) - 1
        seen, found = self._history.recall(hashes[:-1], boundaries, self._spec.block_tokens)
        self._history.record(hashes)
        seen = max(seen, known_length)
        stored = max((point.position for point in found if point.was_stored), default=0)
        tracked = TrackedRequest(
            hashes, seen, stored, boundaries, added=bisect_left(_ADDED_TOKEN_EDGES, end - seen)
        )
        tracked.common_length = _common_length(found)
        for point in found:
            if point.role is Role.SHARED:
                self._hold(tracked, point)
                if point.uses > _PRIVATE_USES:
                    tracked.shared_length = point.position
        continues = bool(found) and self._resume(tracked, found[-1])
        if not self.places_snapshots:
            return self._mark_configured(tracked, len(prompt))
        if seen >= (found[-1].position if found else 0) + MIN_GAIN_TOKENS:
            # Leaving the last reply midway is no sign that anyone else will.
            self.mark(tracked, seen, Role.INNER if continues else Role.SHARED)
        hints = sorted({min(at, end) for at in hints if MIN_GAIN_TOKENS <= at <= end + 1})
        self._mark_hints(tracked, hints)
        if end > 0 and hints[-1:] != [end]:
            rewritten = bool(hints) and end - hints[-1] < MIN_GAIN_TOKENS
            self.mark(tracked, end, Role.REPEAT if rewritten else Role.PROMPT)
            tracked.reply_role = Role.REWRITTEN_REPLY if rewritten else Role.REPLY
        return self._mark_configured(tracked, len(prompt))

    def common_length(self, prompt: Ints, salt: str, boundaries: Boundaries) -> int:
        hashes = self._history.hashes(prompt, salt)[:-1]
        return _common_length(self._history.recall(hashes, boundaries, self._spec.block_tokens)[1])

    def with_configured(self, boundaries: Boundaries, length: int) -> Boundaries:
        """An offset may be from the end of any earlier turn."""
        if not boundaries.open_from:
            return ANYWHERE
        interval, offsets = self._policy.snapshot_interval or length, self._policy.snapshot_offsets
        ends = *boundaries.turn_ends, *(one + 1 for one in boundaries.positions), length
        shifted = (end + offset for offset in offsets if offset < 0 for end in ends)
        return boundaries.plus(*range(interval, length, interval), *offsets, *shifted)

    def mark(self, tracked: TrackedRequest, position: int, role: Role, variant: int = 0) -> Point:
        """The point at `position`, made if it is new, and held by `tracked`."""
        point = self._history.point_at(tracked.hashes, position)
        if point is None:
            point = Point(int(tracked.hashes[position]), position, self.rates.add_row())
        elif point.uses > _PRIVATE_USES or not (role in TURN_ENDS or _promotes(point, role)):
            return self._hold(tracked, point)
        point.turns = tracked.turns
        if role in TURN_ENDS:
            point.siblings = tracked.siblings
            tracked.siblings.append(point)
        self._wait(tracked, point, role, variant)
        return self._hold(tracked, point)

    def mark_end(self, tracked: TrackedRequest, tokens: Ints, role: Role) -> Point:
        """The point after `tokens`, which may run past the prompt."""
        if len(tokens) >= len(tracked.hashes):
            recorded, tracked.hashes = (
                len(tracked.hashes),
                self._history.extended(tracked.hashes, tokens),
            )
            self._history.record(tracked.hashes, recorded)
        return self.mark(tracked, len(tokens), role)

    @contextmanager
    def passing(self, tokens: Ints, salt: str, role: Role) -> Iterator[Point]:
        """The point after `tokens`, for a snapshot that no open request brings."""
        tracked = TrackedRequest(self._history.hashes(tokens, salt), 0, 0)
        self._history.record(tracked.hashes)
        yield self.mark(tracked, len(tokens), role)
        self.end(tracked)

    def claim(self, point: Point, count: int = 1) -> None:
        """Have `point` evicted after everything unclaimed, until a claim of -1 undoes this."""
        point.holders += count
        self.rates.claim(point.row, count)

    def end(self, tracked: TrackedRequest) -> None:
        while tracked.claimed:
            self.claim(tracked.claimed.pop(), -1)
        for point in tracked.points.values():
            point.holders -= 1
            self.rates.in_use[point.row] = point.holders > self.rates.claims[point.row]
            # The next turn cannot come before the reply is out.
            if point.siblings is tracked.siblings:
                self.rates.restart_wait(point.row)
        tracked.points = {}
        self._history.trim(self._history.max_points)

    def clear(self) -> None:
        self._history.clear()

    def _resume(self, tracked: TrackedRequest, point: Point) -> bool:
        """Credit the best place to resume. Returns whether it ended a conversation's last turn."""
        self.rates.end_wait(point.row, reused=True)
        point.uses += 1
        continues = point.role in TURN_ENDS
        if point.uses <= _PRIVATE_USES and point.role is not Role.OPENING:
            tracked.turns = point.turns + 1
        if continues:
            tracked.resumed, siblings = point, point.siblings
            for other in siblings:
                if other.siblings is siblings and other.role in TURN_ENDS and other is not point:
                    other.role = Role.SUPERSEDED
                    self.rates.start_wait(other.row, Role.SUPERSEDED, 0, None)
        moved_on = continues and point.uses <= _PRIVATE_USES
        self._wait(tracked, point, Role.SUPERSEDED if moved_on else Role.SHARED)
        self._hold(tracked, point)
        return continues

    def _mark_hints(self, tracked: TrackedRequest, hints: list[int]) -> None:
        if not hints:
            return
        self.mark(tracked, hints[-1], Role.TURN)
        if hints[0] > tracked.seen_length:
            self.mark(tracked, hints[0], Role.OPENING)
        # How far from the end matters: a last question or message is the likeliest to change.
        for back, hint in enumerate(hints[-2:0:-1][:_MAX_INNER_POINTS], 1):
            if hint > tracked.seen_length:
                self.mark(tracked, hint, Role.INNER, back)

    def _mark_configured(self, tracked: TrackedRequest, length: int) -> TrackedRequest:
        interval = self._policy.snapshot_interval or length
        fixed = (at if at > 0 else length + at for at in self._policy.snapshot_offsets)
        for position in (*range(interval, length, interval), *fixed):
            if 0 < position < length:
                self.mark(tracked, position, Role.CONFIGURED)
        return tracked

    def _wait(self, tracked: TrackedRequest, point: Point, role: Role, variant: int = 0) -> None:
        point.role = role
        if role is Role.SHARED:
            variant = min(point.uses.bit_length(), 5)
        elif role in TURN_ENDS:
            variant = min(tracked.turns.bit_length(), 3) * VARIANTS // 4 + tracked.added
        elif role is Role.SUPERSEDED:
            variant = point.uses
        # A widely shared prefix stays anyway: this point neither saves it nor pays for it.
        tokens = point.position - (tracked.shared_length < point.position) * tracked.shared_length
        num_bytes = self._spec.state_bytes + tokens * self._spec.kv_bytes_per_token
        self.rates.start_wait(point.row, role, variant, tokens / max(num_bytes, 1))

    def _hold(self, tracked: TrackedRequest, point: Point) -> Point:
        if point.position not in tracked.points:
            tracked.points[point.position] = point
            point.holders += 1
            self.rates.in_use[point.row] = True
            self._history.keep(point, tracked.hashes)
        # While it runs, it pays for a shared prefix's KV, so that the snapshot comes cheap.
        if point.role is Role.SHARED and point not in tracked.claimed:
            tracked.claimed.append(point)
            self.claim(point)
        return point

    def _forget(self, point: Point) -> None:
        self.rates.remove_row(point.row)
        point.row, point.siblings = -1, []
