"""Finds where later prompts will leave this one, by trying the chat template itself."""

import os
import secrets
from collections.abc import Callable, Sequence

from plait.errors import RequestError
from plait.text.tokenizer import Message

Render = Callable[[Sequence[Message]], str]

# No template writes this noncharacter, `trim` leaves it alone, and no message has the rest.
_MARK, _SYSTEM_MARK = ("\ufdd0" + secrets.token_hex(8) for _ in range(2))
_NEXT_TURN = ({"role": "assistant", "content": _MARK}, {"role": "user", "content": _MARK})


def resume_offsets(render: Render, messages: Sequence[Message], prompt: str) -> list[int]:
    """Offsets in `prompt`: where each user message's text begins, and where the next turn differs.

    The first is the end of the system prompt and tools. A template that drops old reasoning
    differs at an assistant header: the last one, or the first of a run of tool calls. One that
    keeps its history differs only where the prompt ends.
    """
    marked = [_marked(one, at == len(messages) - 1) for at, one in enumerate(messages)]
    offsets = _content_starts(attempt(render, marked), prompt)
    later = attempt(render, [*messages, *_NEXT_TURN])
    shared = len(os.path.commonprefix([prompt, later]))  # noqa: RUF071 (these are not paths)
    if 0 < shared < len(prompt):
        return [offset for offset in offsets if offset < shared] + [shared]
    return [*offsets, shared] if shared else offsets


def joints_of(render: Render, messages: Sequence[Message]) -> list[str]:
    """What the template writes after a user's text, after a reply, and at the end of a prompt."""
    # Some templates need a system message, and some move its text into the last turn.
    first = (one for one in messages[:1] if one["role"] == "system")
    system = [{**one, "content": f"{_SYSTEM_MARK}{one['content']}"} for one in first]
    joints = attempt(render, [*system, _NEXT_TURN[1], *_NEXT_TURN]).split(_MARK)[1:]
    return [joint.partition(_SYSTEM_MARK)[0] for joint in joints]


def _marked(message: Message, is_last: bool) -> Message:
    """A reply that is last is being continued. The next turn may have it end in another way."""
    text, roles = message.get("content"), ("user", "assistant") if is_last else ("user",)
    if message["role"] not in roles or not isinstance(text, str):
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
