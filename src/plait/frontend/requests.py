"""Checks a prompt and its parameters, and makes the engine's requests from them."""

import itertools
import random
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from plait.cache.boundaries import ANYWHERE, Boundaries
from plait.cache.spec import Ints
from plait.config.checkpoint import Checkpoint
from plait.config.options import Options
from plait.engine.messages import EngineInfo
from plait.errors import RequestError
from plait.frontend.defaults import NEUTRAL, Defaults
from plait.frontend.generation import Generation
from plait.frontend.params import SamplingParams, check_number
from plait.scheduler.images import Image, keys_of
from plait.scheduler.request import MAX_STOP_IDS, Request, Sampling, ThinkingBudget
from plait.text.boundaries import boundaries_of, find_joints
from plait.text.grammar.checker import GrammarChecker
from plait.text.images.prompt import ChatTokens, PromptImage, with_images
from plait.text.images.reader import ImageReader
from plait.text.messages import image_parts
from plait.text.reply_grammar import reply_grammar
from plait.text.reply_parser import THINK, THINK_END, Expected
from plait.text.template import Chat, ChatTemplate, Rendered
from plait.text.tokenizer import Tokenizer, check_text
from plait.text.vocabulary import LoadVocabulary, end_ids, vocabulary_loader

Prompt = str | Sequence[int] | Mapping[str, Any]
"""Text, token ids, or a mapping with `prompt` or `prompt_token_ids`, and perhaps `cache_salt`
and `hints`: token counts at which later prompts may leave this one."""

_MAX_NAME_CHARACTERS = 1024
# Clients count tokens to learn how much to cut, so some excess must be allowed.
_COUNTED_CONTEXTS = 4
# Below this, dividing by the temperature only turns rounding into randomness.
_GREEDY_TEMPERATURE = 1e-5


def checked_salt(salt: object) -> str:
    return _checked_name(salt, "cache_salt")


def _checked_name(name: object, param: str) -> str:
    name = name or ""
    if not isinstance(name, str) or len(name) > _MAX_NAME_CHARACTERS:
        raise RequestError(
            f"{param} must be a string of at most {_MAX_NAME_CHARACTERS} characters.", param
        )
    check_text(name, param)
    return name


