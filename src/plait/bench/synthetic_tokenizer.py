"""A tokenizer for a model that has only its config.json, so that text costs what it should."""

import itertools
import json
import string
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

# Qwen's tokenizer class would add the first past the end of the vocabulary.
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
_TEMPLATE = (
    "{% for message in messages %}"
    "<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def write_tokenizer(folder: Path, vocab_size: int) -> None:
    """Byte-level BPE: the bytes, three special tokens, then " a", " b" and so on up to the size."""
    words = (
        "\u0120" + "".join(letters)
        for length in itertools.count(1)
        for letters in itertools.product(string.ascii_lowercase, repeat=length)
    )
    names = itertools.chain(sorted(pre_tokenizers.ByteLevel.alphabet()), _SPECIAL, words)
    vocab = dict(zip(names, range(vocab_size), strict=False))
    # Whole words are looked up, so a reply encodes to the tokens that made it.
    tokenizer = Tokenizer(models.BPE(vocab, [], ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    config = {
        "tokenizer_class": "TokenizersBackend",
        "eos_token": _SPECIAL[-1],
        "chat_template": _TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
