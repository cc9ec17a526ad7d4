"""The queue of requests that hold no row yet, and the leases that they will ask for."""

import math
from collections import Counter, OrderedDict
from collections.abc import Collection, Iterator
from itertools import islice
from typing import get_args

from plait.cache.lease import Lease
from plait.cache.manager import CacheManager
from plait.scheduler import exports, forks
from plait.scheduler.limits import Limits
from plait.scheduler.returns import Returns
from plait.scheduler.sequence import Reason, Running, Sequence

# How far into the queue one step looks for shared prefixes, and in arrival order for requests.
LOOKAHEAD = 512
# A prompt this small, by either measure, displaces no more than a conversation's next turn does.
_SMALL_TOKENS, _SMALL_SHARE = 8192, 1 / 64


class Waiting:
    """While a request is here, the cache favours the snapshot that it will resume from."""

    def __init__(self, cache: CacheManager, limits: Limits) -> None:
        self._cache, self._limits, self.returns = cache, limits, Returns()
        self._queue: OrderedDict[int, Sequence] = OrderedDict()
        self.wanted_images: list[tuple[int, int]] = []

    def __len__(self) -> int:
        return len(self._queue)

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self._queue.values())

    def __contains__(self, sequence: Sequence) -> bool:
        return self._queue.get(sequence.request.id) is sequence

    def get(self, request_id: int) -> Sequence | None:
        return self._queue.get(request_id)

    def front(self) -> list[Sequence]:
        return list(islice(self, LOOKAHEAD))

    def reasons(self) -> dict[str, int]:
        counts = Counter(one.reason for one in self)
        return {reason: counts[reason] for reason in get_args(Reason)}

    def push(self, sequence: Sequence) -> None:
        self._queue[sequence.request.id] = sequence
        self._queue.move_to_end(sequence.request.id, last=not sequence.is_urgent)
        sequence.claim = self._cache.claim(*sequence.lookup)

    def pop(self, request_id: int) -> Sequence | None:
        if sequence := self._queue.pop(request_id, None):
            sequence.claim()
        return sequence

    def look_again(self, sequence: Sequence) -> None:
        """At its hit, which may have been evicted or have grown."""
        sequence.claim()
        sequence.claim = self._cache.claim(*sequence.lookup)

    def lease_for(self, sequence: Sequence) -> Lease:
        if sequence.lease is None:
            sequence.lease = self._open(sequence)
            self.returns.arrived(sequence.lease, sequence.since)
        return sequence.lease

    def awaits_leader(self, sequence: Sequence, prefilling: Collection[Running]) -> bool:
        """Whether one of `prefilling` is about to publish a better hit than it has."""
        if not (sequence.awaited and sequence.awaited[1] in sequence.awaited[0].wanted):
            if sequence.awaited:
                self.look_again(sequence)
            sequence.awaited = None
            if forks.snapshot_to_await(
                sequence, sequence.claim.length, prefilling, self._cache.spec
            ):
                hit_length = self._cache.match(*sequence.lookup)
                sequence.awaited = forks.snapshot_to_await(
                    sequence, hit_length, prefilling, self._cache.spec
                )
        return sequence.awaited is not None

    def awaits_images(self, sequence: Sequence) -> bool:
        """Whether it lacks patches that must go with its order to a prefill worker."""
        images, hit_length = sequence.images, sequence.claim.length
        if sequence.lease or not (images and exports.may_order(sequence)):
            return False
        indices = images.to_ask_for(hit_length, math.inf)
        self.wanted_images += [(sequence.request.id, index) for index in indices]
        return images.first_missing(hit_length) is not None

    def is_large_and_cold(self, sequence: Sequence) -> bool:
        kv_bytes = self._cache.spec.kv_bytes_per_token
        small = min(_SMALL_TOKENS, self._cache.budget_bytes * _SMALL_SHARE / max(kv_bytes, 1))
        if sequence.work > max(small, sequence.claim.length):
            self.look_again(sequence)
        return bool(kv_bytes) and sequence.work > max(small, sequence.claim.length)

    def spare_tokens(self, running: Collection[Running], now: float) -> float:
        """What a prompt may add before it displaces a conversation that is back or about to be."""
        needed = [
            [one.claim.point] for one in self if one.claim.point and one.work <= one.claim.length
        ]
        expected = list(self.returns.expected(now))
        leases = [one.lease for one in running]
        self._cache.tiers.expect(expected, leases)
        return self._cache.tiers.spare_tokens(needed + expected, leases)

    def _open(self, sequence: Sequence) -> Lease:
        request, tokens, hints = sequence.request, sequence.tokens, sequence.request.hints
        pruning, fresh_tokens = None if request.export else self._limits.pruning, 1
        if pruning and len(tokens) > pruning.kept_tokens:
            # The same prompt again can resume no later than its window.
            hints, fresh_tokens = (*hints, len(tokens) - pruning.window), pruning.window
        reuse = request.prompt_logprobs is None and not sequence.suspect_length
        if reuse and (errand := exports.errand_for(sequence, fresh_tokens)):
            return self._cache.open_for(errand, tokens, hints, group=request.group, pruning=pruning)
        return self._cache.open(
            tokens,
            request.salt,
            hints,
            reuse=reuse,
            group=request.group,
            pruning=pruning,
            boundaries=request.boundaries,
        )
