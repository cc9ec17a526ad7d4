"""Checks a prompt and its parameters, and makes the engine's requests from them."""

import itertools
import secrets
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from plait.cache.spec import Ints
from plait.config.checkpoint import Checkpoint
from plait.engine.messages import EngineInfo
from plait.errors import CheckpointError, RequestError
from plait.frontend.generation import Generation
from plait.frontend.hints import resume_offsets
from plait.frontend.messages import for_template
from plait.frontend.params import SamplingParams, check_number
from plait.frontend.tokenizer import Message, Tokenizer, check_text
from plait.scheduler.request import MAX_STOP_IDS, Request, Sampling

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`
and `hints`: token counts at which later prompts may leave this one."""

_NEUTRAL: dict[str, Any] = {
    "temperature": 1.0,
    "top_k": 0,
    "top_p": 1.0,
    "min_p": 0.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "repetition_penalty": 1.0,
}
_MAX_SALT_CHARACTERS = 1024
# Below this, dividing by the temperature only turns rounding into randomness.
_GREEDY_TEMPERATURE = 1e-5


def sampling_defaults(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.generation_config
    defaults = {name: stored[name] for name in _NEUTRAL if stored.get(name) is not None}
    if stored.get("do_sample") is False:
        defaults["temperature"] = 0.0
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise CheckpointError(f"In generation_config.json, {error}") from error
    return _NEUTRAL | defaults


class RequestMaker:
    """Safe to call from several threads."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: Tokenizer, info: EngineInfo) -> None:
        self.tokenizer, self.info = tokenizer, info
        self._defaults = sampling_defaults(checkpoint)
        # Qwen3.5's config.json names the end of a document, and only its tokenizer that of a turn.
        self._eos_ids = {
            int(token_id)
            for source in (
                checkpoint.generation_config.get("eos_token_id"),
                checkpoint.setting("eos_token_id"),
                tokenizer.eos_id,
            )
            if source is not None
            for token_id in np.atleast_1d(source)
        }
        self._ids = itertools.count()

    def chat_prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
    ) -> Prompt:
        render = partial(
            self.tokenizer.render_chat,
            tools=tools,
            variables=chat_template_kwargs,
            add_generation_prompt=add_generation_prompt,
        )
        messages = for_template(messages)
        text = render(messages)
        token_ids, hints = self.tokenizer.encode_chat(text, resume_offsets(render, messages, text))
        return {"prompt": text, "prompt_token_ids": token_ids, "hints": hints}

    def make(self, prompt: Prompt, params: SamplingParams | None, salt: str | None) -> Generation:
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {params!r}.")
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        for key in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt", "hints"}:
            raise RequestError(f"A prompt cannot have {key!r}.", "prompt")
        text, given = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if given is None and isinstance(text, str):
            given = self.tokenizer.encode(text)
        tokens = self._token_array(given, "prompt")
        if not len(tokens):
            raise RequestError("The prompt is empty.", "prompt")
        salt = prompt.get("cache_salt") or salt or ""
        if not isinstance(salt, str) or len(salt) > _MAX_SALT_CHARACTERS:
            raise RequestError(
                f"cache_salt must be a string of at most {_MAX_SALT_CHARACTERS} characters.",
                "cache_salt",
            )
        check_text(salt, "cache_salt")
        max_tokens = None if params.max_tokens is None else int(params.max_tokens)
        self.info.capacity.max_length(len(tokens), max_tokens)
        sampling, hints = self._sampling(params), prompt.get("hints", ())
        for hint in hints:
            check_number("hints", hint, True, 0, len(tokens))
        hints = tuple(map(int, hints))
        requests = [
            Request(next(self._ids), tokens, max_tokens, replace(sampling, seed=seed), salt, hints)
            for seed in _seeds(params)
        ]
        return Generation(text, tokens.tolist(), params, self.tokenizer, requests)

    def _sampling(self, params: SamplingParams) -> Sampling:
        chosen = {}
        for name, neutral in _NEUTRAL.items():
            value = getattr(params, name)
            chosen[name] = type(neutral)(self._defaults[name] if value is None else value)
        if chosen["temperature"] < _GREEDY_TEMPERATURE:
            chosen["temperature"] = 0.0
        stop_ids = set(self._token_array(params.stop_token_ids or (), "stop_token_ids").tolist())
        stop_ids |= set() if params.ignore_eos else self._eos_ids
        if len(stop_ids) > MAX_STOP_IDS:
            raise RequestError(
                f"stop_token_ids and the model's own come to more than {MAX_STOP_IDS}.",
                "stop_token_ids",
            )
        biases = params.logit_bias or {}
        biased = self._token_array(list(biases), "logit_bias").tolist()
        return Sampling(
            **chosen,
            logit_bias=dict(zip(biased, map(float, biases.values()), strict=True)),
            logprobs=None if params.logprobs is None else int(params.logprobs),
            stop_ids=tuple(stop_ids),
        )

    def _token_array(self, token_ids: Any, param: str) -> Ints:
        try:
            array = np.asarray(token_ids)
        except ValueError:
            array = np.asarray(None)
        if array.ndim != 1 or (len(array) and array.dtype.kind not in "iu"):
            raise RequestError(f"{param} must hold token ids, which are small integers.", param)
        vocab_size = self.info.vocab_size
        for token_id in array[(array < 0) | (array >= vocab_size)][:1]:
            raise RequestError(
                f"{param} has the token id {token_id}, but ids run from 0 to {vocab_size - 1}.",
                param,
            )
        return array.astype(np.int32)


def _seeds(params: SamplingParams) -> Iterable[int]:
    first = secrets.randbits(64) if params.seed is None else int(params.seed)
    # A large odd stride, so that the second reply of seed 1 is not the first of seed 2.
    return ((first + index * 0xD1342543DE82EF95) % 2**64 for index in range(params.n))
