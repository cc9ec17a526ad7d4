"""Qwen3.5 dense: gated delta net, with gated attention in every few layers."""

from functools import partial

from plait.layers.base import Layer
from plait.layers.gdn import DeltaShape, GatedDeltaNet
from plait.layers.mlp import GatedMlp
from plait.layers.norm import RmsNorm
from plait.models.decoder import Decoder, Dtypes
from plait.models.family import Config, Family, attention_from, pre_norm_decoder, require, rope_from


def _build(config: Config, dtypes: Dtypes) -> Decoder:
    require(config, "attn_output_gate", True)
    width, eps = config.hidden_size, config.rms_norm_eps
    norm = partial(RmsNorm, eps=eps, zero_centred=True)
    # Text has one position on all three axes of the multimodal RoPE, which makes it the plain one.
    rope = rope_from(config, config.rope_parameters.get("partial_rotary_factor", 1.0))
    shape = DeltaShape(
        config.linear_num_key_heads,
        config.linear_key_head_dim,
        config.linear_num_value_heads,
        config.linear_value_head_dim,
        config.linear_conv_kernel_dim,
    )

    def mixer(index: int) -> tuple[str, Layer]:
        if config.layer_types[index] == "linear_attention":
            return "linear_attn", GatedDeltaNet(width, shape, eps, dtypes.model, dtypes.state)
        return "self_attn", attention_from(config, rope, dtypes, head_norm=norm, gated=True)

    def mlp(_: int) -> Layer:
        return GatedMlp(width, config.intermediate_size, dtypes.model)

    return pre_norm_decoder(config, dtypes, rope, norm, mixer, mlp)


QWEN3_5 = Family(
    _build,
    layer_kinds=("linear_attention", "full_attention"),
    renamed={"model.language_model.": "model."},
    unused=("model.visual.", "mtp."),
)
