"""What a family provides, and the parts that most of them build alike."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from plait.errors import CheckpointError
from plait.layers.attention import Attention
from plait.layers.base import Layer
from plait.layers.norm import RmsNorm
from plait.layers.rope import Rope
from plait.models.decoder import Block, Decoder, Dtypes

Config = Any
"""A transformers config, with every old spelling already translated."""


@dataclass(frozen=True)
class Family:
    build: Callable[[Config, Dtypes], Decoder]
    layer_kinds: Collection[str] = ("full_attention",)
    """The values that `layer_types` may hold."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """Prefixes of tensor names in published checkpoints, and what the decoder calls them."""
    unused: tuple[str, ...] = ()
    """Prefixes of tensors that text generation does not need."""


def require(config: Config, key: str, *supported: object) -> None:
    """Refuse a setting that would change the result. One that is absent is the first value."""
    value = getattr(config, key, supported[0])
    if value not in supported:
        raise CheckpointError(
            f"config.json sets {key} to {value!r}, which is not supported. "
            f"Supported: {', '.join(map(repr, supported))}."
        )


def rope_from(config: Config, rotated_share: float = 1.0) -> Rope:
    size = int(config.head_dim * rotated_share)
    return Rope(config.rope_parameters, size, config.max_position_embeddings)


def attention_from(config: Config, rope: Rope, dtypes: Dtypes, **variant: Any) -> Attention:
    heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
    if heads % kv_heads:
        raise CheckpointError(
            f"num_attention_heads ({heads}) must be a multiple of num_key_value_heads ({kv_heads})."
        )
    shape = config.hidden_size, heads, kv_heads, config.head_dim
    return Attention(*shape, rope, dtypes.model, bias=config.attention_bias, **variant)


def pre_norm_decoder(
    config: Config,
    dtypes: Dtypes,
    rope: Rope,
    norm: Callable[[int], RmsNorm],
    mixer: Callable[[int], tuple[str, Layer]],
    mlp: Callable[[int], Layer],
) -> Decoder:
    """The usual stack: each layer is a mixer and then an MLP, both behind a norm."""
    require(config, "hidden_act", "silu", "swish")
    blocks, width = [], config.hidden_size
    for index in range(config.num_hidden_layers):
        at, (name, layer) = f"model.layers.{index}", mixer(index)
        blocks.append(Block(f"{at}.input_layernorm", norm(width), f"{at}.{name}", layer))
        blocks.append(Block(f"{at}.post_attention_layernorm", norm(width), f"{at}.mlp", mlp(index)))
    tied = config.tie_word_embeddings
    return Decoder(config.vocab_size, blocks, norm(width), rope, dtypes.model, tied_head=tied)
