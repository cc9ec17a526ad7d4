"""A bounded memory of the prefixes that were seen, as hashes. It keeps no tokens."""

import hashlib
from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Callable
from itertools import compress, filterfalse, repeat

import numpy as np
from numpy.typing import NDArray

from plait.cache.boundaries import Boundaries
from plait.cache.policy.point import Point
from plait.cache.spec import Ints

Hashes = NDArray[np.int64]

GRID_TOKENS = 64


class History:
    """Knows prefixes to the nearest grid line below, and points exactly."""

    def __init__(self, forget: Callable[[Point], None]) -> None:
        self.max_blocks = self.max_points = 0
        self._forget = forget
        self._weights: Hashes = np.zeros(0, np.int64)
        # The hash at a grid line gives one bit for each offset after it that has had a point.
        # When the recent generation is full, it replaces the older one.
        self._recent: dict[int, int] = {}
        self._older: dict[int, int] = {}
        self._points: OrderedDict[int, Point] = OrderedDict()

    def hashes(self, tokens: Ints, salt: str) -> Hashes:
        """Entry i stands for the first i tokens. A collision can only misjudge a snapshot."""
        digest = hashlib.blake2b(salt.encode(), digest_size=8).digest()
        return self.extended(np.array([int.from_bytes(digest, signed=True)]), tokens)

    def extended(self, known: Hashes, tokens: Ints) -> Hashes:
        """The hashes of `tokens`, given those of a prefix."""
        if len(tokens) > len(self._weights):
            rng = np.random.default_rng(0)
            self._weights = rng.integers(2**63, size=2 * len(tokens), dtype=np.int64) | 1
        terms, done = np.empty(len(tokens) + 1, np.int64), len(known) - 1
        terms[: done + 1], new = known, terms[done + 1 :]
        np.add(tokens[done:], 1, out=new)
        new *= self._weights[done : len(tokens)]
        terms[done:].cumsum(out=terms[done:])
        return terms

    def recall(self, hashes: Hashes, boundaries: Boundaries, unit: int) -> tuple[int, list[Point]]:
        """How many tokens were seen, and their points at `boundaries` or multiples of `unit`."""
        keys = hashes[::GRID_TOKENS].tolist()
        blocks = list(
            map(self._recent.get, keys, map(self._older.get, keys) if self._older else repeat(None))
        )
        known = blocks.index(None) if None in blocks else len(blocks)
        positions = []
        for block in compress(range(known), blocks):
            offsets, start = blocks[block], block * GRID_TOKENS - 1
            while offsets:
                positions.append(start + (offsets & -offsets).bit_length())
                offsets &= offsets - 1
        positions = [one for one in positions if boundaries.may_resume_at(one, unit)]
        found = hashes[positions[: bisect_left(positions, len(hashes))]].tolist()
        points = list(filter(None, map(self._points.get, found)))
        last_block = max(0, known - 1) * GRID_TOKENS
        return max(last_block, points[-1].position if points else 0), points

    def record(self, hashes: Hashes, start: int = 0) -> None:
        if len(self._recent) > self.max_blocks:
            self._recent, self._older = {}, self._recent
        recent, older = self._recent, self._older
        keys = hashes[start - start % GRID_TOKENS :: GRID_TOKENS].tolist()
        for key in list(filterfalse(recent.__contains__, keys)):
            recent[key] = older.get(key, 0)

    def point_at(self, hashes: Hashes, position: int) -> Point | None:
        return self._points.get(int(hashes[position]))

    def keep(self, point: Point, hashes: Hashes) -> None:
        """Add `point`, or make it the last to be forgotten."""
        offset = point.position % GRID_TOKENS
        key = int(hashes[point.position - offset])
        self._recent[key] = self._recent.get(key, self._older.get(key, 0)) | 1 << offset
        self._points[point.key] = point
        self._points.move_to_end(point.key)

    def trim(self, limit: int) -> None:
        """Forget the oldest points above `limit`, sparing those that are in use."""
        for _ in range(len(self._points) - limit):
            key, point = self._points.popitem(last=False)
            if point.holders or point.copies:
                self._points[key] = point
            else:
                self._forget(point)

    def clear(self) -> None:
        self._recent, self._older = {}, {}
        self.trim(0)
