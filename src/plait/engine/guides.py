"""Holds replies to their grammars: which tokens each may sample next."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLTokenizer
from llguidance.numpy import allocate_token_bitmask, fill_next_token_bitmask_par

from plait.scheduler.plan import Masks, Plan, StepResult
from plait.scheduler.request import Request


@dataclass(slots=True)
class _Guide:
    matcher: LLMatcher
    length: int
    """Of the prompt and the tokens that `matcher` has had."""


class Guides:
    """Compiling a grammar can take a second, so a thread does it before the request is queued."""

    def __init__(self, load_vocabulary: Callable[[], LLTokenizer]) -> None:
        self._load_vocabulary = load_vocabulary
        self._compiler = ThreadPoolExecutor(2, "grammar")
        self.compiling: dict[int, tuple[Request, Future[LLMatcher]]] = {}
        self._guides: dict[int, _Guide] = {}

    @cached_property
    def vocabulary(self) -> LLTokenizer:
        return self._load_vocabulary()

    def compile(self, request: Request, grammar: str) -> None:
        # The replies to one prompt arrive together, and share the work.
        last = next(reversed(self.compiling.values()), None)
        if last and last[0].grammar == grammar:
            future = last[1]
        else:
            future = self._compiler.submit(LLMatcher, self.vocabulary, grammar, log_level=0)
        self.compiling[request.id] = request, future

    def take_compiled(self) -> Iterator[Request]:
        for request, future in list(self.compiling.values()):
            if future.done():
                del self.compiling[request.id]
                self._guides[request.id] = _Guide(future.result().deep_copy(), len(request.prompt))
                yield request

    def forget(self, request_id: int) -> None:
        self.compiling.pop(request_id, None)
        self._guides.pop(request_id, None)

    def forget_all(self) -> None:
        self.compiling.clear()
        self._guides.clear()

    def constrain(self, plan: Plan) -> bool:
        return next(self._among(plan), None) is not None

    def follow(self, plan: Plan, result: StepResult) -> dict[int, str]:
        """Take in a step's tokens, if they are new. Returns why any grammar gave up."""
        ends = (plan.starts + plan.counts)[plan.sampled]
        for index, _, guide in self._among(plan):
            if guide.length == ends[index] and not guide.matcher.is_stopped():
                guide.matcher.consume_token(int(result.tokens[index]))
                guide.length += 1
        return {
            request_id: guide.matcher.get_error().partition("\n")[0]
            for _, request_id, guide in self._among(plan)
            if guide.matcher.is_error()
        }

    def masks(self, plan: Plan) -> Masks:
        """Every earlier plan must have been followed."""
        guided = list(self._among(plan))
        allowed = allocate_token_bitmask(len(guided), self.vocabulary.vocab_size)
        matchers = [(guide.matcher, row) for row, (_, _, guide) in enumerate(guided)]
        fill_next_token_bitmask_par(self._workers, matchers, allowed)
        return Masks(np.array([index for index, _, _ in guided], np.int32), allowed)

    def close(self) -> None:
        self._compiler.shutdown(wait=False, cancel_futures=True)

    @cached_property
    def _workers(self) -> LLExecutor:
        return LLExecutor()

    def _among(self, plan: Plan) -> Iterator[tuple[int, int, _Guide]]:
        """The guided requests that `plan` samples for, each with its place among the sampled."""
        if self._guides:
            for index, request_id in enumerate(plan.request_ids[plan.sampled].tolist()):
                if guide := self._guides.get(request_id):
                    yield index, request_id, guide
