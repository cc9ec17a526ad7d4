"""Finds where later prompts will leave this one, by trying the chat template itself."""

import os
import secrets
from collections.abc import Callable, Sequence

from plait.errors import RequestError
from plait.text.tokenizer import Message

Render = Callable[[Sequence[Message]], str]

# No template writes this noncharacter, `trim` leaves it alone, and no message has the rest.
_MARK = "\ufdd0" + secrets.token_hex(8)
_NEXT_TURN = ({"role": "assistant", "content": _MARK}, {"role": "user", "content": _MARK})


def resume_offsets(render: Render, messages: Sequence[Message], prompt: str) -> list[int]:
    """Offsets in `prompt`: where each user message's text begins, and where the next turn differs.

    The first is the end of the system prompt and tools. A template that drops old reasoning
    differs at an assistant header: the last one, or the first of a run of tool calls. One that
    keeps its history differs only where the prompt ends.
    """
    offsets = _content_starts(attempt(render, [_marked(one) for one in messages]), prompt)
    later = attempt(render, [*messages, *_NEXT_TURN])
    shared = len(os.path.commonprefix([prompt, later]))  # noqa: RUF071 (these are not paths)
    if 0 < shared < len(prompt):
        return [offset for offset in offsets if offset < shared] + [shared]
    return [*offsets, shared] if shared else offsets


def ending_of(render: Render) -> str:
    """What follows a user's text in a prompt."""
    return attempt(render, _NEXT_TURN[1:]).partition(_MARK)[2]


def _marked(message: Message) -> Message:
    text = message.get("content")
    if message["role"] != "user" or not isinstance(text, str):
        return message
    start = len(text) - len(text.lstrip())
    return {**message, "content": text[:start] + _MARK + text[start:]}


def _content_starts(marked: str, prompt: str) -> list[int]:
    offsets, offset = [], 0
    for piece in marked.split(_MARK)[:-1]:
        # A template that looks into the text may have taken another branch from here on.
        if not prompt.startswith(piece, offset):
            break
        offset += len(piece)
        offsets.append(offset)
    return offsets


def attempt(render: Render, messages: Sequence[Message]) -> str:
    """A template may refuse a probe, such as a reply after a reply. Hints are optional."""
    try:
        return render(messages)
    except RequestError:
        return ""
