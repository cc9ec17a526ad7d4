"""Which family runs which `model_type`, and the checks that come before any weight is read."""

from typing import Any

from transformers import AutoConfig

from plait.config.checkpoint import Checkpoint
from plait.errors import CheckpointError
from plait.models.decoder import Decoder, Dtypes
from plait.models.family import Config, Family
from plait.models.llama import LLAMA, QWEN3
from plait.models.qwen3_5 import QWEN3_5

FAMILIES: dict[str, Family] = {
    "llama": LLAMA,
    "qwen3": QWEN3,
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5,
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"model_type {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    return FAMILIES[model_type]


def build_decoder(checkpoint: Checkpoint, dtypes: Dtypes) -> Decoder:
    """The model's structure, with no memory behind it. Needs only config.json."""
    family = family_of(checkpoint)
    quantization = checkpoint.setting("quantization_config")
    if quantization:
        method = quantization.get("quant_method") if isinstance(quantization, dict) else None
        raise CheckpointError(
            f"quantization_config asks for {method or quantization!r} weights, which are not "
            "supported. Supported: float32, bfloat16 and float16 checkpoints."
        )
    for kind in checkpoint.setting("layer_types") or ():
        if kind not in family.layer_kinds:
            raise CheckpointError(
                f"layer_types has the unknown layer kind {kind!r}. "
                f"Supported: {', '.join(family.layer_kinds)}."
            )
    return family.build(_text_config(checkpoint), dtypes)


def _text_config(checkpoint: Checkpoint) -> Config:
    # A copy, because transformers edits nested dictionaries in place.
    fields: dict[str, Any] = checkpoint.copy_of_config()
    try:
        config = AutoConfig.for_model(fields.pop("model_type"), **fields).get_text_config()
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(f"config.json is not valid: {error}") from error
    # Nested checkpoints may say this only at the top, which is where transformers reads it.
    config.tie_word_embeddings = fields.get("tie_word_embeddings", config.tie_word_embeddings)
    return config
