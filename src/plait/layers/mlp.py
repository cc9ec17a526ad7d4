"""Feed-forward layers."""

import torch
from torch import Tensor

from plait.layers.base import Layer, Step, Weight
from plait.layers.linear import Linear
from plait.layers.shards import Shards, in_sections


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

    def shard(self, shards: Shards) -> None:
        sizes = list(self.up.out_sizes.values())
        # Matrix units want rows that begin on a 16-byte edge.
        unit = max(self.down.input_unit, 8)
        while unit > 1 and sizes[0] <= unit * (shards.tensor.count - 1):
            unit //= 2
        own = shards.tensor.span(sizes[0], "channels of an MLP", unit)
        self.up.keep_outputs(in_sections(sizes, [own] * len(sizes)))
        self.down.keep_inputs(own, shards.tensor)

    def weights(self) -> dict[str, Weight]:
        return self.up.weights() | self.down.weights()

    def forward(self, x: Tensor, step: Step) -> Tensor:
        x = self.up.gated(x, step) if self.gated else self.up(x, step).relu_().square_()
        return self.down(x, step)
