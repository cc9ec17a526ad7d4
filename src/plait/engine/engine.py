"""The one step loop."""

import math
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol, cast, get_args

import msgspec
import numpy as np

from plait.cache.boundaries import Boundaries
from plait.cache.ops import Op, TierName, Transferred
from plait.cache.pool import NO_IDS
from plait.cache.spec import Ints
from plait.engine.masks import TokenMasks
from plait.errors import ConfigError, RequestError
from plait.scheduler.capacity import Capacity
from plait.scheduler.images import Patches
from plait.scheduler.plan import Masks, Plan, Progress, StepResult
from plait.scheduler.request import Request
from plait.scheduler.scheduler import Scheduler
from plait.sizes import format_size, parse_size

PendingResult = Callable[[], StepResult]
PendingMasks = Callable[[Ints | None], Masks]
"""Takes the plan's drafts, shaped (decodes, width - 1)."""

# With no step to wait for, this is how long a new request can go unnoticed.
IDLE_WAIT_SECONDS = 0.002


class Executor(Protocol):
    def submit(self, plan: Plan, masks: PendingMasks | None = None) -> PendingResult:
        """Start `plan` after those submitted before it. Calling the answer waits for it.

        `masks` waits for the earlier plans, so call it only once the forward pass is under way.
        """

    def apply(self, ops: list[Op]) -> None:
        """Operations that come with no step, in the same order as plans."""

    def poll(self, wait_seconds: float) -> list[Transferred]:
        """The transfers that have ended, waiting that long for the first."""

    def settle(self) -> None:
        """Wait until every operation so far has taken effect."""

    def max_budget_bytes(self, tier: TierName) -> int: ...

    def reserve(self, budget_bytes: int) -> bool:
        """Take the memory that a larger device tier will need, if it is there. 0 gives it back."""

    def close(self) -> None:
        """Free the model and the cache."""


class _Submitted(NamedTuple):
    plan: Plan
    result: PendingResult
    began: float


def _no_vocabulary() -> NoReturn:
    raise RequestError("This engine has no tokenizer, so it cannot follow a grammar.")


