"""OpenAI's forms of a message, reduced to what chat templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from plait.errors import RequestError
from plait.frontend.tokenizer import Message


def for_template(messages: Sequence[Message]) -> list[Message]:
    if not messages or not all(isinstance(one, Mapping) and "role" in one for one in messages):
        raise RequestError("messages must be a list of objects with a role.", "messages")
    return [
        {
            **message,
            "role": "system" if message["role"] == "developer" else message["role"],
            "content": _text(message.get("content") or ""),
        }
        for message in messages
    ]


def _text(content: Any) -> str:
    if isinstance(content, str):
        return content
    parts = content if isinstance(content, list) else [content]
    for part in parts:
        kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
        if kind != "text" or not isinstance(part.get("text"), str):
            raise RequestError(f"Content parts must be text, not {kind!r}.", "messages")
    return "\n".join(part["text"] for part in parts)
