"""Mamba2 (arXiv 2405.21060): a short convolution, a selective scan and a gated norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import Activations, ScanGates
from plait.layers.base import LoggedLayer, Step
from plait.layers.conv import CausalConv
from plait.layers.linear import Linear
from plait.layers.norm import RmsNorm
from plait.layers.shards import Shards, in_sections, indices, sharded_array, spread
from plait.weights.formats.base import placeholder
from plait.weights.targets import Targets, Weight, prefixed


@dataclass(frozen=True)
class MambaShape:
    groups: int
    state_size: int
    heads: int
    head_size: int
    conv_width: int

    @property
    def inner(self) -> int:
        return self.heads * self.head_size

    @property
    def sections(self) -> list[int]:
        """The channels of values, keys and queries: the paper's x, B and C."""
        return [self.inner] + [self.groups * self.state_size] * 2


class Mamba2(LoggedLayer):
    """Each group is normalised by itself. With no `eps`, the output is only gated."""

    def __init__(
        self,
        width: int,
        shape: MambaShape,
        eps: float | None,
        dtype: torch.dtype,
        state_dtype: str,
        *,
        bias: bool,
        conv_bias: bool,
        out_bias: bool,
        step_limits: Sequence[float] | None,
        gate_first: bool = True,
    ) -> None:
        super().__init__()
        self.shape, self.gate_first, self._ranks_in_group = shape, gate_first, 1
        recurrent = shape.heads, shape.head_size, shape.state_size
        self._array = CacheArray("recurrent", Kind.STATE, recurrent, state_dtype)
        self._kept: dict[int, Tensor] = {}
        self.min_step, self.max_step = map(float, step_limits or (0, math.inf))
        self.sizes = [shape.inner, sum(shape.sections), shape.heads]
        self.project: Linear = Linear(width, {"in_proj": sum(self.sizes)}, dtype, bias=bias)
        self.conv = CausalConv(sum(shape.sections), shape.conv_width, dtype, bias=conv_bias)
        self.rate, self.time_bias, self.skip = (placeholder(shape.heads) for _ in range(3))
        self.norm = None if eps is None else RmsNorm(shape.inner, eps)
        self.out = Linear(shape.inner, {"out_proj": width}, dtype, bias=out_bias)

    @property
    def log_sizes(self) -> tuple[int, int, int, int, int]:
        own = self.shape
        return own.groups, own.heads, own.state_size, own.head_size, 1

    def cache_arrays(self) -> list[CacheArray]:
        return [self._array, self.conv.cache_array]

    def shard(self, shards: Shards) -> None:
        whole = self.shape
        heads, groups = shards.tensor.heads(whole.heads, whole.groups, "Mamba heads")
        values, keys = spread(heads, whole.head_size), spread(groups, whole.state_size)
        self.conv.keep(in_sections(whole.sections, [values, keys, keys]))
        sizes = [whole.inner, *whole.sections, whole.heads]
        self.project.keep_outputs(in_sections(sizes, [values, values, keys, keys, heads]))
        self.out.keep_inputs(values, shards.tensor)
        if self.norm:
            self.norm.keep(values)
        self.shape = replace(whole, groups=len(groups), heads=len(heads))
        self.sizes = [len(values), sum(self.shape.sections), len(heads)]
        self.rate, self.time_bias, self.skip = (placeholder(len(heads)) for _ in range(3))
        self._array, self._kept = sharded_array(self._array, [heads]), {0: indices([heads])}
        self._ranks_in_group = max(1, shards.tensor.count // whole.groups)

    def weights(self) -> Targets:
        return {
            "A_log": Weight(self.rate, convert=torch.exp, kept=self._kept),
            "dt_bias": Weight(self.time_bias, dummy_mean=-3.0, kept=self._kept),
            "D": Weight(self.skip, dummy_mean=1.0, kept=self._kept),
            **self.project.weights(),
            **prefixed("conv1d", self.conv.weights()),
            **(prefixed("norm", self.norm.weights()) if self.norm else {}),
            **self.out.weights(),
        }

    def forward(self, x: Activations, step: Step) -> Tensor:
        shape, by_group = self.shape, (self.shape.groups, -1)
        gate, inputs, time = self.project(x, step).split(self.sizes, dim=-1)
        value, key, query = self.conv(inputs, self.cache["conv"], step).split(shape.sections, -1)
        mixed = step.kernels.selective_scan(
            query.unflatten(1, by_group),
            key.unflatten(1, by_group),
            value.unflatten(1, (shape.heads, -1)),
            ScanGates(time, self.rate, self.time_bias, self.skip, self.min_step, self.max_step),
            self.cache["recurrent"],
            self.log,
            step.layout,
        ).flatten(1)
        if self.norm is None:
            return self.out(mixed.mul_(F.silu(gate)), step)
        if self._ranks_in_group > 1:
            return self.out(self._norm_across_ranks(self.norm, mixed, gate, step), step)
        mixed, gate, gain = (part.unflatten(-1, by_group) for part in (mixed, gate, self.norm.gain))
        normed = step.kernels.gated_rms_norm(
            mixed, gate, gain, self.norm.eps, self.gate_first, self.out.quantized_input
        )
        return self.out(normed, step)

    def _norm_across_ranks(self, norm: RmsNorm, mixed: Tensor, gate: Tensor, step: Step) -> Tensor:
        gated, ranks = mixed.float() * F.silu(gate.float()), self._ranks_in_group
        own = (gated if self.gate_first else mixed.float()).square().mean(1, keepdim=True)
        first = step.comm.rank // ranks * ranks
        mean = step.comm.all_gather(own)[:, first : first + ranks].mean(1, keepdim=True)
        return (gated * torch.rsqrt(mean + norm.eps) * norm.gain).to(mixed.dtype)
