"""Triton kernels that work in place on the pools. None of them waits for the device."""

from plait.kernels.gpu.attention import paged_attention
from plait.kernels.gpu.conv import causal_conv
from plait.kernels.gpu.delta import gated_delta_rule
from plait.kernels.gpu.pointwise import gated_rms_norm, rms_norm, silu_gate
from plait.kernels.gpu.rope import rotate_and_store
from plait.kernels.gpu.sampling import pick_tokens

__all__ = [
    "causal_conv",
    "gated_delta_rule",
    "gated_rms_norm",
    "paged_attention",
    "pick_tokens",
    "rms_norm",
    "rotate_and_store",
    "silu_gate",
]
