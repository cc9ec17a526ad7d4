"""Builds a grammar in llguidance's dialect of Lark."""

import json

from llguidance import LLTokenizer

from plait.errors import RequestError
from plait.frontend.chat.schemas import Schema
from plait.frontend.tokenizer import check_text

MAX_GRAMMAR_CHARACTERS = 2 << 20
# Fixed spacing: where any is allowed, a model can fill its whole reply with it.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


class Lark:
    """Each method returns an expression, and adds the rules that it needs."""

    def __init__(self, vocabulary: LLTokenizer, param: str) -> None:
        """`param` is the request's field to blame."""
        self._vocabulary, self._param, self._size = vocabulary, param, 0
        self._names: dict[tuple[str, str], str] = {}

    def rule(self, body: str, options: str = "") -> str:
        check_text(body, self._param)
        self._size += len(body)
        if self._size > MAX_GRAMMAR_CHARACTERS:
            raise RequestError(f"{self._param} is over the limit of 2 MiB to enforce.", self._param)
        return self._names.setdefault((options, body), f"rule_{len(self._names)}")

    def json(self, schema: Schema, *, lenient: bool = False) -> str:
        """`lenient` passes over the keywords that cannot be enforced, instead of refusing them."""
        options = _SPACING | {"lenient": lenient, "coerce_one_of": lenient}
        return self.rule(f"%json {json.dumps({**schema, 'x-guidance': options})}")

    def tag(self, text: str) -> str:
        """llguidance matches a token like `<think>` only by its id, never as text."""
        ids = self._vocabulary.tokenize_str(text, parse_special=True)
        special = len(ids) == 1 and self._vocabulary.is_special_token(ids[0])
        return f"<[{ids[0]}]>" if special else literal(text)

    def text_through(self, ending: str) -> str:
        """Any text, up to and including the first `ending`."""
        tag = self.tag(ending)
        return f"TEXT? {tag}" if tag.startswith("<") else self.rule(f"TEXT? {tag}", "[lazy]")

    def finish(self, start: str) -> str:
        rules = [f"{name}{options}: {body}" for (options, body), name in self._names.items()]
        text = "\n".join([f"start: {start}", "TEXT: /(?s:.+)/", *rules, ""])
        # Forcing makes fixed text take its usual tokens, which fails where one of them is a tag.
        has_tag = any(map(self._vocabulary.is_special_token, self._vocabulary.tokenize_str(text)))
        return f"%llguidance {json.dumps({'no_forcing': has_tag})}\n{text}"
