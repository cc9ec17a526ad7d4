"""Triton kernels that work in place on the pools. None of them waits for the device."""

from plait.kernels.gpu.attention import paged_attention
from plait.kernels.gpu.channel_delta import channel_delta_rule
from plait.kernels.gpu.conv import causal_conv, write_back_inputs
from plait.kernels.gpu.delta import gated_delta_rule
from plait.kernels.gpu.experts import expert_mlp
from plait.kernels.gpu.floors import raise_floors
from plait.kernels.gpu.group_attention import attend_to_groups
from plait.kernels.gpu.group_index import choose_groups, index_groups
from plait.kernels.gpu.indexer import choose_tokens
from plait.kernels.gpu.latent import latent_attention
from plait.kernels.gpu.mamba import selective_scan
from plait.kernels.gpu.ngrams import embed_ngrams, gate_ngrams
from plait.kernels.gpu.pointwise import gated_rms_norm, rms_norm, silu_gate
from plait.kernels.gpu.projection import gated_linear, linear
from plait.kernels.gpu.rope import rotate_and_store
from plait.kernels.gpu.routing import route
from plait.kernels.gpu.sampling import pick_tokens
from plait.kernels.gpu.state_log import open_logs, write_back
from plait.kernels.gpu.streams import mix_streams, norm_streams

__all__ = [
    "attend_to_groups",
    "causal_conv",
    "channel_delta_rule",
    "choose_groups",
    "choose_tokens",
    "embed_ngrams",
    "expert_mlp",
    "gate_ngrams",
    "gated_delta_rule",
    "gated_linear",
    "gated_rms_norm",
    "index_groups",
    "latent_attention",
    "linear",
    "mix_streams",
    "norm_streams",
    "open_logs",
    "paged_attention",
    "pick_tokens",
    "raise_floors",
    "rms_norm",
    "rotate_and_store",
    "route",
    "selective_scan",
    "silu_gate",
    "write_back",
    "write_back_inputs",
]
