"""Batch generation, with the engine in the caller's process."""

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any, Self

from tqdm import tqdm

from plait.config.checkpoint import Checkpoint
from plait.config.options import read_options
from plait.errors import EngineDeadError, RequestError
from plait.frontend.generation import Generation, OpenReplies
from plait.frontend.outputs import RequestOutput
from plait.frontend.params import SamplingParams
from plait.frontend.requests import Prompt, RequestMaker
from plait.frontend.tokenizer import Message, Tokenizer
from plait.runtime.build import build_engine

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
        checkpoint = Checkpoint.open(model)
        tokenizer = Tokenizer(checkpoint.folder)
        built = build_engine(checkpoint, self.options)
        self._engine = built.engine
        self._close = weakref.finalize(self, built.executor.close)
        self._close.atexit = False
        self._maker = RequestMaker(checkpoint, tokenizer, built.info)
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
        if isinstance(batch, str | Mapping) or (len(batch) and isinstance(batch[0], Integral)):
            batch = [batch]
        each: Sequence[SamplingParams | None]
        each = (
            sampling_params
            if isinstance(sampling_params, Sequence)
            else [sampling_params] * len(batch)
        )
        if len(each) != len(batch):
            raise RequestError(f"There are {len(batch)} prompts but {len(each)} sampling_params.")
        generations = [
            self._maker.make(*pair, cache_salt) for pair in zip(batch, each, strict=True)
        ]
        with self._lock:
            self._run(generations, use_tqdm)
        return [generation.take() for generation in generations]

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        cache_salt: str | None = None,
        use_tqdm: bool = False,
    ) -> list[RequestOutput]:
        """Reply to one conversation, or to each of a list of them."""
        batch: Any = messages if messages and isinstance(messages[0], list | tuple) else [messages]
        prompts = [
            self._maker.chat_prompt(
                one, tools, chat_template_kwargs, add_generation_prompt=add_generation_prompt
            )
            for one in batch
        ]
        return self.generate(prompts, sampling_params, cache_salt=cache_salt, use_tqdm=use_tqdm)

    def cache_stats(self) -> dict[str, Any]:
        """What `GET /v1/cache` gives."""
        with self._lock:
            return self._engine.cache_stats()

    def clear_cache(self) -> dict[str, Any]:
        with self._lock:
            return self._engine.clear_cache()

    def close(self) -> None:
        """Free the weights and the cache. This also happens when the object is collected."""
        with self._lock:
            self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(self, generations: list[Generation], use_tqdm: bool) -> None:
        if not self._close.alive:
            raise EngineDeadError("This LLM is closed.")
        scheduler, replies = self._engine.scheduler, OpenReplies()
        requests = replies.add(generations)
        try:
            for request in requests:
                scheduler.add(request)
            with tqdm(total=len(requests), unit="reply", disable=not use_tqdm) as bar:
                while self._engine.busy:
                    progress = self._engine.step()
                    for reply, cut_short in replies.advance(progress) if progress else ():
                        if cut_short:
                            scheduler.abort(reply.request.id)
                    bar.update(len(requests) - len(replies.by_id) - bar.n)
        except BaseException:
            # Ctrl-C can land anywhere in a step, so nothing in the cache can be trusted.
            self._engine.reset()
            raise
