"""The tokens that end a reply, and all tokens as llguidance sees them."""

from collections.abc import Callable
from functools import cache

import numpy as np
from llguidance import LLTokenizer

from plait.config.checkpoint import Checkpoint
from plait.errors import RequestError
from plait.text.tokenizer import Tokenizer

LoadVocabulary = Callable[[int], LLTokenizer]
"""From the model's size of vocabulary, which may have more rows than there are tokens."""


def end_ids(checkpoint: Checkpoint, tokenizer: Tokenizer) -> list[int]:
    # Qwen3.5's config.json names the end of a document, and only its tokenizer that of a turn.
    sources = (
        tokenizer.eos_id,
        checkpoint.generation_config.get("eos_token_id"),
        checkpoint.setting("eos_token_id"),
    )
    found = (int(one) for source in sources if source is not None for one in np.atleast_1d(source))
    return list(dict.fromkeys(found))


def vocabulary_loader(checkpoint: Checkpoint, tokenizer: Tokenizer) -> LoadVocabulary:
    """It loads each size once."""
    ends = end_ids(checkpoint, tokenizer)
    return cache(lambda size: load_vocabulary(tokenizer.serialized(), ends, size))


def load_vocabulary(serialized: str, ends: list[int], size: int) -> LLTokenizer:
    if not serialized:
        raise RequestError("This model has no tokenizer, so it cannot follow a format.")
    try:
        return LLTokenizer(serialized, size, ends)
    except ValueError as error:
        raise RequestError(f"This model's tokenizer cannot follow a format: {error}") from error
