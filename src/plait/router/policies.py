"""Which worker of a pool gets a request."""

import itertools
from collections.abc import Sequence

from plait.router.calls import Call
from plait.router.recent import RecentTable
from plait.router.worker import Worker

MAX_CONVERSATIONS = 1 << 17


class Policy:
    async def choose(self, call: Call, candidates: Sequence[Worker]) -> Worker:
        """Reads loads only after its last wait, so that a burst sees its own earlier choices."""
        raise NotImplementedError

    def served(self, call: Call, worker: Worker) -> None:
        """`worker` has begun a reply to `call`, so the prompt is now in its cache."""


class RoundRobin(Policy):
    """Takes the one that has waited longest, which stays fair as candidates come and go."""

    def __init__(self) -> None:
        self._turns = itertools.count(1)
        self._last_turn: dict[Worker, int] = {}

    async def choose(self, call: Call, candidates: Sequence[Worker]) -> Worker:
        chosen = min(candidates, key=lambda worker: self._last_turn.get(worker, 0))
        self._last_turn[chosen] = next(self._turns)
        return chosen


class LeastLoaded(RoundRobin):
    async def choose(self, call: Call, candidates: Sequence[Worker]) -> Worker:
        least = min(worker.load for worker in candidates)
        return await super().choose(call, [one for one in candidates if one.load == least])


class ConversationAffinity(Policy):
    def __init__(self, fallback: Policy, capacity: int = MAX_CONVERSATIONS) -> None:
        self._fallback, self._homes = fallback, RecentTable[Worker](capacity)

    async def choose(self, call: Call, candidates: Sequence[Worker]) -> Worker:
        if call.conversation is None:
            return await self._fallback.choose(call, candidates)
        home = self._homes.get(call.conversation)
        if home is not None and home in candidates:
            return home
        chosen = await self._fallback.choose(call, candidates)
        # An old home stays until another has really served, as a retry may fail too.
        home = self._homes.get(call.conversation) or chosen
        self._homes.set(call.conversation, home)
        return home if home in candidates else chosen

    def served(self, call: Call, worker: Worker) -> None:
        if call.conversation is not None:
            self._homes.set(call.conversation, worker)