class RequestMaker:
    """Safe to call from several threads."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: Tokenizer,
        info: EngineInfo,
        defaults: Defaults | None = None,
        vocabulary: LoadVocabulary | None = None,
    ) -> None:
        self.tokenizer, self.info = tokenizer, info
        defaults = defaults or Defaults.of(checkpoint, Options())
        self._defaults = defaults.sampling
        seed = defaults.seed
        self._random = random.SystemRandom() if seed is None else random.Random(seed)
        self._eos_ids = set(end_ids(checkpoint, tokenizer))
        self._ids = itertools.count()
        self.template = ChatTemplate(tokenizer, defaults.variables)
        self._vocabulary = vocabulary or vocabulary_loader(checkpoint, tokenizer)
        self._checkpoint, self._loading = checkpoint, threading.Lock()
        self._checker: GrammarChecker | None = None
        self._images = ImageReader(checkpoint, info.why_no_images)

    def grammar_checker(self) -> GrammarChecker:
        with self._loading:
            if self._checker is None:
                self._checker = GrammarChecker(self._vocabulary(self.info.vocab_size))
            return self._checker

    def make(
        self,
        prompt: Prompt | Chat,
        params: SamplingParams | None,
        salt: str | None,
        conversation: str | None = None,
        tenant: str = "",
    ) -> Generation:
        """`tenant` only keeps clients' images apart here. The caller adds it to requests' salts."""
        params = SamplingParams() if params is None else params
        if not isinstance(params, SamplingParams):
            raise RequestError(f"sampling_params must be SamplingParams, not {params!r}.")
        conversation = _checked_name(conversation, "conversation_id") or None
        if not isinstance(prompt, Chat):
            return self._generation(_as_mapping(prompt), params, salt, conversation, Expected())
        rendered, chat = self._read_chat(prompt, tenant + checked_salt(salt))
        tokenized = {
            "prompt": str(rendered.text),
            "prompt_token_ids": chat.token_ids,
            "hints": chat.hints,
        }
        opener = self.template.dialect.tags[0] if self.template.dialect else ""
        if rendered.forbids_calls and (call_id := self.tokenizer.token_id(opener)) is not None:
            params = replace(params, logit_bias={**(params.logit_bias or {}), call_id: -100})
        boundaries = self._boundaries(rendered, chat)
        return self._generation(
            tokenized, params, salt, conversation, rendered.expected, chat.images, boundaries
        )

    def lookup(self, prompt: Prompt | Chat, salt: str = "") -> tuple[Ints, Boundaries]:
        """What the cache would know the prompt by. No grammar is compiled.

        Here and in `counted_tokens`, `salt` begins with the tenant.
        """
        if not isinstance(prompt, Chat):
            return self._tokens(_as_mapping(prompt)), ANYWHERE
        rendered, chat = self._read_chat(prompt, salt)
        keys = keys_of(self._tokens(_as_mapping(chat.token_ids)), self._for_engine(chat.images))
        return keys, self._boundaries(rendered, chat)

    def counted_tokens(
        self, prompt: str | Chat, salt: str, add_special_tokens: bool = False
    ) -> list[int]:
        """For a client that only counts, and whose prompt may be too long."""
        if isinstance(prompt, Chat):
            return self._read_chat(prompt, salt, only_counts=True)[1].token_ids
        self.tokenizer.refuse_far_beyond(prompt, self.info.capacity.max_seq_len, _COUNTED_CONTEXTS)
        return self.tokenizer.encode(prompt, add_special_tokens=add_special_tokens)

    def _read_chat(
        self, chat: Chat, salt: str, *, only_counts: bool = False
    ) -> tuple[Rendered, ChatTokens]:
        parts, longest = image_parts(chat.messages), self.info.capacity.max_seq_len
        # First, since a text model's template would fail on an image with a less useful error.
        self._images.check_count(len(parts))
        rendered = self.template.render(chat)
        times = _COUNTED_CONTEXTS if only_counts else 1.1
        self.tokenizer.refuse_far_beyond(rendered.text, longest, times)
        offsets = [] if only_counts else rendered.resume_offsets()
        joints = [] if only_counts else find_joints(rendered.text, rendered.joints())
        token_ids, places = self.tokenizer.encode_chat(rendered.text, offsets + joints)
        tokens = ChatTokens(token_ids, places[: len(offsets)], places[len(offsets) :])
        if not parts:
            return rendered, tokens
        images = self._images.read(parts, salt, longest, times, keeps=not only_counts)
        return rendered, with_images(tokens, images, self._checkpoint.config["image_token_id"])

    def _boundaries(self, rendered: Rendered, chat: ChatTokens) -> Boundaries:
        ending = self.tokenizer.encode("".join(rendered.joints()[-1:]), add_special_tokens=False)
        return boundaries_of(chat, ending, self.tokenizer.control_ids)

    def _for_engine(self, images: tuple[PromptImage, ...]) -> tuple[Image, ...]:
        """Under other settings, the same file gives other patches."""
        return tuple(
            Image(one.start, one.rows, one.columns, one.digest + self._images.settings_digest)
            for one in images
        )

    def _tokens(self, prompt: Mapping[str, Any]) -> Ints:
        text, given = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if given is None and isinstance(text, str):
            self.tokenizer.refuse_far_beyond(text, self.info.capacity.max_seq_len)
            given = self.tokenizer.encode(text)
        tokens = self.token_array(given, "prompt")
        if not len(tokens):
            raise RequestError("The prompt is empty.", "prompt")
        return tokens

    def _generation(
        self,
        prompt: Mapping[str, Any],
        params: SamplingParams,
        salt: str | None,
        conversation: str | None,
        expected: Expected,
        images: tuple[PromptImage, ...] = (),
        boundaries: Boundaries = ANYWHERE,
    ) -> Generation:
        tokens, salt = self._tokens(prompt), checked_salt(prompt.get("cache_salt") or salt)
        max_tokens = None if params.max_tokens is None else max(1, int(params.max_tokens))
        self.info.capacity.max_length(len(tokens), max_tokens)
        sampling, hints = self._sampling(params), prompt.get("hints", ())
        for hint in hints:
            check_number("hints", hint, True, 0, len(tokens))
        grammar, answer = None, params.answer
        if answer and expected.use:
            expected = expected.beside_answer()
        if answer or (expected.use and expected.use.enforced):
            grammar = reply_grammar(self.grammar_checker(), expected, answer)
        if answer or (expected.use and expected.use.required):
            # Any other stop token would cut what the grammar is there to keep whole.
            ends = tuple(one for one in sampling.stop_ids if one in self._eos_ids)
            sampling = replace(sampling, stop_ids=ends)
        shared = Request(0, tokens, max_tokens, sampling, salt, tuple(map(int, hints)), grammar)
        shared = replace(
            shared,
            conversation=conversation,
            images=self._for_engine(images),
            boundaries=boundaries,
            priority=int(params.priority),
            min_tokens=int(params.min_tokens),
            thinking_budget=self._thinking_budget(params, expected),
        )
        requests = [
            replace(shared, id=next(self._ids), sampling=replace(sampling, seed=seed))
            for seed in _seeds(params, self._random)
        ]
        if len(requests) > 1:
            requests = [replace(request, group=requests[0].id) for request in requests]
        if params.prompt_logprobs is not None:
            requests[0] = replace(requests[0], prompt_logprobs=int(params.prompt_logprobs))
        return Generation(prompt.get("prompt"), params, expected, self.tokenizer, requests, images)

    def _thinking_budget(self, params: SamplingParams, expected: Expected) -> ThinkingBudget | None:
        if params.thinking_token_budget is None or expected.reasoning == "none":
            return None
        # With the line break that templates write, so that the next turn repeats these tokens.
        closing = self.tokenizer.encode(f"\n{THINK_END}", add_special_tokens=False)
        opening = THINK if expected.reasoning == "possible" else ""
        return ThinkingBudget(int(params.thinking_token_budget), opening, THINK_END, tuple(closing))

    def _sampling(self, params: SamplingParams) -> Sampling:
        chosen = {}
        for name, neutral in NEUTRAL.items():
            value = getattr(params, name)
            chosen[name] = type(neutral)(self._defaults[name] if value is None else value)
        if chosen["temperature"] < _GREEDY_TEMPERATURE:
            chosen["temperature"] = 0.0
        stop_ids = set(self.token_array(params.stop_token_ids or (), "stop_token_ids").tolist())
        stop_ids |= set() if params.ignore_eos else self._eos_ids
        if len(stop_ids) > MAX_STOP_IDS:
            raise RequestError(
                f"stop_token_ids and the model's own come to more than {MAX_STOP_IDS}.",
                "stop_token_ids",
            )
        biases = params.logit_bias or {}
        biased = self.token_array(list(biases), "logit_bias").tolist()
        return Sampling(
            **chosen,
            logit_bias=dict(zip(biased, map(float, biases.values()), strict=True)),
            logprobs=None if params.logprobs is None else int(params.logprobs),
            stop_ids=tuple(stop_ids),
        )

    def token_array(self, token_ids: Any, param: str) -> Ints:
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


def _as_mapping(prompt: Prompt) -> Mapping[str, Any]:
    if not isinstance(prompt, Mapping):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    for key in prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt", "hints"}:
        raise RequestError(f"A prompt cannot have {key!r}.", "prompt")
    return prompt


def _seeds(params: SamplingParams, source: random.Random) -> Iterable[int]:
    first = source.getrandbits(64) if params.seed is None else int(params.seed)
    # A large odd stride, so that the second reply of seed 1 is not the first of seed 2.
    return ((first + index * 0xD1342543DE82EF95) % 2**64 for index in range(params.n))
