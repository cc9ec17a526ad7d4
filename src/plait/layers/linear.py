"""Projections."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.layers.base import Weight, placeholder


class Linear(nn.Module):
    """Several projections of one input, stored and computed as one matrix."""

    def __init__(
        self, in_size: int, out_sizes: dict[str, int], dtype: torch.dtype, *, bias: bool = False
    ) -> None:
        super().__init__()
        self.out_sizes = out_sizes
        self.weight = placeholder(sum(out_sizes.values()), in_size, dtype=dtype)
        self.bias = placeholder(len(self.weight), dtype=dtype) if bias else None

    def weights(self) -> dict[str, Weight]:
        sizes = list(self.out_sizes.values())
        return {
            f"{name}.{kind}": Weight(part)
            for kind, fused in self.named_parameters()
            for name, part in zip(self.out_sizes, fused.split(sizes), strict=True)
        }

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight, self.bias)

    def parts(self, x: Tensor) -> tuple[Tensor, ...]:
        """Each projection of `x`, as a view of the fused result."""
        return self.forward(x).split(list(self.out_sizes.values()), dim=-1)
