"""Everything about an engine that follows from config.json and the options. Takes no memory."""

from dataclasses import dataclass

import torch

from plait.cache.spec import CacheSpec
from plait.config.checkpoint import Checkpoint
from plait.config.features import Traits, conflict
from plait.config.options import Options
from plait.config.settings import Precision, Reasons, Settings, resolve_precision, resolve_settings
from plait.config.trtllm import notes_for_model
from plait.errors import ConfigError
from plait.layers.attention import Attention
from plait.layers.indexer import Indexer
from plait.layers.mla import LatentAttention
from plait.models.decoder import Decoder, Dtypes
from plait.models.registry import build_decoder


@dataclass(frozen=True)
class Design:
    precision: Precision
    settings: Settings
    decoder: Decoder
    spec: CacheSpec
    reasons: Reasons


def traits_of(decoder: Decoder) -> Traits:
    kinds = {type(module) for module in decoder.stack.modules()}
    return Traits(
        Attention in kinds, LatentAttention in kinds, Indexer in kinds, decoder.mtp is not None
    )


def own_domains(device: str) -> int:
    if device == "cpu":
        return 1
    from plait.runtime.cuda_domains import count_domains

    return count_domains(torch.device("cuda", torch.cuda.current_device()))


def design_engine(checkpoint: Checkpoint, options: Options, *, sizing_only: bool = False) -> Design:
    """With `sizing_only` nothing will run, so a GPU is assumed unless a CPU is asked for."""
    reasons, has_gpu = Reasons(), sizing_only or torch.cuda.is_available()
    precision = resolve_precision(options, checkpoint, has_gpu, reasons)
    if sizing_only and options.device == "auto":
        reasons.choose("device", None, precision.device, "sizing assumes a GPU")
    dtypes = Dtypes(getattr(torch, precision.dtype), precision.state_dtype, precision.kv_dtype)
    decoder = build_decoder(
        checkpoint, dtypes, sizing_only=sizing_only, mtp=options.speculate == "mtp"
    )
    arrays = decoder.cache_arrays()
    kv_bytes_per_token = CacheSpec(arrays).kv_bytes_per_token
    own = None if sizing_only or options.domains is None else own_domains(precision.device)
    settings = resolve_settings(
        options, precision.device, decoder.rope.max_positions, kv_bytes_per_token, own, reasons
    )
    traits = traits_of(decoder)
    if why := conflict(options, traits, settings.limits.max_batch_tokens):
        raise ConfigError(why)
    if traits.indexer or options.sparse_attention:
        reasons.choose("sparse_attention", options.sparse_attention, "dsa", "it has an indexer")
    reasons.notes.extend(
        notes_for_model(options, CacheSpec(arrays), precision.device, checkpoint.setting)
    )
    return Design(precision, settings, decoder, CacheSpec(arrays, settings.page_size), reasons)
