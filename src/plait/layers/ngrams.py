"""Qwen4's n-gram embeddings, gated into each residual stream and then convolved."""

import torch
from torch import Tensor

from plait.cache.spec import CacheArray
from plait.kernels.interface import Activations, unquantized
from plait.layers.base import Layer, Step
from plait.layers.conv import CausalConv
from plait.layers.linear import Linear
from plait.layers.ngram_table import NgramTable, TableShape
from plait.layers.shards import Shards
from plait.layers.streams import StreamNorm
from plait.weights.targets import Targets, Weight, prefixed

MAX_VOCAB = 1 << 24
"""Earlier token ids are kept as float32, which holds whole numbers exactly up to here."""


class NgramEmbedding(Layer):
    """Maps all the normalised streams to an update of each. Every rank gives the whole update."""

    def __init__(
        self,
        streams: int,
        width: int,
        shape: TableShape,
        conv_width: int,
        eps: float,
        dtype: torch.dtype,
    ) -> None:
        super().__init__()
        self.table = NgramTable(shape, dtype)
        # A convolution whose channel `i` only delays its input by `i` tokens. That gives earlier
        # ids the same snapshots and logs as any other state.
        self.delay = CausalConv(shape.order, shape.order, torch.float32, silu=False, name="tokens")
        sizes = {"key_proj": streams * width, "value_proj": width}
        self.project: Linear = Linear(len(shape.head_rows) * shape.head_size, sizes, dtype)
        self.key_norm, self.out_norm = (StreamNorm(streams, width, eps) for _ in range(2))
        # Its taps are `order` tokens apart, with zeros between them.
        self.conv = CausalConv(streams * width, (conv_width - 1) * shape.order + 1, dtype)

    def cache_arrays(self) -> list[CacheArray]:
        return [self.delay.cache_array, self.conv.cache_array]

    def shard(self, shards: Shards) -> None:
        self.table.shard(shards.tensor)

    def prepare(self, device: torch.device) -> None:
        self.table.allocate(device)
        self.delay.taps.copy_(torch.eye(len(self.delay.taps)).flip(0))
        self.conv.taps.zero_()

    def weights(self) -> Targets:
        taps = self.conv.taps[:: self.table.shape.order].T[:, None]
        return {
            **prefixed("ple_embedding", self.table.weights()),
            **self.project.weights(),
            **prefixed("norm_key", self.key_norm.weights()),
            **prefixed("norm_conv", self.out_norm.weights()),
            "conv1d.weight": Weight(taps, dummy_mean=0.25),
        }

    def forward(self, x: Activations, step: Step) -> Tensor:
        assert step.tokens is not None
        # One more than each id, so that the zero state means that there was no token.
        newest = (step.tokens[:, None].float() + 1).repeat(1, self.table.shape.order)
        embedded = self.table(self.delay(newest, self.cache["tokens"], step), step)
        query, (key, value) = unquantized(x), self.project.parts(embedded, step)
        gains = self.key_norm.gain, self.out_norm.gain
        gated, normed = step.kernels.gate_ngrams(
            query, key.view(query.shape), value, *gains, self.key_norm.eps
        )
        return gated.add_(self.conv(normed.flatten(1), self.cache["conv"], step).view(query.shape))
