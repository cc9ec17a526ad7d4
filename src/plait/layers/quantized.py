"""The memory behind matrices that are stored in fewer than 16 bits."""

from dataclasses import replace

import torch
from torch import nn

from plait.kernels.interface import FP8_BLOCK
from plait.layers.base import Quantization, Weight, placeholder

_NVFP4_GROUP = 16


def fp8_weights(name: str, values: Weight, scales: Weight) -> dict[str, Weight]:
    """Dummy values and scales multiply to the size of other dummy weights."""
    return {
        f"{name}.weight": replace(values, dummy_std=1.0),
        f"{name}.weight_scale_inv": replace(scales, dummy_mean=0.02, dummy_std=0.0),
    }


def blocks_in(size: int) -> int:
    return -(-size // FP8_BLOCK)


def quantized_placeholders(
    kind: Quantization, shape: tuple[int, ...], *, scale_each_output: bool
) -> tuple[nn.Parameter, nn.Parameter]:
    """Values and scales for matrices of `shape`, which is [..., outputs, inputs]."""
    *stack, outputs, inputs = shape
    if kind == "NVFP4":
        values = placeholder(*stack, outputs, -(-inputs // 2), dtype=torch.uint8)
        groups = -(-inputs // _NVFP4_GROUP)
        return values, placeholder(*stack, outputs, groups, dtype=torch.float8_e4m3fn)
    values = placeholder(*shape, dtype=torch.float8_e4m3fn)
    if kind == "per-tensor FP8":
        return values, placeholder(*stack, 1, 1)
    rows = outputs if scale_each_output else blocks_in(outputs)
    return values, placeholder(*stack, rows, blocks_in(inputs))
