"""Streaming generation, with the engine in a process of its own."""

import asyncio
import contextlib
import itertools
import os
import threading
import weakref
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any, Self

from plait.cache.boundaries import Boundaries
from plait.cache.spec import Ints
from plait.compat.options import read_options
from plait.config.checkpoint import Checkpoint
from plait.engine import messages
from plait.engine.client import EngineProcess, error_from
from plait.engine.watchdog import Watchdog
from plait.errors import EngineDeadError, PlaitError, RequestError
from plait.frontend.defaults import Defaults
from plait.frontend.generation import Generation, OpenReplies, OpenReply
from plait.frontend.outputs import RequestOutput
from plait.frontend.params import SamplingParams
from plait.frontend.requests import Prompt, RequestMaker
from plait.frontend.torchrun import follow_if_launched
from plait.scheduler.capacity import Capacity
from plait.scheduler.images import Patches
from plait.scheduler.plan import Progress
from plait.scheduler.request import Request
from plait.text.images.prompt import PromptImage
from plait.text.template import Chat
from plait.text.tokenizer import Message, Tokenizer
from plait.text.tools import ToolChoice
from plait.text.vocabulary import end_ids, vocabulary_loader


class _Stream:
    """The waiting reader of some generations."""

    def __init__(self, on_token: Callable[[OpenReply, Progress], None] | None) -> None:
        self.on_token = on_token
        self.unsent: deque[Request] = deque()
        self.woken = asyncio.Event()
        self.grown: dict[Generation, None] = {}
        self.error: PlaitError | None = None


class _LoopState:
    """The requests of one event loop. Only that loop touches them."""

    def __init__(self, engine: EngineProcess) -> None:
        self._engine = engine
        self.replies = OpenReplies()
        self.streams: dict[Generation, _Stream] = {}

    def handle(self, message: messages.FromEngine) -> None:
        if isinstance(message, messages.Stepped):
            for request_id, error in message.progress.errors.items():
                self._refuse(request_id, messages.failure_of(error))
            for wanted in self.replies.wanted_images(message.progress):
                self._supply(*wanted)
            for one, cut_short in self.replies.advance(message.progress):
                if cut_short:
                    self._engine.send(messages.CutShort(one.request_id, one.length))
                stream = self.streams[one.generation]
                stream.grown[one.generation] = None
                stream.woken.set()
                if stream.unsent and one.reply.output.finish_reason:
                    self._engine.send(messages.Add([stream.unsent.popleft()]))
                if stream.on_token:
                    stream.on_token(one, message.progress)
        elif isinstance(message, messages.Refused):
            self._refuse(message.request_id, message.failure)
        elif isinstance(message, messages.Failure):
            self._fail(self.streams.values(), message)

    def _supply(self, request_id: int, index: int, image: PromptImage) -> None:
        def send(decoded: asyncio.Future[Patches]) -> None:
            if error := decoded.exception():
                why = f"Image {index + 1} could not be decoded again: {error!r}."
                self._refuse(request_id, messages.failure_of(RequestError(why, "messages")))
            else:
                self._engine.send(messages.SupplyImage(request_id, index, decoded.result()))

        asyncio.get_running_loop().run_in_executor(None, image.patches).add_done_callback(send)

    def _refuse(self, request_id: int, failure: messages.Failure) -> None:
        if one := self.replies.by_id.get(request_id):
            self._fail([self.streams[one.generation]], failure)

    def _fail(self, streams: Iterable[_Stream], failure: messages.Failure) -> None:
        for stream in streams:
            stream.error = error_from(failure)
            stream.woken.set()


