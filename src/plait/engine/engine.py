"""The one step loop."""

from collections import deque
from collections.abc import Callable
from typing import Any, Protocol

from plait.scheduler.plan import Plan, Progress, StepResult
from plait.scheduler.scheduler import Scheduler

PendingResult = Callable[[], StepResult]


class Executor(Protocol):
    def submit(self, plan: Plan) -> PendingResult:
        """Start `plan` after those submitted before it. Calling the answer waits for it."""

    def close(self) -> None:
        """Free the model and the cache."""


class Engine:
    """Keeps up to `depth` plans in flight: 1 is synchronous, 2 plans while the device works."""

    def __init__(self, scheduler: Scheduler, executor: Executor, depth: int) -> None:
        self.scheduler = scheduler
        self.executor = executor
        self._depth = depth
        self._in_flight: deque[tuple[Plan, PendingResult]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.scheduler.num_waiting or self.scheduler.num_running)

    def step(self) -> Progress | None:
        """Submit a plan if there is one, and collect the oldest unless the queue has room."""
        plan = self.scheduler.schedule()
        if plan is not None:
            self._in_flight.append((plan, self.executor.submit(plan)))
        if not self._in_flight or (plan is not None and len(self._in_flight) < self._depth):
            return None
        oldest, result = self._in_flight.popleft()
        return self.scheduler.update(oldest, result())

    def reset(self) -> None:
        """Forget every request and everything cached, whatever state they were left in."""
        self._in_flight.clear()
        self.scheduler = Scheduler(self.scheduler.cache.emptied(), self.scheduler.limits)

    def cache_stats(self) -> dict[str, Any]:
        scheduler = self.scheduler
        return {
            "tiers": scheduler.cache.usage(),
            "preemptions": scheduler.preemptions,
            "running_requests": scheduler.num_running,
            "waiting_requests": scheduler.num_waiting,
            "max_request_tokens": scheduler.capacity.max_cached_len,
        }

    def clear_cache(self) -> dict[str, Any]:
        self.scheduler.cache.clear()
        return self.cache_stats()
