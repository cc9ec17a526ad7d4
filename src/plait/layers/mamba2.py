"""Mamba2 (arXiv 2405.21060): a short convolution, a selective scan and a gated norm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from plait.cache.spec import CacheArray, Kind
from plait.kernels.interface import ScanGates
from plait.layers.base import Layer, Step, Weight, placeholder, prefixed
from plait.layers.conv import CausalConv
from plait.layers.linear import Linear
from plait.layers.norm import RmsNorm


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


class Mamba2(Layer):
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
        self.shape, self.state_dtype, self.gate_first = shape, state_dtype, gate_first
        self.min_step, self.max_step = map(float, step_limits or (0, math.inf))
        self.sizes = [shape.inner, sum(shape.sections), shape.heads]
        self.project = Linear(width, {"in_proj": sum(self.sizes)}, dtype, bias=bias)
        self.conv = CausalConv(sum(shape.sections), shape.conv_width, dtype, bias=conv_bias)
        self.rate, self.time_bias, self.skip = (placeholder(shape.heads) for _ in range(3))
        self.norm = None if eps is None else RmsNorm(shape.inner, eps)
        self.out = Linear(shape.inner, {"out_proj": width}, dtype, bias=out_bias)

    def cache_arrays(self) -> list[CacheArray]:
        shape = self.shape.heads, self.shape.head_size, self.shape.state_size
        return [CacheArray("recurrent", Kind.STATE, shape, self.state_dtype), self.conv.cache_array]

    def weights(self) -> dict[str, Weight]:
        return {
            "A_log": Weight(self.rate, convert=torch.exp),
            "dt_bias": Weight(self.time_bias, dummy_mean=-3.0),
            "D": Weight(self.skip, dummy_mean=1.0),
            **self.project.weights(),
            **prefixed("conv1d", self.conv.weights()),
            **(prefixed("norm", self.norm.weights()) if self.norm else {}),
            **self.out.weights(),
        }

    def forward(self, x: Tensor, step: Step) -> Tensor:
        by_group = self.shape.groups, -1
        gate, inputs, time = self.project(x, step).split(self.sizes, dim=-1)
        inputs = self.conv(inputs, self.cache["conv"], step)
        value, key, query = inputs.split(self.shape.sections, dim=-1)
        scan = partial(
            step.kernels.selective_scan,
            query.unflatten(1, by_group),
            key.unflatten(1, by_group),
            value.unflatten(1, (self.shape.heads, -1)),
            ScanGates(time, self.rate, self.time_bias, self.skip, self.min_step, self.max_step),
            self.cache["recurrent"],
        )
        mixed = step.recur(scan).flatten(1)
        if self.norm is None:
            return self.out(mixed.mul_(F.silu(gate)), step)
        mixed, gate, gain = (part.unflatten(-1, by_group) for part in (mixed, gate, self.norm.gain))
        mixed = step.kernels.gated_rms_norm(mixed, gate, gain, self.norm.eps, self.gate_first)
        return self.out(mixed.flatten(1), step)