class _Dispatcher:
    """Takes the engine's messages on the reader thread, and passes them to whoever waits."""

    def __init__(self, engine: EngineProcess, stall_seconds: float, on_cpu: bool) -> None:
        self.lock = threading.Lock()
        self.loops: dict[asyncio.AbstractEventLoop, _LoopState] = {}
        self.failure: messages.Failure | None = None
        self._calls: dict[int, tuple[str, Future[messages.Returned]]] = {}
        self._engine, self._call_ids = engine, itertools.count()
        self._stall_seconds, self._on_cpu = stall_seconds, on_cpu
        engine.listen(self.handle)
        ping = partial(self.call, "capacity")
        self.watchdog = Watchdog(engine.pid, stall_seconds, ping, self._works_on_cpu, self._give_up)

    def call(self, method: str, *arguments: object) -> Future[messages.Returned]:
        call_id, future = next(self._call_ids), Future[messages.Returned]()
        # A running future cannot be cancelled, so the reader thread can always complete it.
        future.set_running_or_notify_cancel()
        with self.lock:
            if self.failure:
                future.set_exception(error_from(self.failure))
            else:
                self._calls[call_id] = method, future
                self._engine.send(messages.Call(call_id, method, list(arguments)))
        return future

    def _works_on_cpu(self) -> bool:
        """Pinning a large host tier takes minutes."""
        with self.lock:
            return self._on_cpu or any(name == "resize_cache" for name, _ in self._calls.values())

    def _give_up(self) -> None:
        why = f"The engine made no progress for {self._stall_seconds:g} s, and was ended."
        self.handle(messages.Failure(EngineDeadError.__name__, why))
        self._engine.kill()

    def handle(self, message: messages.FromEngine) -> None:
        with self.lock:
            if self.failure:
                return
            if isinstance(message, messages.Returned):
                self._calls.pop(message.call_id)[1].set_result(message)
                return
            if isinstance(message, messages.Failure):
                message = self.failure = messages.Failure(EngineDeadError.__name__, message.message)
                while self._calls:
                    self._calls.popitem()[1][1].set_exception(error_from(message))
            for loop, state in list(self.loops.items()):
                try:
                    loop.call_soon_threadsafe(state.handle, message)
                except RuntimeError:  # The loop is closed.
                    del self.loops[loop]


