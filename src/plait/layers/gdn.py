"""Gated delta net (arXiv 2412.06464): a short convolution, then the gated delta rule."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import Activations, DeltaGates
from plait.layers.base import LoggedLayer, Step
from plait.layers.conv import CausalConv
from plait.layers.linear import Linear
from plait.layers.norm import RmsNorm
from plait.layers.shards import Shards, in_sections, indices, sharded_array, spread
from plait.weights.formats.base import placeholder
from plait.weights.targets import Targets, Weight, prefixed


@dataclass(frozen=True)
class DeltaShape:
    key_heads: int
    key_size: int
    value_heads: int
    value_size: int
    conv_width: int

    @property
    def sections(self) -> list[int]:
        """The channels of queries, keys and values."""
        return [self.key_heads * self.key_size] * 2 + [self.value_heads * self.value_size]


def _by_section(sizes: list[int], heads: int) -> Tensor:
    """For rows stored head by head, the order that makes each section contiguous."""
    by_head = torch.arange(sum(sizes)).view(heads, -1).split([size // heads for size in sizes], 1)
    return torch.cat([section.flatten() for section in by_head])


class GatedDeltaNet(LoggedLayer):
    """An `interleaved` checkpoint stores its input projections key head by key head."""

    def __init__(
        self,
        width: int,
        shape: DeltaShape,
        eps: float,
        dtype: torch.dtype,
        state_dtype: str,
        *,
        interleaved: bool = False,
        sigmoid_gate: bool = False,
    ) -> None:
        super().__init__()
        recurrent = shape.value_heads, shape.value_size, shape.key_size
        self.shape, self._array = shape, CacheArray("recurrent", Kind.STATE, recurrent, state_dtype)
        self._kept: dict[int, Tensor] = {}
        channels, heads, inner = sum(shape.sections), shape.value_heads, shape.sections[2]
        sizes = {
            "in_proj_qkv": channels,
            "in_proj_z": inner,
            "in_proj_b": heads,
            "in_proj_a": heads,
        }
        self.sizes = list(sizes.values())
        if interleaved:
            sizes = {"in_proj_qkvz": channels + inner, "in_proj_ba": 2 * heads}
        self.project: Linear = Linear(width, sizes, dtype)
        if interleaved:
            self.project.row_orders = {
                "in_proj_qkvz": _by_section([*shape.sections, inner], shape.key_heads),
                "in_proj_ba": _by_section([heads, heads], shape.key_heads),
            }
        self.conv = CausalConv(channels, shape.conv_width, dtype)
        self.rate, self.rate_bias = placeholder(heads), placeholder(heads)
        self.norm, self._sigmoid_gate = RmsNorm(shape.value_size, eps), sigmoid_gate
        self.out = Linear(inner, {"out_proj": width}, dtype)

    @property
    def log_sizes(self) -> tuple[int, int, int, int, int]:
        own = self.shape
        return own.key_heads, own.value_heads, own.key_size, own.value_size, 1

    def cache_arrays(self) -> list[CacheArray]:
        return [self._array, self.conv.cache_array]

    def shard(self, shards: Shards) -> None:
        whole = self.shape
        heads, key_heads = shards.tensor.heads(whole.value_heads, whole.key_heads, "delta heads")
        keys, values = spread(key_heads, whole.key_size), spread(heads, whole.value_size)
        self.conv.keep(in_sections(whole.sections, [keys, keys, values]))
        parts = [keys, keys, values, values, heads, heads]
        self.project.keep_outputs(in_sections([*whole.sections, *self.sizes[1:]], parts))
        self.out.keep_inputs(values, shards.tensor)
        self.shape = replace(whole, key_heads=len(key_heads), value_heads=len(heads))
        self.sizes = [sum(self.shape.sections), len(values), len(heads), len(heads)]
        self.rate, self.rate_bias = placeholder(len(heads)), placeholder(len(heads))
        self._array, self._kept = sharded_array(self._array, [heads]), {0: indices([heads])}

    def weights(self) -> Targets:
        return {
            **prefixed("conv1d", self.conv.weights()),
            "A_log": Weight(self.rate, convert=torch.exp, dummy_mean=-3.0, kept=self._kept),
            "dt_bias": Weight(self.rate_bias, kept=self._kept),
            **self.project.weights(),
            **prefixed("norm", self.norm.weights()),
            **self.out.weights(),
        }

    def forward(self, x: Activations, step: Step) -> Tensor:
        shape, sizes = self.shape, self.sizes
        qkv, gate, write, decay = self.project(x, step).split(sizes, dim=-1)
        query, key, value = self.conv(qkv, self.cache["conv"], step).split(shape.sections, dim=-1)
        mixed = step.kernels.gated_delta_rule(
            query.unflatten(1, (shape.key_heads, -1)),
            key.unflatten(1, (shape.key_heads, -1)),
            value.unflatten(1, (shape.value_heads, -1)),
            DeltaGates(decay, write, self.rate, self.rate_bias),
            self.cache["recurrent"],
            self.log,
            step.layout,
        )
        gate, quantize = gate.unflatten(1, (shape.value_heads, -1)), self.out.quantized_input
        normed = step.kernels.gated_rms_norm(
            mixed, gate, self.norm.gain, self.norm.eps, False, quantize, self._sigmoid_gate
        )
        return self.out(normed, step)
