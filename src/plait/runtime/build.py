"""From a model and options to a running engine."""

from contextlib import ExitStack
from dataclasses import dataclass

import torch

from plait.cache.domains import Domains
from plait.config.checkpoint import Checkpoint
from plait.config.features import RocketSettings, skip_factors
from plait.config.options import Options
from plait.config.origins import log_notes
from plait.config.pools import capped_budget
from plait.config.settings import (
    make_cache,
    resolve_budget,
    resolve_lower_budgets,
    usable_ram_bytes,
)
from plait.config.sizing import sizing, sizing_lines
from plait.engine.engine import Engine
from plait.engine.guides import Guides
from plait.engine.messages import EngineInfo
from plait.errors import ConfigError
from plait.frontend.tokenizer import Tokenizer
from plait.frontend.vocabulary import load_vocabulary
from plait.kernels import kernels_for
from plait.kernels.interface import Skipping
from plait.layers.sparse import Rocket, SkipSoftmax
from plait.models import loader
from plait.models.registry import family_of
from plait.runtime.arena import Arena, granularity_bytes
from plait.runtime.design import Design, design_engine
from plait.runtime.executor import LocalExecutor
from plait.runtime.stores.disk import DiskFolder, DiskStore
from plait.runtime.stores.fingerprint import fingerprint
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
    design = design_engine(checkpoint, options)
    with ExitStack() as on_failure:
        folder = DiskFolder(options.disk_cache) if options.disk_cache else None
        if folder:
            on_failure.callback(folder.close)
        executor = _start_executor(checkpoint, options, design)
        on_failure.callback(executor.close)
        if folder:
            name = fingerprint(checkpoint, design.spec, design.precision, options)
            executor.mover.disk = DiskStore(folder, design.spec, name)
        built = _start_cache(executor, options, design, checkpoint)
        on_failure.pop_all()
    return built


def _start_executor(checkpoint: Checkpoint, options: Options, design: Design) -> LocalExecutor:
    decoder, limits = design.decoder, design.settings.limits
    device, free_bytes = torch.device("cpu"), usable_ram_bytes()
    total_bytes = free_bytes
    if design.precision.device == "cuda":
        device = torch.device("cuda", torch.cuda.current_device())
        torch.cuda.empty_cache()
        free_bytes, total_bytes = torch.cuda.mem_get_info(device)
    if decoder.weight_bytes > free_bytes:
        raise ConfigError(
            f"The weights take {format_size(decoder.weight_bytes)}, but the {device.type} device "
            f"has only {format_size(free_bytes)}."
        )
    if options.load_format == "dummy":
        decoder.allocate(device, limits.max_seq_len)
        loader.load_dummy_weights(decoder)
    else:
        found = loader.find_weights(decoder, family_of(checkpoint), checkpoint.weight_files())
        decoder.allocate(device, limits.max_seq_len)
        loader.load_weights(decoder, found)
    topology = design.settings.topology
    unit = granularity_bytes(device, topology.bound)
    domains = Domains.over(design.spec, topology.domains, total_bytes, unit)
    arena = Arena(design.spec, device, total_bytes, domains, topology.bound)
    try:
        return LocalExecutor(
            decoder, kernels_for(device), arena, design.settings, _sparse(options, device)
        )
    except BaseException:
        arena.close()
        raise


def _sparse(options: Options, device: torch.device) -> SkipSoftmax | Rocket | None:
    if rocket := RocketSettings.of(options):
        return Rocket(rocket)
    if options.sparse_attention != "skip_softmax":
        return None
    tiles = torch.zeros(2, dtype=torch.int64, device=device)
    return SkipSoftmax(Skipping(*skip_factors(options), tiles))


def _start_cache(
    executor: LocalExecutor, options: Options, design: Design, checkpoint: Checkpoint
) -> Built:
    settings, reasons, arena = design.settings, design.reasons, executor.arena
    log_notes(reasons.notes)
    if settings.cuda_graphs:
        executor.capture_graphs()
    if executor.device.type == "cuda":
        executor.reserve_bytes = warm_up(executor, settings)
    room = executor.max_budget_bytes
    budget_bytes = resolve_budget(options, executor.device.type, room("device"), reasons)
    unit, limits = arena.chunk_bytes, settings.limits
    budget_bytes = capped_budget(options, design.spec, limits, budget_bytes, unit, reasons)
    lower = resolve_lower_budgets(options, room("host"), room("disk"), reasons)
    cache = make_cache(
        options,
        design.spec,
        budget_bytes,
        unit,
        *lower,
        arena.domains,
        limits=limits,
        reasons=reasons,
    )
    arena.chunk_bytes = cache.memory.chunk_bytes
    if executor.mover.disk:
        cache.restore(executor.mover.disk.scan())
    # Takes the memory now, so that a shortage shows at start and not under load.
    executor.apply(cache.take_ops())
    executor.settle()
    scheduler = Scheduler(cache, settings.limits, settings.speculation)
    summary = sizing_lines(sizing(cache, settings.limits, design.decoder.weight_bytes, reasons))
    info = EngineInfo(
        len(design.decoder.head), settings.limits.num_rows, scheduler.capacity, summary
    )
    guides = Guides(
        lambda: load_vocabulary(checkpoint, Tokenizer(checkpoint.folder), info.vocab_size)
    )
    return Built(Engine(scheduler, executor, settings.depth, guides), executor, info)
