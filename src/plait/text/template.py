"""Learns a chat template's habits by trying it, so that no model needs a setting."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

from plait.errors import RequestError
from plait.text.control_tokens import ChatText
from plait.text.hints import attempt, joints_of, resume_offsets
from plait.text.history import History
from plait.text.messages import for_template
from plait.text.reply_parser import THINK, THINK_END, Expected
from plait.text.tokenizer import Message, Tokenizer
from plait.text.tools import ToolChoice, in_usual_order, read_tool_use

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_BLANK_USER = {"role": "user", "content": ""}


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] | None = None
    tool_choice: ToolChoice = None
    parallel_tool_calls: bool = True
    variables: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


@dataclass(frozen=True)
class Rendered:
    text: ChatText
    resume_offsets: Callable[[], list[int]]
    """Renders the chat twice more, so it waits until the prompt is known to be wanted."""
    joints: Callable[[], list[str]]
    expected: Expected
    forbids_calls: bool
    """The prompt shows tools that must not be called."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        """`variables` are defaults, which a chat's own beat."""
        self._variables = variables or {}
        self._tokenizer, render = tokenizer, tokenizer.render_chat
        self._thinks = THINK_END in str(tokenizer.chat_template)
        self._history = History(tokenizer)
        self.dialect = self._history.dialect
        self._switch = _thinking_switch(tokenizer)
        self._takes_late_system = _takes_late_system(tokenizer)
        self._needs_user = not attempt(render, [{"role": "system", "content": "A"}])
        self._efforts = [
            one
            for one in EFFORTS
            if attempt(partial(render, variables={"reasoning_effort": one}), [_BLANK_USER])
        ]

    def render(self, chat: Chat) -> Rendered:
        use = read_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls)
        if use and self.dialect is None:
            raise RequestError(
                "tools is not supported with this model: its chat template writes calls in no "
                "way that plait can read.",
                "tools",
            )
        tools = [in_usual_order(tool) for tool in chat.tools or ()]
        variables = self._with_known_effort({**self._variables, **(chat.variables or {})})
        thinks = variables.get("enable_thinking")
        if self._switch == "thinking" and thinks is not None:
            variables = {"thinking": thinks, **variables}
        render = partial(
            self._tokenizer.render_chat,
            tools=tools,
            variables=variables,
            add_generation_prompt=chat.add_generation_prompt and not chat.continue_final_message,
            continue_final_message=chat.continue_final_message,
        )
        messages = for_template(chat.messages, self._takes_late_system)
        if self._needs_user and all(one["role"] != "user" for one in messages):
            messages.insert(messages[0]["role"] == "system", _BLANK_USER)
        messages = self._history.adapted(messages, tools)
        if self._switch == "message" and thinks is not None:
            messages = _with_switch(messages, bool(thinks))
        text = render(messages)
        ending = text[-64:].rstrip()
        if self._tokenizer.is_control(THINK):
            # A tag that a message quotes neither opens nor closes the reply's reasoning.
            ending = text.final_control()
        closed = ending.endswith(THINK_END) and text.endswith(THINK_END)
        expected = Expected("none", self.dialect, use, follows_reasoning=closed)
        if self._thinks and not chat.continue_final_message and not ending.endswith(THINK_END):
            expected = replace(
                expected, reasoning="begun" if ending.endswith(THINK) else "possible"
            )
        forbids_calls = bool(chat.tools and self.dialect and use is None)
        probe = partial(
            render, tools=None, add_generation_prompt=True, continue_final_message=False
        )
        offsets = partial(resume_offsets, render, messages, text)
        joints = cache(partial(joints_of, probe, messages))
        return Rendered(text, offsets, joints, expected, forbids_calls)

    def _with_known_effort(self, variables: Mapping[str, Any]) -> Mapping[str, Any]:
        """A level that the template refuses becomes the nearest that it takes, or the higher."""
        if (effort := variables.get("reasoning_effort")) not in EFFORTS or not self._efforts:
            return variables
        level = EFFORTS.index(effort)
        nearest = min(reversed(self._efforts), key=lambda one: abs(EFFORTS.index(one) - level))
        return {**variables, "reasoning_effort": nearest}


def _thinking_switch(tokenizer: Tokenizer) -> str | None:
    """The variable that turns reasoning on and off, or "message" if a word in one does."""
    render = tokenizer.render_chat
    for name in ("enable_thinking", "thinking"):
        prompts = (
            attempt(partial(render, variables={name: on}), [_BLANK_USER]) for on in (True, False)
        )
        if len(set(prompts)) > 1:
            return name
    on, off = (attempt(render, _with_switch([_BLANK_USER], on)) for on in (True, False))
    return "message" if on != off and "/no_think" not in off else None


def _with_switch(messages: Sequence[Message], on: bool) -> list[Message]:
    """Nemotron Nano v2's template obeys the last such word, and does not show this message."""
    last = max(
        (at for at, one in enumerate(messages) if one["role"] in ("user", "system")), default=-1
    )
    switch = {"role": "system", "content": "/think" if on else "/no_think"}
    return [*messages[: last + 1], switch, *messages[last + 1 :]]


def _takes_late_system(tokenizer: Tokenizer) -> bool:
    """Some templates refuse one, some drop it, and some move it to the top."""
    roles = ("user", "assistant", "system", "user")
    messages = [{"role": role, "content": f"probe{at}"} for at, role in enumerate(roles)]
    text = attempt(tokenizer.render_chat, messages)
    return 0 <= text.find("probe1") < text.find("probe2") < text.find("probe3")
