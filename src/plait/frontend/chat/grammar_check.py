"""Finds out whether llguidance can enforce a grammar, without letting it take the server down."""

import re
import subprocess
import sys
from functools import lru_cache

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

# llguidance recurses on a schema's references and properties, and a stack overflow kills its
# process. So all but the smallest grammars are first compiled in a child, on a smaller stack.
_SAFE_CHARACTERS = 4096
_TRIAL_SECONDS = 10
_TRIAL = """
import resource, sys, threading
from llguidance import LLMatcher
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
threading.stack_size(2 << 20)
threading.Thread(target=LLMatcher.validate_grammar, args=[sys.stdin.buffer.read().decode()]).start()
"""


class GrammarChecker:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self.vocabulary = vocabulary
        # An agent sends the same tools with every request.
        self.objection = lru_cache(maxsize=64)(self._objection)

    def _objection(self, grammar: str) -> str | None:
        if len(grammar) > _SAFE_CHARACTERS and not _survives_trial(grammar):
            return "it is too large, or its references nest too deeply"
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self.vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if not matcher.is_error():
            return None
        # The place and the lines that llguidance quotes are our grammar's, not the user's schema's.
        why = re.sub(r"^at \d+\(\d+\): |\n +\d+ \| .*", "", matcher.get_error(), flags=re.DOTALL)
        return " ".join(why.split())[:500]


def _survives_trial(grammar: str) -> bool:
    paths = f"import sys; sys.path[:] = {[path for path in sys.path if path]!r}"
    try:
        done = subprocess.run(
            [sys.executable, "-I", "-S", "-c", paths + _TRIAL],
            input=grammar.encode(),
            capture_output=True,
            timeout=_TRIAL_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return False
    return done.returncode == 0
