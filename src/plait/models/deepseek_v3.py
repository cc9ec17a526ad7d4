"""DeepSeek-V3 and R1: latent attention, and experts in all but the first layers."""

from collections.abc import Callable
from functools import partial

from plait.layers.base import Layer
from plait.layers.mla import LatentAttention, LatentShape
from plait.layers.mlp import Mlp
from plait.layers.moe import ExpertShape, Moe
from plait.layers.norm import RmsNorm
from plait.layers.rope import Rope
from plait.models.decoder import Decoder, Dtypes
from plait.models.family import (
    Config,
    Family,
    grouped_routing_from,
    pre_norm_decoder,
    require,
)


def deepseek_stack(
    config: Config, dtypes: Dtypes, rope: Rope, attention: Callable[[], Layer]
) -> Decoder:
    require(config, "moe_layer_freq", 1)
    width, inner, dtype = config.hidden_size, config.moe_intermediate_size, dtypes.model

    def mlp(index: int) -> tuple[str, Layer]:
        if index < config.first_k_dense_replace:
            return "mlp", Mlp(width, config.intermediate_size, dtype)
        shape, routing = ExpertShape(config.n_routed_experts, inner), grouped_routing_from(config)
        shared = Mlp(width, inner * config.n_shared_experts, dtype)
        return "mlp", Moe(width, shape, routing, dtype, sigmoid=True, shared=shared)

    norm = partial(RmsNorm, eps=config.rms_norm_eps)
    decoder = pre_norm_decoder(
        config, dtypes, rope, norm, lambda _: ("self_attn", attention()), mlp
    )
    # The multi-token-prediction layer is stored as one more layer.
    decoder.unused = (f"model.layers.{config.num_hidden_layers}.",)
    return decoder


def _build(config: Config, dtypes: Dtypes) -> Decoder:
    require(config, "attention_bias", False)
    rope = Rope(config.rope_parameters, config.qk_rope_head_dim, config.max_position_embeddings)
    shape = LatentShape(
        config.num_attention_heads,
        config.q_lora_rank,
        config.kv_lora_rank,
        config.qk_nope_head_dim,
        config.qk_rope_head_dim,
        config.v_head_dim,
    )

    def attention() -> Layer:
        width, interleaved = config.hidden_size, config.rope_interleave
        return LatentAttention(width, shape, rope, dtypes.model, dtypes.kv, interleaved=interleaved)

    return deepseek_stack(config, dtypes, rope, attention)


DEEPSEEK_V3 = Family(_build)
