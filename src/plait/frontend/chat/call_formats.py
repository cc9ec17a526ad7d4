"""The ways in which models write a call between `<tool_call>` tags: to read, and to enforce."""

import json
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

from plait.errors import RequestError
from plait.frontend.chat import schemas
from plait.frontend.chat.lark import Lark, literal
from plait.frontend.chat.schemas import Schema
from plait.frontend.chat.tools import Tool, ToolUse


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


class CallFormat(Protocol):
    opener: str
    """How a call's body begins, after any white space."""

    def is_open(self, body: str) -> bool:
        """Whether a closing tag after `body` would be part of an argument."""

    def read(self, body: str, use: ToolUse) -> Call | None:
        """None if `body` is malformed."""

    def rule(self, tool: Tool, lark: Lark) -> str:
        """The body of a call of `tool`, as a grammar."""


_INVALID = object()


def _loaded(text: str) -> Any:
    try:
        # Models put real line breaks in strings.
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)
    except (ValueError, RecursionError):
        return _INVALID
    return value


class JsonCalls:
    """Hermes: `{"name": ..., "arguments": {...}}`."""

    opener = "{"

    def is_open(self, body: str) -> bool:
        return re.sub(r"\\.", "", body, flags=re.DOTALL).count('"') % 2 == 1

    def read(self, body: str, use: ToolUse) -> Call | None:
        call = _loaded(body)
        if not isinstance(call, dict):
            return None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters")) or {}
        arguments = _loaded(arguments) if isinstance(arguments, str) else arguments
        readable = isinstance(name, str) and name.isprintable() and isinstance(arguments, dict)
        return Call(str(name), arguments) if readable else None

    def rule(self, tool: Tool, lark: Lark) -> str:
        head = f'{{"name": {json.dumps(tool.name, ensure_ascii=False)}, "arguments": '
        arguments = lark.json({**tool.parameters, "type": "object"}, lenient=not tool.strict)
        return f'{literal(head)} {arguments} "}}"'


_FUNCTION = re.compile(r"\s*<function=([^<>\n]+)>\s*")
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>")
_VALUE_END = "\n</parameter>\n"
# Qwen's template writes scalars with Python's `str`, so its models do too.
_PYTHON_WORDS = {"True": True, "False": False, "None": None}
_STRING_LIMITS = {"pattern", "format", "minLength", "maxLength", "enum", "const", "not"}
_UNENFORCED = {"anyOf", "oneOf", "not", "if", "minProperties", "maxProperties", "dependentRequired"}


class XmlCalls:
    """Qwen3.5: `<function=NAME>`, then a `<parameter=KEY>` for each argument. Strings are bare."""

    opener = "<function="

    def is_open(self, body: str) -> bool:
        inner = body.rstrip().removesuffix("</function>").rstrip()
        closed = body.rstrip().endswith("</function>") and inner.endswith("</parameter>")
        return "<parameter=" in body and not closed

    def read(self, body: str, use: ToolUse) -> Call | None:
        body = body.rstrip().removesuffix("</function>")
        head = _FUNCTION.match(body)
        if head is None:
            return None
        name, rest = head[1].strip(), body[head.end() :]
        if rest and not _PARAMETER.match(rest):
            return None
        root = use.tools[name].parameters if name in use.tools else {}
        properties = schemas.properties_of(root)
        texts = _argument_texts(rest, properties).items()
        return Call(name, {k: _typed(v, properties.get(k), root, use.enforced) for k, v in texts})

    def rule(self, tool: Tool, lark: Lark) -> str:
        root = tool.parameters
        tops = list(schemas.branches(root, root))
        for keyword in _UNENFORCED.intersection(key for top in tops for key in top):
            if tool.strict:
                raise RequestError(
                    f"This model's calls cannot be held to {keyword} at the top of the strict "
                    f"tool {tool.name!r}.",
                    "tools",
                )
        required, properties = schemas.required_of(root), schemas.properties_of(root)
        properties |= {key: {} for key in required if key not in properties}
        parts = [literal(f"<function={tool.name}>\n")]
        for key, schema in properties.items():
            if _is_bare(schema, root):
                value = lark.text_through(_VALUE_END)
            elif choices := _choices(schema, root):
                value = f"({' | '.join(literal(one + _VALUE_END) for one in choices)})"
            else:
                own = lark.json(schemas.standalone(schema, root), lenient=not tool.strict)
                value = f"{own} {literal(_VALUE_END)}"
            opening = literal(f"<parameter={key}>\n")
            parts.append(f"({opening} {value}){'' if key in required else '?'}")
        if root.get("additionalProperties") and not properties and not tool.strict:
            parts.append(rf"(/<parameter=[^<>\n]+>\n/ {lark.text_through(_VALUE_END)})*")
        return " ".join([*parts, literal("</function>")])


def _argument_texts(text: str, known: Collection[str]) -> dict[str, str]:
    """Values are not escaped, so an opening tag counts only where a new argument could begin."""
    openings = list(_PARAMETER.finditer(text))
    texts: dict[str, str] = {}
    for opening in openings[1:]:
        key, value = openings[0][1], text[openings[0].end() : opening.start()]
        closed = value.rstrip().endswith("</parameter>")
        # Where tags have lines of their own, one inside a line is part of the value.
        placed = value.endswith("\n") or not value.startswith("\n")
        if placed and (closed or opening[1] in known) and opening[1] not in (key, *texts):
            texts[key], openings[0] = value, opening
    if openings:
        texts[openings[0][1]] = text[openings[0].end() :]
    return {key: _unwrapped(value) for key, value in texts.items()}


def _unwrapped(value: str) -> str:
    if value.rstrip().endswith("</parameter>"):
        value = value.rstrip().removesuffix("</parameter>")
    return value.removeprefix("\n").removesuffix("\n")


def _is_bare(schema: object, root: Schema) -> bool:
    """Whether any text will do. A string with limits is enforced in its quoted form."""
    types = schemas.types_of(schema, root)
    limited = any(_STRING_LIMITS & one.keys() for one in schemas.branches(schema, root))
    return (not types or "string" in types) and not limited


def _choices(schema: object, root: Schema) -> list[str]:
    """The members of an enumeration of strings."""
    found = list(schemas.branches(schema, root))
    limited = [one for one in found if _STRING_LIMITS & one.keys()]
    if schemas.types_of(schema, root) != {"string"} or len(limited) != 1:
        return []
    members = schemas.listed(limited[0].get("enum"))
    return members if all(isinstance(one, str) for one in members) else []


def _typed(text: str, schema: object, root: Schema, enforced: bool) -> Any:
    """A value that does not fit its type stays text, for the tool to complain about."""
    types, value = schemas.types_of(schema, root), _loaded(text)
    if (
        enforced
        and value is not _INVALID
        and not (_is_bare(schema, root) or _choices(schema, root))
    ):
        return value
    if types:
        value = _PYTHON_WORDS.get(text.strip(), value)
    if isinstance(value, float) and value.is_integer() and "number" not in (types or {"number"}):
        value = int(value)
    kind = schemas.type_name(value)
    if kind in ("", "string") or ("string" in types and kind not in types):
        return text
    return value if not types or kind in types or kind == "null" else text


FORMATS: tuple[CallFormat, ...] = (XmlCalls(), JsonCalls())