class Engine:
    """Keeps up to `depth` plans in flight: 1 is synchronous, 2 plans while the device works."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        depth: int,
        token_masks: TokenMasks | None = None,
        *,
        has_one_client: bool = False,
    ) -> None:
        self.scheduler, self.cache = scheduler, scheduler.cache
        self.executor, self.token_masks = executor, token_masks or TokenMasks(_no_vocabulary)
        self._depth, self._has_one_client = depth, has_one_client
        self._in_flight: deque[_Submitted] = deque()
        self._num_followed = 0
        """The oldest plans in flight, whose tokens the masks have already taken in."""
        self._collected_at = -math.inf
        self.is_due = False
        """Nothing more can be planned until the oldest plan is collected."""

    @property
    def num_requests(self) -> int:
        return (
            self.scheduler.num_waiting
            + self.scheduler.num_running
            + len(self.token_masks.compiling)
        )

    @property
    def is_stepping(self) -> bool:
        return bool(self._in_flight)

    @property
    def busy(self) -> bool:
        return bool(self._in_flight or self.num_requests or self.cache.tiers.num_transfers)

    def add(self, request: Request) -> None:
        """Raises RequestError if it could never finish."""
        if request.grammar is None:
            self.scheduler.add(request)
            if request.min_tokens or request.thinking_budget:
                self.token_masks.watch(request)
        else:
            self.token_masks.compile(request, request.grammar)

    def supply_image(self, request_id: int, index: int, patches: Patches) -> None:
        """Answers one of a `Progress`'s `wanted_images`."""
        self.scheduler.supply_image(request_id, index, patches)

    def abort(self, request_id: int) -> None:
        self.token_masks.forget(request_id)
        self.scheduler.abort(request_id)

    def withdraw(self, request_id: int, ticket: int) -> None:
        """End an export, and free what was on offer for it."""
        self.scheduler.abort(request_id)
        self.cache.tiers.exchange.withdraw(ticket)
        self._apply_ops()

    def cut_short(self, request_id: int, length: int) -> None:
        self.token_masks.forget(request_id)
        self.scheduler.cut_short(request_id, length)

    def abort_all(self) -> None:
        self.token_masks.forget_all()
        self.scheduler.abort_all()

    def step(self) -> Progress | None:
        """Submit a plan if there is one, and collect the oldest unless the queue has room."""
        return self.begin_step() or self.end_step()

    def begin_step(self) -> Progress | None:
        """Never waits for the device. Returns only refusals, or calls for images."""
        if self.token_masks.compiling and (refusals := self._queue_compiled()):
            return Progress(NO_IDS.astype("int64"), NO_IDS, failed=refusals)
        self._collect_transfers(0)
        plan = self.scheduler.schedule() if len(self._in_flight) < self._depth else None
        if plan is not None:
            masks = partial(self._masks, plan) if self.token_masks.constrain(plan) else None
            began, result = self.scheduler.clock(), self.executor.submit(plan, masks)
            self._in_flight.append(_Submitted(plan, result, began))
        else:
            self._apply_ops()
        full = plan is None or len(self._in_flight) >= self._depth
        self.is_due = full and bool(self._in_flight)
        if wanted := self.scheduler.take_wanted_images():
            return Progress(NO_IDS.astype("int64"), NO_IDS, wanted_images=wanted)
        return None

    def end_step(self) -> Progress | None:
        if self._in_flight:
            return self._collect_oldest() if self.is_due else None
        if self.cache.tiers.num_transfers:
            self._collect_transfers(IDLE_WAIT_SECONDS)
        elif self.num_requests:
            time.sleep(IDLE_WAIT_SECONDS)
        return None

    def capacity(self) -> Capacity:
        return self.scheduler.capacity

    def cache_stats(self) -> dict[str, Any]:
        scheduler, domains = self.scheduler, self.cache.domain_usage()
        totals = self.cache.totals if self._has_one_client else self.cache.totals_in_blocks
        return {
            "tiers": self.cache.usage(),
            "prompt_tokens": asdict(totals),
            "generated_tokens": scheduler.generated_tokens,
            "draft_tokens": scheduler.draft_policy.drafted if scheduler.draft_policy else 0,
            "accepted_draft_tokens": scheduler.draft_policy.accepted
            if scheduler.draft_policy
            else 0,
            "preemptions": scheduler.preemptions,
            "running_requests": scheduler.num_running,
            "waiting_requests": scheduler.num_waiting,
            "waiting_for": scheduler.waiting_reasons,
            **self.cache.tiers.transfer_stats(),
            "max_request_tokens": scheduler.capacity.max_cached_len,
        } | ({"domains": domains} if len(domains) > 1 else {})

    def match_cache(self, prompts: list[tuple[bytes, object]], salt: str) -> list[int]:
        """How many tokens of each prompt could be resumed. Each is int32, with its boundaries."""
        return [
            self.cache.match(np.frombuffer(keys, np.int32), salt, msgspec.convert(own, Boundaries))
            for keys, own in prompts
        ]

    def clear_cache(self) -> dict[str, Any]:
        # Before the wait, so that queued writes are dropped; after it, for the loads that land.
        for _ in range(2):
            self.cache.clear()
            self.finish_transfers()
        return self.cache_stats()

    def resize_cache(self, tier: str, size: int | str) -> dict[str, Any]:
        resize_all([self], tier, size)
        return self.cache_stats()

    def prepare_resize(self, tier: str, size: int | str) -> tuple[TierName, int]:
        """Raises ConfigError, or gives what the cache is sure to accept until the next step."""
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
            self.scheduler.check_resize(budget_bytes)
        self.cache.tiers.check_resize(name, budget_bytes)
        return name, budget_bytes

    def resize(self, tier: TierName, budget_bytes: int) -> None:
        if tier == "device":
            self.scheduler.resize(budget_bytes)
        else:
            self.cache.resize(tier, budget_bytes)
        self._apply_ops()

    def close(self) -> None:
        """End every request, write what fits to the disk tier, and free the memory."""
        try:
            self.abort_all()
            self.finish_transfers()
            self.cache.flush()
            self.finish_transfers()
        finally:
            self.token_masks.close()
            self.executor.close()

    def abandon(self) -> None:
        """Free the memory of an engine whose cache cannot be trusted."""
        self.executor.close()

    def _queue_compiled(self) -> dict[int, str]:
        refusals = {}
        for request in self.token_masks.take_compiled():
            try:
                self.scheduler.add(request)
            except RequestError as error:
                self.token_masks.forget(request.id)
                refusals[request.id] = str(error)
        return refusals

    def _masks(self, plan: Plan, drafts: Ints | None) -> Masks:
        for earlier, result, *_ in list(self._in_flight)[self._num_followed :]:
            if earlier is plan:
                break
            self.token_masks.follow(earlier, result())
            self._num_followed += 1
        return self.token_masks.masks(plan, drafts)

    def _collect_oldest(self) -> Progress:
        plan, pending, began = self._in_flight.popleft()
        result, now = pending(), self.scheduler.clock()
        seconds, self._collected_at = now - max(began, self._collected_at), now
        self.scheduler.learn_time(plan, result.seconds or seconds)
        if self._num_followed:
            self._num_followed -= 1
        else:
            self.token_masks.follow(plan, result)
        gave_up = self.token_masks.gave_up(plan)
        progress = self.scheduler.update(plan, result)
        for request_id in (*progress.finished, *progress.not_finite):
            self.token_masks.forget(request_id)
        for request_id in gave_up:
            self.abort(request_id)
        failed = {key: f"The reply cannot follow its format: {why}" for key, why in gave_up.items()}
        return replace(progress, failed=failed) if failed else progress

    def _apply_ops(self) -> None:
        if ops := self.scheduler.take_ops():
            self.executor.apply(ops)

    def _collect_transfers(self, wait_seconds: float) -> None:
        if self.cache.tiers.num_transfers:
            self._apply_ops()
            for report in self.executor.poll(wait_seconds):
                self.cache.transferred(report)
            self._apply_ops()

    def finish_transfers(self) -> None:
        while self.cache.tiers.num_local_transfers:
            self._collect_transfers(1.0)
        self._apply_ops()
        self.executor.settle()


def resize_all(engines: Sequence[Engine], tier: str, size: int | str) -> None:
    """Of every engine or none: a shrink evicts and shortens replies, which nothing undoes."""
    for engine in engines:
        name, budget_bytes = engine.prepare_resize(tier, size)
    if name == "device" and not all(engine.executor.reserve(budget_bytes) for engine in engines):
        for engine in engines:
            engine.executor.reserve(0)
        raise ConfigError(
            f"The device tier cannot grow to {format_size(budget_bytes)}: another process has "
            "just taken the memory."
        )
    for engine in engines:
        engine.resize(name, budget_bytes)
