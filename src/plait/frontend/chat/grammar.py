"""The grammar of a whole reply: free reasoning, then JSON or calls."""

import re

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from plait.errors import RequestError
from plait.frontend.chat.lark import Lark
from plait.frontend.chat.reply_parser import CALL, CALL_END, THINK, THINK_END, Expected
from plait.frontend.chat.schemas import Schema

_GAP = r"/\n{1,2}/?"


def reply_grammar(vocabulary: LLTokenizer, expected: Expected, schema: Schema | None) -> str:
    """Raises RequestError for what llguidance cannot enforce."""
    param = "tools" if schema is None else "response_format"
    lark, use = Lark(vocabulary, param), expected.use
    answers = []
    if not (use and use.required):
        answers.append("TEXT?" if schema is None else lark.json(schema))
    if use and expected.call_format:
        bodies = (lark.rule(expected.call_format.rule(tool, lark)) for tool in use.tools.values())
        rest = lark.rule(rf'"\n" ({" | ".join(bodies)}) "\n" {lark.tag(CALL_END)}')
        opening = lark.tag(CALL) if use.required or schema is not None else lark.text_through(CALL)
        more = rf' ("\n" {lark.tag(CALL)} {rest})*' if use.parallel else ""
        answers.append(f"{opening} {rest}{more}")
    thought = ""
    if expected.reasoning == "begun":
        thought = f"{lark.text_through(THINK_END)} {_GAP}"
    elif expected.reasoning == "possible":
        thought = f"({lark.tag(THINK)} {lark.text_through(THINK_END)} {_GAP})?"
    grammar = lark.finish(f"{thought} ({' | '.join(answers)})")
    _check(grammar, vocabulary, param)
    return grammar


def _check(grammar: str, vocabulary: LLTokenizer, param: str) -> None:
    limits = LLParserLimits(verbose_errors=False)
    matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if matcher.is_error():
        # The place that llguidance names is in our grammar, not in the user's schema.
        why = re.sub(r"^at \d+\(\d+\): ", "", matcher.get_error().partition("\n")[0])
        raise RequestError(f"{param} cannot be enforced: {why[:500]}", param)
