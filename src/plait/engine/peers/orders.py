"""A prefill worker's endpoint for orders: decode workers' requests to compute a prompt."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np

from plait.engine.engine import Engine
from plait.engine.messages import EngineInfo
from plait.engine.peers.protocol import (
    Accepted,
    Order,
    PeerConnection,
    PeerError,
    Received,
    Refusal,
)
from plait.engine.replicas import Replicas
from plait.errors import RequestError
from plait.scheduler.exports import OrderedImages
from plait.scheduler.request import Request

# Far above the ids that the front gives out.
_FIRST_ID = 2**62


@dataclass
class _Job:
    request_id: int
    ranks_left: int
    group: Future[int] = field(default_factory=Future)
    ended: threading.Event = field(default_factory=threading.Event)


BetweenSteps = Callable[[Callable[[], None]], None]
"""Runs some work on the engine's thread."""


class OrderService:
    """A prompt is held until all ranks that ordered it have received it, or one fails."""

    def __init__(
        self,
        engine: Engine | Replicas,
        info: EngineInfo,
        layouts: list[bytes],
        between_steps: BetweenSteps,
    ) -> None:
        """`layouts` describe the cache of each data-parallel group."""
        self._engine, self._info, self._layouts = engine, info, layouts
        self._engines = engine.engines if isinstance(engine, Replicas) else [engine]
        self._between_steps, self._ids = between_steps, itertools.count(_FIRST_ID)
        self._jobs: dict[int, _Job] = {}
        self._lock = threading.Lock()

    def serve(self, peer: PeerConnection) -> None:
        order = peer.expect(Order)
        with self._lock:
            if (job := self._jobs.get(order.ticket)) is None:
                job = self._jobs[order.ticket] = _Job(next(self._ids), order.ranks)
                self._between_steps(partial(self._add, order, job))
        try:
            peer.send(Accepted(self._layouts[job.group.result(peer.seconds_left)]))
            peer.expect(Received)
            with self._lock:
                job.ranks_left -= 1
            if job.ranks_left > 0:
                # Until the deadline at most: one of the others may never connect.
                job.ended.wait(peer.seconds_left)
        except RequestError as error:
            peer.send(Refusal(str(error).rstrip(".")))
            raise PeerError from error
        finally:
            with self._lock:
                if not job.ended.is_set():
                    job.ended.set()
                    del self._jobs[order.ticket]
                    self._between_steps(partial(self._withdraw, order.ticket, job))

    def _add(self, order: Order, job: _Job) -> None:
        try:
            ordered = self._images_of(order)
            tokens = np.frombuffer(ordered.prompt[: len(ordered.prompt) // 4 * 4], "<i4")
            vocab_size = self._info.vocab_size
            is_prompt = len(tokens) >= 2 and 0 <= tokens.min() <= tokens.max() < vocab_size
            if order.ticket < 1 or not is_prompt:
                raise RequestError("the order does not hold a prompt for this model")
            request = Request(
                job.request_id,
                tokens,
                1,
                salt=order.salt,
                hints=order.hints,
                conversation=order.conversation,
                export=order.ticket,
                images=ordered.images,
                boundaries=order.boundaries.plus(len(tokens) - 1),
            )
            if request.images and request.keys.astype("<i4").tobytes() != order.tokens:
                raise RequestError("the order's images do not give its keys")
            group = self._engine.place(request) if isinstance(self._engine, Replicas) else 0
            self._engines[group].add(request)
            for index, patches in ordered.patches.items():
                self._engines[group].supply_image(request.id, index, np.frombuffer(patches, "u1"))
            job.group.set_result(group)
        except RequestError as error:
            job.group.set_exception(error)

    def _images_of(self, order: Order) -> OrderedImages:
        if not order.images:
            return OrderedImages(order.tokens, (), {})
        if self._info.why_no_images:
            raise RequestError(f"it takes no images. {self._info.why_no_images}")
        try:
            ordered = msgspec.msgpack.decode(order.images, type=OrderedImages)
        except msgspec.DecodeError as error:
            raise RequestError(f"the order's images are malformed: {error}") from error
        sizes, position = {}, 0
        for index, image in enumerate(ordered.images):
            in_place = position <= image.start and image.end <= len(ordered.prompt) // 4
            if not in_place or min(image.rows, image.columns) < 1:
                raise RequestError("the order's images do not lie in its prompt")
            sizes[index], position = image.rows * image.columns, image.end
        for index, patches in ordered.patches.items():
            if len(patches) != sizes.get(index, -1) * self._info.patch_bytes_per_token:
                raise RequestError("the order's patches do not fit this model")
        return ordered

    def _withdraw(self, ticket: int, job: _Job) -> None:
        if not job.group.exception():
            self._engines[job.group.result()].withdraw(job.request_id, ticket)