class AsyncLLM:
    """Takes the arguments of `LLM`. The constructor blocks until the model is ready."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        config: str | os.PathLike[str] | None = None,
        set: Iterable[str] = (),
        **options: Any,
    ) -> None:
        self.options = read_options(options, config, set)
        follow_if_launched(model, self.options)
        checkpoint = Checkpoint.open(model, self.options)
        defaults = Defaults.of(checkpoint, self.options)
        self._engine = EngineProcess(checkpoint.name, self.options)
        self._close = weakref.finalize(self, self._engine.close)
        try:
            tokenizer = Tokenizer(checkpoint.folder, self.options.chat_template)
            self._engine.supply_tokenizer(tokenizer.serialized(), end_ids(checkpoint, tokenizer))
            vocabulary = vocabulary_loader(checkpoint, tokenizer)
            # Loading holds the GIL for about a second, so it must not wait for the first grammar.
            if (size := checkpoint.setting("vocab_size")) and isinstance(size, int) and size > 0:
                with contextlib.suppress(RequestError):
                    vocabulary(size)
            info = self._engine.wait_until_ready()
            self.maker = RequestMaker(checkpoint, tokenizer, info, defaults, vocabulary)
        except BaseException:
            self.close()
            raise
        self._dispatcher = _Dispatcher(
            self._engine, self.options.stall_timeout, self.maker.info.on_cpu
        )

    async def generate(
        self,
        prompt: Prompt | Chat,
        sampling_params: SamplingParams | None = None,
        *,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yields the output so far whenever it grows. Leaving the loop aborts the request."""
        generation = await asyncio.to_thread(self.maker.make, prompt, sampling_params, cache_salt)
        async with contextlib.aclosing(self.run([generation])) as outputs:
            async for _, output in outputs:
                yield output

    def chat(
        self,
        messages: Sequence[Message],
        sampling_params: SamplingParams | None = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        chat = Chat(messages, tools, tool_choice, parallel_tool_calls, chat_template_kwargs)
        return self.generate(chat, sampling_params, cache_salt=cache_salt)

    async def run(
        self,
        generations: Sequence[Generation],
        *,
        streamed: bool = True,
        only_diffs: bool = False,
        on_token: Callable[[OpenReply, Progress], None] | None = None,
    ) -> AsyncGenerator[tuple[int, RequestOutput], None]:
        """Run what `maker` made. Yields each generation's index with its output so far.

        A slow reader gets fewer and larger steps, and holds nobody up.
        """
        with self._dispatcher.lock:
            self.check_health()
            state = self._dispatcher.loops.setdefault(
                asyncio.get_running_loop(), _LoopState(self._engine)
            )
        stream = _Stream(on_token)
        unfinished = {generation: index for index, generation in enumerate(generations)}
        state.streams |= dict.fromkeys(generations, stream)
        # One caller leaves an eighth of the batch to the others, however many replies it wants.
        share = max(1, self.maker.info.max_batch_size * 7 // 8)
        if len(requests := state.replies.add(generations)) > 1:
            requests = [replace(request, call=requests[0].id) for request in requests]
        stream.unsent += requests[share:]
        self._engine.send(messages.Add(requests[:share]))
        try:
            while unfinished:
                await stream.woken.wait()
                stream.woken.clear()
                while stream.grown:
                    generation = next(iter(stream.grown))
                    del stream.grown[generation]
                    if generation.finished:
                        yield unfinished.pop(generation), generation.take(only_diffs=only_diffs)
                    elif streamed:
                        yield unfinished[generation], generation.take(only_diffs=only_diffs)
                if stream.error and unfinished:
                    raise stream.error
        finally:
            for generation in generations:
                del state.streams[generation]
            if open_ids := state.replies.remove(generations):
                self._engine.send(messages.Abort(open_ids))

    def get_tokenizer(self) -> Any:
        """As in `LLM`."""
        return self.maker.tokenizer.copy_for_caller

    @property
    def num_open(self) -> int:
        """Replies that are waiting or running."""
        with self._dispatcher.lock:
            return sum(len(state.replies.by_id) for state in self._dispatcher.loops.values())

    def check_health(self) -> None:
        """Raises EngineDeadError if the engine has stopped."""
        if self._dispatcher.failure:
            raise error_from(self._dispatcher.failure)

    def check_progress(self) -> None:
        """Also raises it while the engine seems frozen, though it may yet go on."""
        self.check_health()
        if seconds := self._dispatcher.watchdog.stalled_seconds:
            raise EngineDeadError(f"The engine has made no progress for {seconds:.0f} s.")

    async def cache_stats(self) -> dict[str, Any]:
        """What `GET /v1/cache` gives."""
        return await self._call("cache_stats")

    async def match_cache(
        self, prompts: Iterable[tuple[Ints, Boundaries]], salt: str = ""
    ) -> list[int]:
        """How many tokens of each prompt from `maker.lookup` could be resumed now."""
        plain = [(keys.tobytes(), own) for keys, own in prompts]
        return await self._call("match_cache", plain, salt)

    async def clear_cache(self) -> dict[str, Any]:
        """Drop everything that no running request holds."""
        return await self._call("clear_cache")

    async def resize_cache(self, tier: str, size: int | str) -> dict[str, Any]:
        """Give the tier "device", "host" or "disk" a new budget, while requests go on."""
        # The engine checks them. They only have to get there.
        given = (str(one).encode(errors="backslashreplace").decode() for one in (tier, size))
        stats = await self._call("resize_cache", *given)
        self.maker.info = replace(
            self.maker.info, capacity=Capacity(**await self._call("capacity"))
        )
        return stats

    def stop(self) -> None:
        """Tell the engine to stop, without waiting. Open requests get an EngineDeadError."""
        self._engine.send(messages.Stop())

    def close(self) -> None:
        """Stop the engine, and wait for it to write out the disk tier."""
        self._close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def _call(self, method: str, *arguments: object) -> Any:
        returned = await asyncio.wrap_future(self._dispatcher.call(method, *arguments))
        if returned.failure:
            raise error_from(returned.failure)
        return returned.value
