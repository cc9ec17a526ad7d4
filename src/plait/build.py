"""Puts an engine together, from a model and options. Only this module knows all of its parts."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial

import torch

from plait.cache.domains import Domains
from plait.cache.ops import Discard, Record
from plait.config.checkpoint import Checkpoint
from plait.config.launch import Launch
from plait.config.options import Options
from plait.config.origins import log_notes
from plait.config.parallel import count_ranks
from plait.config.pools import capped_budget
from plait.config.settings import resolve_budget, resolve_lower_budgets
from plait.config.sizing import sizing, sizing_lines
from plait.engine.engine import Engine, Executor
from plait.engine.masks import TokenMasks
from plait.engine.messages import Card, EngineInfo, Failure
from plait.engine.peers.layouts import encode_layout
from plait.engine.peers.orders import BetweenSteps, OrderService
from plait.engine.peers.protocol import VERSION, listen, peer_settings
from plait.engine.ranks import messages
from plait.engine.ranks.executor import Groups
from plait.engine.ranks.processes import RankProcesses
from plait.engine.replicas import Replicas
from plait.errors import ConfigError
from plait.runtime.design import Design, design_engine
from plait.runtime.executor import LocalExecutor
from plait.runtime.loading import DeviceInfo, start_executor
from plait.runtime.peers.setup import attach, identity_of
from plait.runtime.torchrun import accept_ranks, open_store
from plait.runtime.unified_memory import beside_host_tier
from plait.scheduler.scheduler import Scheduler
from plait.text.tokenizer import Tokenizer
from plait.text.vocabulary import LoadVocabulary, vocabulary_loader


@dataclass(frozen=True)
class Built:
    engine: Engine
    executor: LocalExecutor
    info: EngineInfo


@dataclass(frozen=True)
class Started:
    engine: Engine | Replicas
    info: EngineInfo
    design: Design
    peer_addresses: list[tuple[str, int]]
    """Of each rank of a prefill worker."""


def start_engine(
    checkpoint: Checkpoint,
    options: Options,
    on_failure: Callable[[Failure], None] | None = None,
    *,
    vocabulary: LoadVocabulary | None = None,
    for_batches: bool = False,
) -> Started:
    """With any number of ranks. A thread calls `on_failure` if one dies.

    `for_batches` is for a caller that waits for all its requests at once, and so needs no policy.
    """
    vocabulary = vocabulary or _own_vocabulary(checkpoint)
    if count_ranks(options) == 1:
        return _start_here(checkpoint, options, vocabulary, for_batches)
    launch = Launch.of(options)
    accept = partial(accept_ranks, launch, open_store(schedules=True)) if launch else None
    processes = RankProcesses(checkpoint.name, options, accept)
    # Already now, or a death just after the start's last question would go unnoticed.
    processes.on_failure = on_failure or processes.on_failure
    try:
        return _start_ranks(processes, checkpoint, options, vocabulary, for_batches)
    except BaseException:
        processes.close()
        raise


def take_orders(started: Started, options: Options, between_steps: BetweenSteps) -> Card:
    """Has a prefill worker listen for decode workers. Returns where it does."""
    ranks = list(enumerate(started.design.ranks))
    layouts = [
        encode_layout([(number, rank.spec) for number, rank in ranks if rank.place.group == group])
        for group in range(options.dp)
    ]
    service = OrderService(started.engine, started.info, layouts, between_steps)
    port = listen(options.host, peer_settings(options, started.info.identity), service.serve)
    return Card(VERSION, port, started.peer_addresses)


def build_engine(checkpoint: Checkpoint, options: Options) -> Built:
    """For a benchmark, which reaches into the executor."""
    if count_ranks(options) > 1:
        raise ConfigError(
            "This measures one device. For several, use `plait bench serve` or `bench layers`."
        )
    started = start_engine(checkpoint, options)
    assert isinstance(started.engine, Engine) and isinstance(started.engine.executor, LocalExecutor)
    return Built(started.engine, started.engine.executor, started.info)


def _own_vocabulary(checkpoint: Checkpoint) -> LoadVocabulary:
    """The tokenizer is read only if a request needs it."""
    return cache(lambda size: vocabulary_loader(checkpoint, Tokenizer(checkpoint.folder))(size))


def _start_here(
    checkpoint: Checkpoint, options: Options, vocabulary: LoadVocabulary, for_batches: bool
) -> Started:
    """What config.json or the options rule out is refused before weights load."""
    design = design_engine(checkpoint, options)
    device_info, identity = DeviceInfo.here(design), identity_of(checkpoint, options, design)
    domains = design.domains(device_info.total_bytes, device_info.granularity_bytes)
    with ExitStack() as on_failure:
        executor = start_executor(checkpoint, options, design, device_info, domains)
        on_failure.callback(executor.close)
        records = executor.transfers.disk.scan() if executor.transfers.disk else []
        port = attach(
            executor.transfers, options, peer_settings(options, identity), 1, options.host
        )
        common = vocabulary, options, design, domains, device_info.granularity_bytes
        (engine,), info = _start_caches([executor], [[records]], *common, for_batches)
        on_failure.pop_all()
    return Started(engine, replace(info, identity=identity), design, [("", port)])


def _start_ranks(
    processes: RankProcesses,
    checkpoint: Checkpoint,
    options: Options,
    vocabulary: LoadVocabulary,
    for_batches: bool,
) -> Started:
    design = design_engine(checkpoint, options)
    groups = Groups(processes, design.settings.parallel, design.shares_experts)
    # While the ranks are still importing.
    identity, _ = identity_of(checkpoint, options, design), design.ranks
    found = [future.result() for future in processes.devices]
    unit = max(one.granularity_bytes for one in found)
    domains = design.domains(max(one.total_bytes for one in found), unit)
    loaded = processes.ask(
        list(range(processes.size)), messages.Load(domains, identity), messages.Loaded
    )
    records = [[loaded[rank].records for rank in one.ranks] for one in groups.executors]
    common = vocabulary, options, design, domains, unit
    engines, info = _start_caches(groups.executors, records, *common, for_batches)
    addresses = [one.peer_address for one in loaded]
    return Started(Replicas(engines, groups), replace(info, identity=identity), design, addresses)


def _start_caches(
    executors: Sequence[Executor],
    records: list[list[list[Record]]],
    vocabulary: LoadVocabulary,
    options: Options,
    design: Design,
    domains: Domains,
    unit: int,
    for_batches: bool = False,
) -> tuple[list[Engine], EngineInfo]:
    """`records` are what each rank of each executor found on disk."""
    settings, reasons, limits = design.settings, design.reasons, design.settings.limits
    if for_batches:
        limits = replace(limits, max_wait=0, step_seconds=math.inf)
    log_notes(reasons.notes)
    device, host, disk = (
        min(executor.max_budget_bytes(tier) for executor in executors)
        for tier in ("device", "host", "disk")
    )
    kind = design.precision.device
    device = beside_host_tier(torch.device(kind), device, options.host_cache or 0, reasons)
    budget_bytes = resolve_budget(options, kind, device, reasons)
    budget_bytes = capped_budget(options, design.widest, limits, budget_bytes, unit, reasons)
    lower = resolve_lower_budgets(options, host, disk, reasons)
    vocab_size, engines = design.decoder.vocab_size, []
    for executor, found in zip(executors, records, strict=True):
        manager = design.make_cache(options, budget_bytes, unit, *lower, domains)
        if options.disk_cache:
            manager.restore(_on_every_rank(found, executor))
        # Takes the memory now, so that a shortage shows at start and not under load.
        executor.apply(manager.take_ops())
        executor.settle()
        scheduler = Scheduler(manager, limits, settings.speculation)
        masks = TokenMasks(partial(vocabulary, vocab_size), vocab_size)
        engines.append(
            Engine(scheduler, executor, settings.depth, masks, has_one_client=for_batches)
        )
    summary = sizing_lines(sizing(engines[0].cache, limits, design.sizes, reasons))
    rows = limits.num_rows * len(engines)
    on_cpu = design.precision.device == "cpu"
    info = EngineInfo(vocab_size, rows, engines[0].capacity(), summary, on_cpu)
    patch_bytes = design.decoder.vision.bytes_per_token if design.decoder.vision else 0
    return engines, replace(
        info, why_no_images=design.why_no_images, patch_bytes_per_token=patch_bytes
    )


def _on_every_rank(found: list[list[Record]], executor: Executor) -> list[Record]:
    """The others are deleted."""

    def keys(records: list[Record]) -> set[int]:
        return {key for record in records for key in (record.key, *record.pages.tolist())}

    common = set.intersection(*({record.key for record in own} for own in found))
    whole = [record for record in found[0] if record.key in common]
    if partial := set().union(*map(keys, found)) - keys(whole):
        executor.apply([Discard("disk", sorted(partial))])
    return whole
