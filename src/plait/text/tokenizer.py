"""Text to tokens and back, and chat templates."""

import copy
import functools
import json
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError

from plait.errors import TOO_LONG, CheckpointError, ConfigError, RequestError, longest_is
from plait.text.control_tokens import ChatText, ControlTokens
from plait.text.marked_template import MarkedTemplate, without_marks

Message = Mapping[str, Any]

_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_PLAIN_CLASSES = ("TokenizersBackend", "PreTrainedTokenizerFast")
# For these, AutoTokenizer overrules the class that the checkpoint names.
_OVERRULED = ("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text", "qwen4_exp")
# As variables, these would steer `apply_chat_template`, or replace the chat or the template.
_RESERVED = (
    {"self", "conversation", "messages", "tools", "documents", "chat_template", "tokenize"}
    | {"add_generation_prompt", "continue_final_message", "sanitize_control_tokens", "padding"}
    | {"truncation", "max_length", "tokenizer_kwargs", "return_tensors", "return_dict"}
    | {"return_assistant_tokens_mask"}
)
_SLICE_CHARACTERS = 1 << 17
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes printable bytes as themselves, and the rest from U+0100 up."""
    printable = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    rest = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(rest)}


_BYTE_OF = _byte_level_alphabet()


def _is_plain(folder: Path) -> bool:
    """Whether AutoTokenizer would only read tokenizer.json as it stands."""
    try:
        own, model = (
            json.loads((folder / name).read_bytes())
            for name in ("tokenizer_config.json", "config.json")
        )
        return (
            own["tokenizer_class"] in _PLAIN_CLASSES
            and "auto_map" not in own
            and model["model_type"] not in _OVERRULED
        )
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _load(folder: Path) -> Any:
    import transformers

    # AutoTokenizer imports torch, which takes seconds and is of no other use to a front.
    if _is_plain(folder):
        return transformers.TokenizersBackend.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


class Tokenizer:
    """A checkpoint without tokenizer files still takes token ids; its text is always empty."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        self._hf: Any = None
        self._special: dict[str, int] = {}
        self.special_ids = functools.cache(self._special_ids)
        self.token_bytes = functools.cache(self._token_bytes)
        self.token_text = functools.cache(lambda token_id: self.decode([token_id]))
        if any((folder / name).exists() for name in _FILES):
            try:
                self._hf = _load(folder)
                self._backend = self._hf.backend_tokenizer
            except Exception as error:  # The Rust library raises plain Exception.
                raise CheckpointError(f"Cannot load the tokenizer in {folder}: {error}") from error
            self._backend.no_truncation()
            self._backend.no_padding()
            added = self._backend.get_added_tokens_decoder()
            self._special = {token.content: key for key, token in added.items() if token.special}
        if chat_template:
            self._use_template(chat_template)

    def _use_template(self, source: str) -> None:
        if self._hf is None:
            raise ConfigError("--chat-template needs a tokenizer, and this model has none.")
        self._hf.chat_template = source
        try:
            self._hf.apply_chat_template([{"role": "user", "content": "A"}], tokenize=False)
        except TemplateSyntaxError as error:
            raise ConfigError(
                f"--chat-template is not valid Jinja, on line {error.lineno}: {error.message}"
            ) from None
        except Exception:  # A template may refuse this chat, with any error, and take others.
            pass

    @functools.cached_property
    def copy_for_caller(self) -> Any:
        """A call that truncates or pads leaves that set on a tokenizer, so ours is not lent."""
        if self._hf is None:
            raise CheckpointError("This model has no tokenizer.")
        return copy.deepcopy(self._hf)

    @functools.cached_property
    def _controls(self) -> ControlTokens:
        return ControlTokens(self._backend, self._hf.unk_token_id)

    @functools.cached_property
    def _template(self) -> MarkedTemplate:
        return MarkedTemplate(self._hf, self._controls.ids)

    @property
    def eos_id(self) -> int | None:
        return None if self._hf is None else self._hf.eos_token_id

    @property
    def chat_template(self) -> Any:
        return None if self._hf is None else self._hf.chat_template

    def serialized(self) -> str:
        return "" if self._hf is None else self._backend.to_str()

    def token_id(self, text: str) -> int | None:
        return None if self._hf is None else self._backend.token_to_id(text)

    @property
    def control_ids(self) -> frozenset[int]:
        return frozenset(self._controls.ids.values())

    def is_control(self, text: str) -> bool:
        return self._hf is not None and text in self._controls.ids

    def encode(self, text: str, *, add_special_tokens: bool = True) -> list[int]:
        """A rendered chat has the control tokens that its template wrote, and no others."""
        if isinstance(text, ChatText):
            return self.encode_chat(text, ())[0]
        self._check_encodable(text)
        # Unlike `encode`, the batch calls let other threads run meanwhile.
        return self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def refuse_far_beyond(self, text: str, max_tokens: int, times: float = 1.1) -> None:
        """Tokenizing takes seconds and gigabytes for a huge text, so look at a slice at a time."""
        count = 0
        for start in range(0, len(text) if len(text) > 4 * max_tokens else 0, _SLICE_CHARACTERS):
            count += len(self.encode(text[start : start + _SLICE_CHARACTERS]))
            # The margin is for cuts through words, which add a few tokens.
            if count > times * max_tokens and start + _SLICE_CHARACTERS < len(text):
                raise RequestError(
                    f"{longest_is(max_tokens)}, but this prompt has more than {count}.",
                    "prompt",
                    TOO_LONG,
                )

    def encode_chat(self, text: ChatText, offsets: Sequence[int]) -> tuple[list[int], list[int]]:
        """The tokens of a rendered chat, and how many of them end at or before each offset."""
        self._check_encodable(text)
        token_ids, ends = self._controls.encode(text)
        return token_ids, [bisect_right(ends, at) for at in offsets]

    def decode(self, token_ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        return "" if self._hf is None else self._backend.decode(token_ids, skip_special_tokens)

    def has_token(self, token_id: int) -> bool:
        """A model's vocabulary is often padded with rows that are no token."""
        return self._hf is not None and self._backend.id_to_token(token_id) is not None

    def _token_bytes(self, token_id: int) -> bytes:
        """What a token adds to the text. That may be only part of a character."""
        # llguidance drops the byte 0xFF, gives text to padding rows, and refuses some decoders.
        name = None if self._hf is None else self._backend.id_to_token(token_id)
        if name is None:
            return b""
        if byte := _BYTE_TOKEN.fullmatch(name):
            return bytes.fromhex(byte[1])
        text = self.decode([token_id])
        if "\ufffd" in text and all(character in _BYTE_OF for character in name):
            return bytes(_BYTE_OF[character] for character in name)
        # SentencePiece drops the space of a token that comes first.
        return (name.replace("\u2581", " ") if name.startswith("\u2581") else text).encode()

    def render_chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
    ) -> ChatText:
        """transformers runs the template in Jinja's sandbox."""
        if not self.chat_template:
            raise RequestError(
                "This model has no chat template; send a plain prompt, or give --chat-template.",
                "messages",
            )
        check_variables(variables or {}, "chat_template_kwargs")
        variables = {**(variables or {}), "add_generation_prompt": add_generation_prompt}
        variables["continue_final_message"] = continue_final_message
        try:
            return self._template.render(messages, tools or None, variables)
        except Exception as error:  # A template is a program: it can raise anything.
            reason = without_marks(str(error))
            raise RequestError(f"The chat template refused this: {reason}", "messages") from None

    def _special_ids(self, but: tuple[str, ...] = ()) -> frozenset[int]:
        return frozenset(key for text, key in self._special.items() if text not in but)

    def _check_encodable(self, text: str) -> None:
        if self._hf is None:
            raise RequestError("This model has no tokenizer: send token ids.", "prompt")
        check_text(text, "prompt")


def check_variables(variables: Mapping[str, Any], param: str) -> None:
    for name in variables:
        if name in _RESERVED:
            raise RequestError(f"{param} cannot set {name}.", param)


def check_text(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"{param} is not valid Unicode: it has a lone surrogate at {error.start}.", param
        ) from None
