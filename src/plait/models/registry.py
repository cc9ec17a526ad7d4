"""Which family runs which `model_type`, and the checks that come before any weight is read."""

from typing import Any

import transformers
from transformers import CONFIG_MAPPING, AutoConfig

from plait.config.checkpoint import Checkpoint
from plait.errors import CheckpointError
from plait.models.decoder import Decoder, Dtypes
from plait.models.deepseek_v3 import DEEPSEEK_V3, DEEPSEEK_V32
from plait.models.falcon_h1 import FALCON_H1
from plait.models.family import Config, Family
from plait.models.glm4_moe import GLM4_MOE
from plait.models.granite import GRANITE_HYBRID
from plait.models.kimi_linear import KIMI_LINEAR
from plait.models.lfm2 import LFM2
from plait.models.lfm2_moe import LFM2_MOE
from plait.models.llama import LLAMA, QWEN3
from plait.models.mtp import Head
from plait.models.nemotron_h import NEMOTRON_H
from plait.models.quantization import follow_config, follow_table_config
from plait.models.qwen3_5 import QWEN3_5, QWEN3_5_MOE, QWEN3_NEXT
from plait.models.qwen3_moe import QWEN3_MOE
from plait.models.qwen4 import QWEN4, QWEN4_EXP, QWEN4_MOE
from plait.models.sizes import check_sizes
from plait.models.variants import check_variants
from plait.weights.producers import scheme_while_loading, stored_scheme

FAMILIES: dict[str, Family] = {
    "deepseek_v3": DEEPSEEK_V3,
    "deepseek_v32": DEEPSEEK_V32,
    "falcon_h1": FALCON_H1,
    "glm4_moe": GLM4_MOE,
    "granitemoehybrid": GRANITE_HYBRID,
    "kimi_linear": KIMI_LINEAR,
    "lfm2": LFM2,
    "lfm2_moe": LFM2_MOE,
    "llama": LLAMA,
    "nemotron_h": NEMOTRON_H,
    "qwen3": QWEN3,
    "qwen3_5": QWEN3_5,
    "qwen3_5_text": QWEN3_5,
    "qwen3_5_moe": QWEN3_5_MOE,
    "qwen3_5_moe_text": QWEN3_5_MOE,
    "qwen3_moe": QWEN3_MOE,
    "qwen3_next": QWEN3_NEXT,
    "qwen4": QWEN4,
    "qwen4_text": QWEN4,
    "qwen4_exp": QWEN4_EXP,
    "qwen4_exp_text": QWEN4_EXP,
    "qwen4_moe": QWEN4_MOE,
    "qwen4_moe_text": QWEN4_MOE,
}


def family_of(checkpoint: Checkpoint) -> Family:
    model_type = checkpoint.config.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise CheckpointError(
            f"model_type {model_type!r} is not supported. Supported: {', '.join(FAMILIES)}."
        )
    family = FAMILIES[model_type]
    # Versions are not compared, because a build from source may have a family before its release.
    if model_type not in CONFIG_MAPPING:
        raise CheckpointError(
            f"model_type {model_type!r} needs transformers {family.first_transformers} or later, "
            f"and {transformers.__version__} is installed. "
            f"Run: pip install 'transformers>={family.first_transformers},<6'"
        )
    return family


def build_decoder(
    checkpoint: Checkpoint, dtypes: Dtypes, *, mtp: bool = False, quantize: bool = False
) -> Decoder:
    """The model's structure, with no memory behind it. Needs only config.json.

    With `mtp`, it has an MTP head if the config allows for one.
    """
    family = family_of(checkpoint)
    scheme = scheme_while_loading(checkpoint) if quantize else stored_scheme(checkpoint)
    _check_layer_kinds(checkpoint, family)
    _check_one_rope(checkpoint)
    check_sizes(checkpoint)
    config = _text_config(checkpoint)
    check_variants(checkpoint, config, family)
    decoder = family.build(config, dtypes)
    if mtp:
        decoder.mtp = build_mtp_head(checkpoint, decoder)
    follow_table_config(decoder, checkpoint)
    if scheme:
        follow_config(decoder, family, scheme, dtypes.fp8_activations)
    return decoder


def declared_mtp_layers(checkpoint: Checkpoint) -> int | None:
    """None if the config does not say. Qwen3-Next's does not, though its weights have a head."""
    keys = "mtp_num_hidden_layers", "num_nextn_predict_layers", "num_mtp_layers"
    layers: int | None = checkpoint.setting(*keys)
    return layers


def build_mtp_head(checkpoint: Checkpoint, decoder: Decoder) -> Head | None:
    """None if the family or the config rules one out."""
    if not decoder.make_mtp or declared_mtp_layers(checkpoint) == 0:
        return None
    if checkpoint.setting("mtp_use_dedicated_embeddings"):
        raise CheckpointError("An MTP head with mtp_use_dedicated_embeddings is not supported.")
    return decoder.make_mtp()


def _check_layer_kinds(checkpoint: Checkpoint, family: Family) -> None:
    for key, supported in family.layer_kinds.items():
        kinds = checkpoint.setting(key) or ()
        for kind in kinds if isinstance(kinds, list | tuple | str) else [kinds]:
            if kind not in supported:
                raise CheckpointError(
                    f"{key} has the unknown layer kind {kind!r}. Supported: {', '.join(supported)}."
                )


def _check_one_rope(checkpoint: Checkpoint) -> None:
    """Some versions of transformers fail on these with an error that names no key."""
    rope = checkpoint.setting("rope_parameters")
    for key, value in rope.items() if isinstance(rope, dict) else ():
        if isinstance(value, dict):
            raise CheckpointError(
                f"config.json sets {key} in rope_parameters, but all layers must rotate alike."
            )


def _with_floats(value: Any) -> Any:
    """JSON has no infinity, so transformers writes `{"__float__": "Infinity"}`."""
    if isinstance(value, list):
        return [_with_floats(item) for item in value]
    if not isinstance(value, dict):
        return value
    if value.keys() == {"__float__"}:
        return float(value["__float__"])
    return {key: _with_floats(item) for key, item in value.items()}


def _text_config(checkpoint: Checkpoint) -> Config:
    try:
        # A copy, because transformers edits nested dictionaries in place.
        fields = _with_floats(checkpoint.copy_of_config())
        model_type = fields.pop("model_type")
        if not fields.get("text_config") and f"{model_type}_text" in FAMILIES:
            # Otherwise transformers would put a default text model in place of these keys.
            model_type += "_text"
        config = AutoConfig.for_model(model_type, **fields).get_text_config()
    except Exception as error:  # Its validators raise types of their own.
        raise CheckpointError(f"config.json is not valid: {error}") from error
    # Nested checkpoints may say this only at the top, which is where transformers reads it.
    if "text_config" in fields:
        config.tie_word_embeddings = fields.get("tie_word_embeddings", config.tie_word_embeddings)
    return config
