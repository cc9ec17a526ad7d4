"""Short causal convolutions: as a part of other mixers, and as LFM2's own mixer."""

import torch
from torch import Tensor, nn

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import Activations
from plait.layers.base import Layer, Step
from plait.layers.linear import Linear
from plait.layers.shards import Segments, Shards, in_sections, indices, sharded_array
from plait.weights.formats.base import placeholder
from plait.weights.targets import Targets, Weight, prefixed


class CausalConv(nn.Module):
    def __init__(
        self,
        channels: int,
        size: int,
        dtype: torch.dtype,
        *,
        bias: bool = False,
        silu: bool = True,
        name: str = "conv",
    ) -> None:
        super().__init__()
        self.taps = placeholder(size, channels)
        self.bias = placeholder(channels) if bias else None
        self.silu = silu
        shape, dtype_name = (size - 1, channels), str(dtype).removeprefix("torch.")
        self.cache_array = CacheArray(name, Kind.STATE, shape, dtype_name, shard_axis=1)
        self.log: Tensor | None = None
        """Each row's latest inputs, in an engine that drafts."""
        self._kept: dict[int, Tensor] = {}

    def keep(self, channels: Segments) -> None:
        self._kept, count = {0: indices(channels)}, sum(map(len, channels))
        self.taps = placeholder(len(self.taps), count)
        self.bias = None if self.bias is None else placeholder(count)
        self.cache_array = sharded_array(self.cache_array, channels)

    def weights(self) -> Targets:
        weights: Targets = {
            "weight": Weight(self.taps.T[:, None], dummy_mean=0.25, kept=self._kept)
        }
        if self.bias is not None:
            weights["bias"] = Weight(self.bias, kept=self._kept)
        return weights

    def forward(self, x: Tensor, states: Tensor, step: Step) -> Tensor:
        kernel = step.kernels.causal_conv
        return kernel(x, self.taps, states, self.log, step.layout, self.bias, self.silu)


class GatedConv(Layer):
    """A convolution with a linear gate on each side."""

    def __init__(self, width: int, size: int, dtype: torch.dtype, *, bias: bool = False) -> None:
        super().__init__()
        self.project: Linear = Linear(width, {"in_proj": 3 * width}, dtype, bias=bias)
        self.conv = CausalConv(width, size, dtype, bias=bias, silu=False)
        self.out = Linear(width, {"out_proj": width}, dtype, bias=bias)

    def cache_arrays(self) -> list[CacheArray]:
        return [self.conv.cache_array]

    def shard(self, shards: Shards) -> None:
        width = self.out.shape[1]
        own = shards.tensor.span(width, "channels of a convolution", self.out.input_unit)
        self.project.keep_outputs(in_sections([width] * 3, [own] * 3))
        self.conv.keep([own])
        self.out.keep_inputs(own, shards.tensor)

    def weights(self) -> Targets:
        return self.project.weights() | prefixed("conv", self.conv.weights()) | self.out.weights()

    def forward(self, x: Activations, step: Step) -> Tensor:
        in_gate, out_gate, value = self.project(x, step).chunk(3, dim=-1)
        return self.out(self.conv(in_gate * value, self.cache["conv"], step).mul_(out_gate), step)
