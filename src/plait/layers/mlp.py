"""The gated feed-forward layer."""

import torch
from torch import Tensor

from plait.layers.base import Layer, Step, Weight
from plait.layers.linear import Linear


class GatedMlp(Layer):
    def __init__(self, width: int, inner: int, dtype: torch.dtype, *, bias: bool = False) -> None:
        super().__init__()
        self.up = Linear(width, {"gate_proj": inner, "up_proj": inner}, dtype, bias=bias)
        self.down = Linear(inner, {"down_proj": width}, dtype, bias=bias)

    def weights(self) -> dict[str, Weight]:
        return self.up.weights() | self.down.weights()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        return self.down(step.kernels.silu_gate(self.up(x)))
