"""The decoder that every family shares: embedding, residual blocks, final norm, output head."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.cache.spec import CacheArray
from plait.layers.base import Layer, Step, Weight, placeholder, prefixed, prefixed_arrays
from plait.layers.norm import RmsNorm
from plait.layers.rope import Rope


@dataclass(frozen=True)
class Dtypes:
    model: torch.dtype
    state: str
    kv: str


class Block(nn.Module):
    """`x + layer(norm(x))`. The two names are those of the parts in a checkpoint."""

    def __init__(self, norm_name: str, norm: RmsNorm, name: str, layer: Layer) -> None:
        super().__init__()
        self.norm_name, self.norm = norm_name, norm
        self.name, self.layer = name, layer

    def weights(self) -> dict[str, Weight]:
        norm = prefixed(self.norm_name, self.norm.weights())
        return norm | prefixed(self.name, self.layer.weights())


class Decoder(nn.Module):
    """Built without memory. `allocate`, then fill `weights()`, then `bind_cache`."""

    def __init__(
        self,
        vocab_size: int,
        blocks: list[Block],
        norm: RmsNorm,
        rope: Rope,
        dtype: torch.dtype,
        *,
        tied_head: bool,
    ) -> None:
        super().__init__()
        self.embedding = placeholder(vocab_size, len(norm.gain), dtype=dtype)
        self.own_head = None if tied_head else placeholder(*self.embedding.shape, dtype=dtype)
        self.blocks = blocks
        # Registers the blocks' weights; `blocks` itself keeps their type.
        self._registered = nn.ModuleList(blocks)
        self.norm, self.rope = norm, rope
        self.embedding_multiplier = 1.0
        self.unused: tuple[str, ...] = ()
        """Like `Family.unused`, for prefixes that depend on the config."""

    @property
    def head(self) -> Tensor:
        return self.embedding if self.own_head is None else self.own_head

    @property
    def weight_bytes(self) -> int:
        return sum(weight.nbytes for weight in self.parameters())

    def allocate(self, device: torch.device, max_seq_len: int) -> None:
        self.to_empty(device=device)
        self.rope.build(max_seq_len, device)

    def weights(self) -> dict[str, Weight]:
        # Random layers make all hidden states alike, and routers would then pick the same few
        # experts. A large random embedding keeps tokens apart, unless it is also the head.
        spread = 0.02 if self.own_head is None else 16.0
        weights = {"model.embed_tokens.weight": Weight(self.embedding, dummy_std=spread)}
        for block in self.blocks:
            weights |= block.weights()
        weights |= prefixed("model.norm", self.norm.weights())
        if self.own_head is not None:
            weights["lm_head.weight"] = Weight(self.own_head)
        return weights

    def cache_arrays(self) -> tuple[CacheArray, ...]:
        return tuple(
            array
            for block in self.blocks
            for array in prefixed_arrays(block.name, block.layer.cache_arrays())
        )

    def bind_cache(self, pools: Mapping[str, Tensor]) -> None:
        for block in self.blocks:
            block.layer.bind_cache(block.name, pools)

    def forward(self, tokens: Tensor, step: Step) -> Tensor:
        """The final hidden states."""
        x, update = F.embedding(tokens, self.embedding), None
        if self.embedding_multiplier != 1:
            x *= self.embedding_multiplier
        for block in self.blocks:
            update = block.layer(block.norm(x, step, update), step)
        return self.norm(x, step, update)
