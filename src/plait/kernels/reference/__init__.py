"""Plain PyTorch kernels: the definition of each operation."""

from plait.kernels.reference.attention import (
    choose_tokens,
    latent_attention,
    paged_attention,
    rotate_and_store,
)
from plait.kernels.reference.experts import expert_mlp, route
from plait.kernels.reference.groups import attend_to_groups, choose_groups, index_groups
from plait.kernels.reference.pointwise import gated_rms_norm, rms_norm, silu_gate
from plait.kernels.reference.projection import gated_linear, linear
from plait.kernels.reference.recurrent import (
    causal_conv,
    channel_delta_rule,
    gated_delta_rule,
    selective_scan,
)
from plait.kernels.reference.sampling import pick_tokens, raise_floors
from plait.kernels.reference.state_log import open_logs, write_back, write_back_inputs
from plait.kernels.reference.streams import embed_ngrams, gate_ngrams, mix_streams, norm_streams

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
