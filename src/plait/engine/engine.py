"""The one step loop."""

from collections import deque
from collections.abc import Callable
from dataclasses import asdict
from typing import Any, Protocol, cast, get_args

from plait.cache.ops import Op, TierName, Transferred
from plait.errors import ConfigError
from plait.scheduler.capacity import Capacity
from plait.scheduler.plan import Plan, Progress, StepResult
from plait.scheduler.scheduler import Scheduler
from plait.sizes import format_size, parse_size

PendingResult = Callable[[], StepResult]

# With only transfers to wait for, this is how long a new request can go unnoticed.
_TRANSFER_WAIT_SECONDS = 0.002


class Executor(Protocol):
    def submit(self, plan: Plan) -> PendingResult:
        """Start `plan` after those submitted before it. Calling the answer waits for it."""

    def apply(self, ops: list[Op]) -> None:
        """Operations that come with no step, in the same order as plans."""

    def poll(self, wait_seconds: float) -> list[Transferred]:
        """The transfers that have ended, waiting that long for the first."""

    def settle(self) -> None:
        """Wait until every operation so far has taken effect."""

    def max_budget_bytes(self, tier: TierName) -> int: ...

    def close(self) -> None:
        """Free the model and the cache."""


class Engine:
    """Keeps up to `depth` plans in flight: 1 is synchronous, 2 plans while the device works."""

    def __init__(self, scheduler: Scheduler, executor: Executor, depth: int) -> None:
        self.scheduler, self.cache = scheduler, scheduler.cache
        self.executor = executor
        self._depth = depth
        self._in_flight: deque[tuple[Plan, PendingResult]] = deque()

    @property
    def busy(self) -> bool:
        requests = self.scheduler.num_waiting or self.scheduler.num_running
        return bool(self._in_flight or requests or self.cache.transfers_in_flight)

    def step(self) -> Progress | None:
        """Submit a plan if there is one, and collect the oldest unless the queue has room."""
        self._collect_transfers(0)
        plan = self.scheduler.schedule()
        if plan is not None:
            self._in_flight.append((plan, self.executor.submit(plan)))
        else:
            self._apply_ops()
        if not self._in_flight:
            self._collect_transfers(_TRANSFER_WAIT_SECONDS)
        elif plan is None or len(self._in_flight) >= self._depth:
            oldest, result = self._in_flight.popleft()
            return self.scheduler.update(oldest, result())
        return None

    def capacity(self) -> Capacity:
        return self.scheduler.capacity

    def cache_stats(self) -> dict[str, Any]:
        scheduler = self.scheduler
        return {
            "tiers": self.cache.usage(),
            "prompt_tokens": asdict(self.cache.totals),
            "generated_tokens": scheduler.generated_tokens,
            "preemptions": scheduler.preemptions,
            "running_requests": scheduler.num_running,
            "waiting_requests": scheduler.num_waiting,
            "transfers": self.cache.transfers_in_flight,
            "max_request_tokens": scheduler.capacity.max_cached_len,
        }

    def clear_cache(self) -> dict[str, Any]:
        # Before the wait, so that queued writes are dropped; after it, for the loads that land.
        for _ in range(2):
            self.cache.clear()
            self.finish_transfers()
        return self.cache_stats()

    def resize_cache(self, tier: str, size: int | str) -> dict[str, Any]:
        if tier not in get_args(TierName):
            raise ConfigError(f"tier must be one of {', '.join(get_args(TierName))}, not {tier!r}.")
        name = cast(TierName, tier)
        try:
            budget_bytes = parse_size(size)
        except ValueError as error:
            raise ConfigError(f"bytes: {error}.") from error
        if not self.cache.reuse and tier != "device":
            raise ConfigError(f"A {tier} tier does nothing with --no-prefix-cache.")
        grows = budget_bytes > self.cache.usage()[tier]["budget_bytes"]
        if grows and budget_bytes > (most_bytes := self.executor.max_budget_bytes(name)):
            raise ConfigError(
                f"The {tier} tier cannot grow to {format_size(budget_bytes)}: there is room for "
                f"{format_size(most_bytes)} ({most_bytes} bytes)."
            )
        # Waiting stalls every request, so only when transfers hold what has to go.
        while self.cache.tiers.held_by_transfers(name, budget_bytes):
            self._collect_transfers(1.0)
        if name == "device":
            self.scheduler.resize(budget_bytes)
        else:
            self.cache.resize(name, budget_bytes)
        self._apply_ops()
        return self.cache_stats()

    def close(self) -> None:
        """End every request, write what fits to the disk tier, and free the memory."""
        try:
            self.scheduler.abort_all()
            self.finish_transfers()
            self.cache.flush()
            self.finish_transfers()
        finally:
            self.executor.close()

    def _apply_ops(self) -> None:
        if ops := self.cache.take_ops():
            self.executor.apply(ops)

    def _collect_transfers(self, wait_seconds: float) -> None:
        if self.cache.transfers_in_flight:
            self._apply_ops()
            for report in self.executor.poll(wait_seconds):
                self.cache.transferred(report)
            self._apply_ops()

    def finish_transfers(self) -> None:
        while self.cache.transfers_in_flight:
            self._collect_transfers(1.0)
        self._apply_ops()
        self.executor.settle()
