"""Feed-forward layers."""

import torch
from torch import Tensor

from plait.layers.base import Layer, Step, Weight
from plait.layers.linear import Linear


def up_names(gated: bool) -> list[str]:
    return ["gate_proj", "up_proj"] if gated else ["up_proj"]


class Mlp(Layer):
    """The activation is a gated SiLU, or else a squared ReLU."""

    def __init__(
        self, width: int, inner: int, dtype: torch.dtype, *, bias: bool = False, gated: bool = True
    ) -> None:
        super().__init__()
        self.gated = gated
        self.up = Linear(width, dict.fromkeys(up_names(gated), inner), dtype, bias=bias)
        self.down = Linear(inner, {"down_proj": width}, dtype, bias=bias)

    def weights(self) -> dict[str, Weight]:
        return self.up.weights() | self.down.weights()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.up(x, step)
        return self.down(step.kernels.silu_gate(x) if self.gated else x.relu_().square_(), step)
