"""The decoder that every family shares: embedding, residual blocks, final norm, output head."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.cache.spec import CacheArray
from plait.layers.base import Step, Weight, placeholder, prefixed_arrays
from plait.layers.norm import RmsNorm
from plait.layers.rope import Rope
from plait.models.blocks import Block, Stack
from plait.models.mtp import MtpHead


@dataclass(frozen=True)
class Dtypes:
    model: torch.dtype
    state: str
    kv: str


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
        self.stack, self.rope = Stack(blocks, "model.norm", norm), rope
        self.mtp: MtpHead | None = None
        self.make_mtp: Callable[[], MtpHead] | None = None
        """Set by a family whose checkpoints may have a head."""
        self.embedding_multiplier = 1.0
        self.unused: tuple[str, ...] = ()
        """Like `Family.unused`, for prefixes that depend on the config."""

    @property
    def head(self) -> Tensor:
        return self.embedding if self.own_head is None else self.own_head

    @property
    def blocks(self) -> list[Block]:
        return self.stack.blocks + (self.mtp.stack.blocks if self.mtp else [])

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
        weights |= self.stack.weights() | (self.mtp.weights() if self.mtp else {})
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
        return self.stack(self._embedded(tokens), step)

    def look_ahead(self, following: Tensor, hidden: Tensor, step: Step) -> Tensor:
        """From final hidden states and the token after each, to those of that token, as guessed."""
        assert self.mtp is not None
        return self.mtp(self._embedded(following), hidden, step)

    def _embedded(self, tokens: Tensor) -> Tensor:
        x = F.embedding(tokens, self.embedding)
        return x if self.embedding_multiplier == 1 else x.mul_(self.embedding_multiplier)
