"""Projections."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.errors import CheckpointError
from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.layers.base import Quantization, Step, Weight, placeholder
from plait.layers.quantized import blocks_in, fp8_weights, quantized_placeholders


class Linear(nn.Module):
    """Several projections of one input, stored and computed as one matrix.

    If it is quantized, the leading projections are in `values` and `weight` has the rest.
    """

    def __init__(
        self, in_size: int, out_sizes: dict[str, int], dtype: torch.dtype, *, bias: bool = False
    ) -> None:
        super().__init__()
        self.out_sizes = out_sizes
        self.shape = sum(out_sizes.values()), in_size
        self.weight = placeholder(*self.shape, dtype=dtype)
        self.bias = placeholder(len(self.weight), dtype=dtype) if bias else None
        self.values: Tensor | None = None
        self.scales: Tensor | None = None
        self.row_orders: dict[str, Tensor] = {}
        """By projection: the stored row that goes in each of its rows."""
        self.multipliers: dict[str, float | Tensor] = {}
        """By projection: of its output, or of each of its outputs. Folded in while loading."""
        self.input_multiplier = 1.0

    def quantize(self, kind: Quantization, chosen: dict[str, bool]) -> None:
        flags = list(chosen.values())
        if flags != sorted(flags, reverse=True):
            raise CheckpointError(
                f"quantization_config exempts only some of {', '.join(chosen)}. "
                "Supported: all, none, or the last ones."
            )
        rows, (all_rows, inputs) = sum(list(self.out_sizes.values())[: sum(flags)]), self.shape
        # With a scale for each output, rows can be joined, reordered and multiplied freely.
        self.values, self.scales = quantized_placeholders(
            kind, (rows, inputs), scale_each_output=True
        )
        self.weight = placeholder(all_rows - rows, inputs, dtype=self.weight.dtype)

    def weights(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        first, quantized_rows = 0, self.shape[0] - len(self.weight)
        for name, size in self.out_sizes.items():
            own, multiplier = slice(first, first + size), self.multipliers.get(name, 1.0)
            convert = self._converter(name, multiplier * self.input_multiplier)
            if self.values is not None and self.scales is not None and first < quantized_rows:
                blocks = blocks_in(size), self.scales.shape[1]
                spread = partial(_scale_each_row, size, convert)
                weights |= fp8_weights(
                    name,
                    Weight(self.values[own], self._converter(name, 1.0)),
                    Weight(self.scales[own], spread, stored_shape=blocks),
                )
            else:
                rows = self.weight[first - quantized_rows :][:size]
                weights[f"{name}.weight"] = Weight(rows, convert, projection=self)
            if self.bias is not None:
                weights[f"{name}.bias"] = Weight(self.bias[own], self._converter(name, multiplier))
            first += size
        return weights

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self.values is None:
            return F.linear(x, self.weight, self.bias)
        out = step.kernels.fp8_linear(x, Matrices(self.values, self.scales))
        if len(self.weight):
            out = torch.cat([out, F.linear(x, self.weight)], dim=1)
        return out if self.bias is None else out.add_(self.bias)

    def parts(self, x: Tensor, step: Step) -> tuple[Tensor, ...]:
        """Each projection of `x`, as a view of the fused result."""
        return self.forward(x, step).split(list(self.out_sizes.values()), dim=-1)

    def _converter(
        self, name: str, multiplier: float | Tensor
    ) -> Callable[[Tensor], Tensor] | None:
        order = self.row_orders.get(name, slice(None))
        if name not in self.row_orders and not isinstance(multiplier, Tensor) and multiplier == 1:
            return None
        return lambda rows: (rows[order].t() * torch.as_tensor(multiplier, device=rows.device)).t()


def _scale_each_row(size: int, then: Callable[[Tensor], Tensor] | None, blocks: Tensor) -> Tensor:
    scales = blocks.repeat_interleave(FP8_BLOCK, dim=0)[:size]
    return then(scales) if then else scales
