"""From a model and options to a running engine."""

from dataclasses import dataclass

import psutil
import torch

from plait.cache.manager import CacheManager
from plait.cache.memory import choose_chunk_bytes
from plait.cache.spec import CacheSpec
from plait.config.checkpoint import Checkpoint
from plait.config.options import Options
from plait.config.settings import Reasons, resolve_budget, resolve_precision, resolve_settings
from plait.engine.engine import Engine
from plait.engine.messages import EngineInfo
from plait.errors import ConfigError
from plait.kernels import reference
from plait.kernels.interface import Kernels
from plait.models import loader
from plait.models.decoder import Decoder, Dtypes
from plait.models.registry import build_decoder, family_of
from plait.runtime.arena import Arena
from plait.runtime.executor import LocalExecutor
from plait.runtime.warmup import warm_up
from plait.scheduler.scheduler import Scheduler
from plait.sizes import format_size


@dataclass(frozen=True)
class Built:
    engine: Engine
    executor: LocalExecutor
    info: EngineInfo


def build_engine(checkpoint: Checkpoint, options: Options) -> Built:
    """Whatever config.json or the options make impossible is refused before weights load."""
    reasons = Reasons()
    precision = resolve_precision(options, checkpoint, torch.cuda.is_available(), reasons)
    dtypes = Dtypes(getattr(torch, precision.dtype), precision.state_dtype, precision.kv_dtype)
    decoder = build_decoder(checkpoint, dtypes)
    arrays = decoder.cache_arrays()
    kv_bytes_per_token = CacheSpec(arrays).kv_bytes_per_token
    settings = resolve_settings(
        options, precision.device, decoder.rope.max_positions, kv_bytes_per_token, reasons
    )
    spec, limits = CacheSpec(arrays, settings.page_size), settings.limits

    kernels: Kernels = reference
    device, total_bytes = torch.device("cpu"), _usable_ram_bytes()
    if precision.device == "cuda":
        from plait.kernels import gpu

        kernels, device = gpu, torch.device("cuda", torch.cuda.current_device())
        total_bytes = torch.cuda.mem_get_info(device)[1]
    _load(decoder, checkpoint, options, device, limits.max_seq_len)

    arena = Arena(spec, device, total_bytes)
    try:
        executor = LocalExecutor(decoder, kernels, arena, limits)
        free_bytes = total_bytes
        if device.type == "cuda":
            if settings.cuda_graphs:
                executor.capture_graphs()
            free_bytes = warm_up(executor, limits)
        budget_bytes = resolve_budget(options, precision.device, free_bytes, reasons)
        arena.chunk_bytes = choose_chunk_bytes(budget_bytes, arena.chunk_bytes)
        cache = CacheManager(spec, budget_bytes, arena.chunk_bytes, reuse=options.prefix_cache)
        if cache.bytes_for(1) > budget_bytes:
            raise ConfigError(
                f"A cache of {format_size(budget_bytes)} holds no request: one page and one state "
                f"take {format_size(cache.bytes_for(1))}. Raise --cache-memory."
            )
        # Takes the memory now, so that a shortage shows at start and not under load.
        for op in cache.take_ops():
            arena.apply(op)
    except BaseException:
        arena.close()
        raise
    scheduler = Scheduler(cache, limits)
    summary = [
        *reasons.lines(),
        f"weights: {format_size(decoder.weight_bytes)}",
        f"cache: {format_size(spec.kv_bytes_per_token)} of KV a token, "
        f"{format_size(spec.state_bytes)} a state",
        f"longest request: {scheduler.capacity.max_cached_len} tokens",
    ]
    info = EngineInfo(len(decoder.head), scheduler.capacity, summary)
    return Built(Engine(scheduler, executor, settings.depth), executor, info)


def _usable_ram_bytes() -> int:
    """Linux refuses even an untouched mapping that is as large as its RAM."""
    return int(psutil.virtual_memory().total * 0.9)


def _load(
    decoder: Decoder, checkpoint: Checkpoint, options: Options, device: torch.device, max_len: int
) -> None:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free_bytes = torch.cuda.mem_get_info(device)[0]
    else:
        free_bytes = _usable_ram_bytes()
    if decoder.weight_bytes > free_bytes:
        raise ConfigError(
            f"The weights take {format_size(decoder.weight_bytes)}, but the {device.type} device "
            f"has only {format_size(free_bytes)}."
        )
    if options.load_format == "dummy":
        decoder.allocate(device, max_len)
        loader.load_dummy_weights(decoder)
    else:
        found = loader.find_weights(decoder, family_of(checkpoint), checkpoint.weight_files())
        decoder.allocate(device, max_len)
        loader.load_weights(decoder, found)
