"""Batch generation, with the engine in the caller's process."""

import os
import signal
import threading
import weakref
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from plait.build import start_engine
from plait.compat.options import read_options
from plait.config.checkpoint import Checkpoint
from plait.errors import ConfigError, EngineDeadError, NotFiniteError, RequestError
from plait.frontend.defaults import Defaults
from plait.frontend.generation import Generation, OpenReplies
from plait.frontend.outputs import RequestOutput
from plait.frontend.params import SamplingParams
from plait.frontend.requests import Prompt, RequestMaker
from plait.frontend.torchrun import follow_if_launched
from plait.text.template import Chat
from plait.text.tokenizer import Message, Tokenizer
from plait.text.tools import ToolChoice
from plait.text.vocabulary import vocabulary_loader

Params = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """`options` are the flags of `plait serve`, with underscores. Calls run one at a time."""

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        config: str | os.PathLike[str] | None = None,
        set: Iterable[str] = (),
        **options: Any,
    ) -> None:
        self.options = read_options(options, config, set)
        if self.options.role != "both":
            raise ConfigError(f"--role {self.options.role} is for `plait serve`.")
        follow_if_launched(model, self.options)
        checkpoint = Checkpoint.open(model, self.options)
        defaults = Defaults.of(checkpoint, self.options)
        tokenizer = Tokenizer(checkpoint.folder, self.options.chat_template)
        vocabulary = vocabulary_loader(checkpoint, tokenizer)
        started = start_engine(checkpoint, self.options, vocabulary=vocabulary, for_batches=True)
        self._engine, info = started.engine, started.info
        self._close = weakref.finalize(self, self._engine.close)
        self._close.atexit = bool(self.options.disk_cache)
        self._maker = RequestMaker(checkpoint, tokenizer, info, defaults, vocabulary)
        self._lock = threading.Lock()

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """One result for each prompt, in order. If any is invalid, none runs."""
        batch: Any = prompts
        if (
            isinstance(batch, str | Mapping)
            or not isinstance(batch, Collection)
            or (len(batch) and isinstance(next(iter(batch)), Integral))
        ):
            batch = [batch]
        return self._generate(batch, sampling_params, cache_salt, use_tqdm)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: ToolChoice = None,
        parallel_tool_calls: bool = True,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        how = tools, tool_choice, parallel_tool_calls, chat_template_kwargs, add_generation_prompt
        chats = [Chat(one, *how, continue_final_message) for one in batch]
        return self._generate(chats, sampling_params, cache_salt, use_tqdm)

    def get_tokenizer(self) -> Any:
        """The model's tokenizer from transformers. It is a copy: edits do not reach requests."""
        return self._maker.tokenizer.copy_for_caller

    def cache_stats(self) -> dict[str, Any]:
        """What `GET /v1/cache` gives."""
        with self._exclusive():
            return self._engine.cache_stats()

    def clear_cache(self) -> dict[str, Any]:
        with self._exclusive():
            return self._engine.clear_cache()

    def resize_cache(self, tier: str, size: int | str) -> dict[str, Any]:
        """Give the tier "device", "host" or "disk" a new budget."""
        with self._exclusive():
            self._engine.resize_cache(tier, size)
            self._engine.finish_transfers()
            self._maker.info = replace(self._maker.info, capacity=self._engine.capacity())
            return self._engine.cache_stats()

    def close(self) -> None:
        """Write out the disk tier and free all memory, as also happens on collection."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock:
            if not self._close.alive:
                raise EngineDeadError("This LLM is closed.")
            yield

    def _generate(
        self, batch: Collection[Prompt | Chat], params: Params, salt: str | None, use_tqdm: bool
    ) -> list[RequestOutput]:
        each: Sequence[SamplingParams | None]
        each = params if isinstance(params, Sequence) else [params] * len(batch)
        if len(each) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts but {len(each)} sampling_params.")
        generations = [self._maker.make(*pair, salt) for pair in zip(batch, each, strict=True)]
        with self._exclusive():
            self._run(generations, use_tqdm)
        return [generation.take() for generation in generations]

    def _run(self, generations: list[Generation], use_tqdm: bool) -> None:
        engine, replies = self._engine, OpenReplies()
        requests = replies.add(generations)
        bar = tqdm(total=len(requests), unit="reply", disable=not use_tqdm)
        with _deferred_interrupt() as interrupted, bar:
            try:
                for request in sorted(requests, key=lambda one: one.priority):
                    engine.add(request)
                while engine.busy:
                    if interrupted.is_set():
                        engine.abort_all()
                    if (progress := engine.step()) is None:
                        continue
                    for error in progress.errors.values():
                        raise error
                    for request_id, index, image in replies.wanted_images(progress):
                        engine.supply_image(request_id, index, image.patches())
                    for one, cut_short in replies.advance(progress):
                        if cut_short:
                            engine.cut_short(one.request_id, one.length)
                    bar.update(len(requests) - len(replies.by_id) - bar.n)
            except (RequestError, NotFiniteError):
                engine.abort_all()
                raise
            except BaseException:
                # A step was left half done, so nothing in the cache can be trusted or kept.
                self._close.detach()
                engine.abandon()
                raise


@contextmanager
def _deferred_interrupt() -> Iterator[threading.Event]:
    """Holds Ctrl-C back until the block ends, so that it cannot land in the middle of a step."""
    interrupted = threading.Event()
    previous = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(previous):
        yield interrupted
        return
    signal.signal(signal.SIGINT, lambda *_: interrupted.set())
    try:
        yield interrupted
    finally:
        signal.signal(signal.SIGINT, previous)
    if interrupted.is_set():
        raise KeyboardInterrupt
