"""Plain PyTorch kernels: the definition of each operation, and the CPU path."""

from plait.kernels.reference.attention import paged_attention, rotate_and_store
from plait.kernels.reference.pointwise import gated_rms_norm, rms_norm, silu_gate
from plait.kernels.reference.recurrent import causal_conv, gated_delta_rule
from plait.kernels.reference.sampling import pick_tokens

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
