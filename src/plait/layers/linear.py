"""Projections."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plait.errors import CheckpointError, ConfigError
from plait.kernels.interface import FP8_BLOCK, Matrices
from plait.layers.base import Quantization, Step, Weight, placeholder
from plait.layers.quantized import blocks_in, fp8_weights, quantized_placeholders
from plait.layers.shards import Segments, Shard, indices


class Linear(nn.Module):
    """Several projections of one input, stored and computed as one matrix.

    If it is quantized, the leading projections are in `values` and `weight` has the rest.
    """

    def __init__(
        self, in_size: int, out_sizes: dict[str, int], dtype: torch.dtype, *, bias: bool = False
    ) -> None:
        super().__init__()
        self.out_sizes, self._stored_sizes = out_sizes, dict(out_sizes)
        self.shape = sum(out_sizes.values()), in_size
        self.weight = placeholder(*self.shape, dtype=dtype)
        self.bias = placeholder(len(self.weight), dtype=dtype) if bias else None
        self.values: Tensor | None = None
        self.scales: Tensor | None = None
        self.quantization: Quantization | None = None
        self._num_quantized = 0
        self.row_orders: dict[str, Tensor] = {}
        """By projection: the stored row that goes in each of its rows."""
        self._columns: range | None = None
        self.multipliers: dict[str, float | Tensor] = {}
        """By projection: of its output, or of each of its outputs. Folded in while loading."""
        self.input_multiplier = 1.0

    @property
    def input_unit(self) -> int:
        """Inputs that share a scale. A rank has whole runs of them, or part of just one."""
        return FP8_BLOCK if self.quantization == "block-scaled FP8" else 1

    def quantize(self, kind: Quantization, chosen: dict[str, bool]) -> None:
        flags = list(chosen.values())
        if flags != sorted(flags, reverse=True):
            raise CheckpointError(
                f"quantization_config exempts only some of {', '.join(chosen)}. "
                "Supported: all, none, or the last ones."
            )
        self.quantization, self._num_quantized = kind, sum(flags)
        self._reshape(self.shape[1])

    def keep_outputs(self, segments: Segments) -> None:
        """`segments` are of the fused result, and ascend."""
        kept, first = indices(segments), 0
        for name, size in dict(self.out_sizes).items():
            own = kept[(kept >= first) & (kept < first + size)] - first
            self.row_orders[name] = self.row_orders[name][own] if name in self.row_orders else own
            if isinstance(multiplier := self.multipliers.get(name), Tensor):
                self.multipliers[name] = multiplier[own]
            self.out_sizes[name], first = len(own), first + size
        self._reshape(self.shape[1])

    def keep_inputs(self, columns: range, shard: Shard) -> None:
        """The result is then one term of a sum over ranks."""
        unit = self.input_unit
        if columns.start % unit and columns.start // unit != columns[-1] // unit:
            raise ConfigError(
                f"--tp {shard.count} would cut the {FP8_BLOCK}-wide 8-bit blocks of "
                f"{', '.join(self.out_sizes)}, which has {self.shape[1]} inputs."
            )
        self._columns, self.bias = columns, None if shard.rank else self.bias
        self._reshape(len(columns))

    def weights(self) -> dict[str, Weight]:
        weights: dict[str, Weight] = {}
        first, quantized_rows = 0, self.shape[0] - len(self.weight)
        columns = {} if self._columns is None else {1: indices([self._columns])}
        for name, size in self.out_sizes.items():
            own, multiplier = slice(first, first + size), self.multipliers.get(name, 1.0)
            convert = _multiplying(multiplier * self.input_multiplier)
            rows = {0: self.row_orders[name]} if name in self.row_orders else {}
            if self.values is not None and self.scales is not None and first < quantized_rows:
                blocks = blocks_in(self._stored_sizes[name]), self.scales.shape[1]
                spread = partial(_scale_each_row, rows.get(0, torch.arange(size)), convert)
                kept = {axis: every[::FP8_BLOCK] // FP8_BLOCK for axis, every in columns.items()}
                weights |= fp8_weights(
                    name,
                    Weight(self.values[own], kept=rows | columns),
                    Weight(self.scales[own], spread, stored_shape=blocks, kept=kept),
                )
            else:
                target = self.weight[first - quantized_rows :][:size]
                weights[f"{name}.weight"] = Weight(
                    target, convert, projection=self, kept=rows | columns
                )
            if self.bias is not None:
                weights[f"{name}.bias"] = Weight(
                    self.bias[own], _multiplying(multiplier), kept=rows
                )
            first += size
        return weights

    def forward(self, x: Tensor, step: Step) -> Tensor:
        if self.values is None:
            return step.kernels.linear(x, self.weight, self.bias)
        out = step.kernels.fp8_linear(x, Matrices(self.values, self.scales))
        if len(self.weight):
            out = torch.cat([out, F.linear(x, self.weight)], dim=1)
        return out if self.bias is None else out.add_(self.bias)

    def gated(self, x: Tensor, step: Step) -> Tensor:
        """`silu` of the first projection, times the second."""
        if self.values is None and self.bias is None:
            return step.kernels.gated_linear(x, self.weight)
        return step.kernels.silu_gate(self(x, step))

    def parts(self, x: Tensor, step: Step) -> tuple[Tensor, ...]:
        """Each projection of `x`, as a view of the fused result."""
        return self.forward(x, step).split(list(self.out_sizes.values()), dim=-1)

    def _reshape(self, inputs: int) -> None:
        sizes, dtype = list(self.out_sizes.values()), self.weight.dtype
        self.shape, rows = (sum(sizes), inputs), sum(sizes[: self._num_quantized])
        if self.quantization:
            # With a scale for each output, rows can be joined, reordered and multiplied freely.
            self.values, self.scales = quantized_placeholders(
                self.quantization, (rows, inputs), scale_each_output=True
            )
        self.weight = placeholder(sum(sizes) - rows, inputs, dtype=dtype)
        self.bias = None if self.bias is None else placeholder(sum(sizes), dtype=dtype)


def _multiplying(multiplier: float | Tensor) -> Callable[[Tensor], Tensor] | None:
    if not isinstance(multiplier, Tensor) and multiplier == 1:
        return None
    return lambda rows: (rows.t() * torch.as_tensor(multiplier, device=rows.device)).t()


def _scale_each_row(
    rows: Tensor, then: Callable[[Tensor], Tensor] | None, blocks: Tensor
) -> Tensor:
    scales = blocks[rows // FP8_BLOCK]
    return then(scales) if then else scales
