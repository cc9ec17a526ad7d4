"""An engine for each data-parallel group, behind the methods of one."""

from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Protocol

from plait.cache.policy.placement import Placement
from plait.engine.engine import Engine, resize_all
from plait.engine.stats import summed
from plait.scheduler.capacity import Capacity
from plait.scheduler.images import Patches
from plait.scheduler.plan import Progress
from plait.scheduler.request import Request


class Ranks(Protocol):
    def flush(self) -> None:
        """Start the plans that were just submitted, as one step of all groups if need be."""

    def finished(self, groups: Sequence[int], wait: bool) -> list[int]:
        """Those whose oldest plan can be collected without holding another group up."""

    def close(self) -> None: ...


class Replicas:
    """Each group has its own requests and its own cache."""

    def __init__(self, engines: list[Engine], ranks: Ranks) -> None:
        self.engines, self._ranks, self._placement = engines, ranks, Placement(len(engines))
        self.token_masks = engines[0].token_masks
        self._ready: deque[Progress] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._ready) or any(engine.busy for engine in self.engines)

    def add(self, request: Request) -> None:
        self.engines[self.place(request)].add(request)

    def place(self, request: Request) -> int:
        """With its conversation, or else where most of it is cached, unless that is overloaded."""
        if len(self.engines) == 1:
            return 0
        self._placement.live = [engine.num_requests for engine in self.engines]
        keys = request.keys
        pulls = [
            engine.cache.pull(keys, request.salt, request.boundaries) for engine in self.engines
        ]
        group = request.group if request.conversation is None else request.conversation
        chosen = self._placement.order(pulls, group)[0]
        self._placement.choose(chosen, pulls, group)
        return chosen

    def supply_image(self, request_id: int, index: int, patches: Patches) -> None:
        for engine in self.engines:
            engine.supply_image(request_id, index, patches)

    def abort(self, request_id: int) -> None:
        for engine in self.engines:
            engine.abort(request_id)

    def cut_short(self, request_id: int, length: int) -> None:
        for engine in self.engines:
            engine.cut_short(request_id, length)

    def abort_all(self) -> None:
        self._ready.clear()
        for engine in self.engines:
            engine.abort_all()

    def step(self) -> Progress | None:
        if not self._ready:
            self._ready += filter(None, [engine.begin_step() for engine in self.engines])
            self._ranks.flush()
            stepping = [engine for engine in self.engines if engine.is_stepping]
            due = [at for at, engine in enumerate(self.engines) if engine.is_due]
            ended = [
                self.engines[at] for at in self._ranks.finished(due, len(due) == len(stepping))
            ]
            # With no step anywhere, waiting for a transfer or a grammar delays nobody.
            self._ready += filter(
                None, [one.end_step() for one in (ended if stepping else self.engines)]
            )
        return self._ready.popleft() if self._ready else None

    def capacity(self) -> Capacity:
        return self.engines[0].capacity()

    def cache_stats(self) -> dict[str, Any]:
        each = [engine.cache_stats() for engine in self.engines]
        return each[0] if len(each) == 1 else summed(each) | {"groups": each}

    def match_cache(self, prompts: list[tuple[bytes, object]], salt: str) -> list[int]:
        each = (engine.match_cache(prompts, salt) for engine in self.engines)
        return [max(lengths) for lengths in zip(*each, strict=True)]

    def clear_cache(self) -> dict[str, Any]:
        for engine in self.engines:
            engine.clear_cache()
        return self.cache_stats()

    def resize_cache(self, tier: str, size: int | str) -> dict[str, Any]:
        resize_all(self.engines, tier, size)
        return self.cache_stats()

    def finish_transfers(self) -> None:
        for engine in self.engines:
            engine.finish_transfers()

    def close(self) -> None:
        with ExitStack() as closing:
            closing.callback(self._ranks.close)
            for engine in self.engines:
                closing.callback(engine.close)

    def abandon(self) -> None:
        self._ranks.close()
