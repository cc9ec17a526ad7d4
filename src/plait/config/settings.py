"""Resolves options once, by pure functions that record why each choice was made."""

import mmap
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import psutil

from plait.cache import CacheManager, CacheSpec, Domains, Policy
from plait.cache.lease import Pruning
from plait.cache.memory import choose_chunk_bytes
from plait.config.checkpoint import Checkpoint
from plait.config.features import RocketSettings
from plait.config.options import Options
from plait.config.origins import Note
from plait.config.parallel import Parallel
from plait.config.pools import resolve_split
from plait.config.reasons import Reasons
from plait.errors import CheckpointError, ConfigError
from plait.scheduler.limits import Limits
from plait.scheduler.speculation import MAX_MATCH, Speculation, repeat_earlier_text
from plait.sizes import format_size

_DTYPES = ("float32", "bfloat16", "float16")
_CPU_SHARE_OF_RAM = 1 / 8
_CPU_MAX_DEFAULT_BYTES = 8 << 30
_MAX_DEFAULT_DISK_BYTES = 100 << 30
# A part-filled page should waste only a sliver of the budget.
_MIN_PAGES = 256
# A new request waits for two steps in flight and then has its own, all in a quarter of a second.
_STEP_SECONDS = 0.075
# First guesses at what drafts add to a step, as a share of it. An MTP draft reads one layer and the
# output head. The engine then times its own steps.
_CHECKING_COST, _MTP_DRAFT_COST = 0.05, 0.06
_GPU_TOKEN_COST, _CPU_TOKEN_COST = 1 / 400, 1 / 32
# A copy must match this many tokens to be a better guess than an MTP head's.
_MATCH_BESIDE_HEAD = 8


@dataclass(frozen=True)
class Precision:
    """What must be known to build the model."""

    device: str
    dtype: str
    state_dtype: str
    kv_dtype: str


@dataclass(frozen=True)
class Topology:
    domains: int = 1
    bound: bool = False
    """They are the device's own, each with memory of its own."""
    forced_batch: int | None = None


@dataclass(frozen=True)
class Settings:
    """What must be known to run it."""

    limits: Limits
    page_size: int
    depth: int
    cuda_graphs: bool
    speculation: Speculation | None
    topology: Topology
    parallel: Parallel
    collectives: str


def resolve_device(options: Options, has_gpu: bool) -> tuple[str, str]:
    if options.device == "cuda" and not has_gpu:
        raise ConfigError("--device cuda was given, but torch finds no usable GPU.")
    if options.device != "auto":
        return options.device, "as given"
    return ("cuda", "a GPU was found") if has_gpu else ("cpu", "no GPU was found")


def resolve_precision(
    options: Options, checkpoint: Checkpoint, has_gpu: bool, reasons: Reasons
) -> Precision:
    device = reasons.choose("device", None, *resolve_device(options, has_gpu))
    dtype = "float32", "the fastest exact type on a CPU"
    if device == "cuda" and options.dtype == "auto":
        dtype = _stored_dtype(checkpoint, "dtype", "torch_dtype") or ("bfloat16", "the default")
    state = "float32", "the default"
    if options.state_dtype == "auto":
        state = _stored_dtype(checkpoint, "mamba_ssm_dtype", "mamba_ssm_cache_dtype") or state
    model_dtype: str = reasons.choose("dtype", options.dtype, *dtype)
    kv_dtype = "float8_e4m3fn" if options.kv_dtype == "fp8" else None
    return Precision(
        device,
        model_dtype,
        reasons.choose("state_dtype", options.state_dtype, *state),
        reasons.choose("kv_dtype", kv_dtype, model_dtype, "the model's dtype"),
    )


def resolve_settings(
    options: Options,
    device: str,
    model_max_len: int,
    kv_bytes_per_token: int,
    own_domains: int | None,
    parallel: Parallel,
    reasons: Reasons,
) -> Settings:
    """`own_domains` are the device's, or None if it is not there to be asked."""
    gpu, usual = device == "cuda", f"the default on {device}"
    rocket = RocketSettings.of(options)
    length = options.max_seq_len
    if length and length > model_max_len and options.origins.clamps_length:
        why = f"{length} is lowered to the model's limit of {model_max_len}"
        reasons.notes.append(Note("max_seq_len", why, "is adjusted"))
        length = None
    limits = Limits(
        reasons.choose("max_batch_size", options.max_batch_size, 256 if gpu else 64, usual),
        reasons.choose("max_batch_tokens", options.max_batch_tokens, 8192 if gpu else 1024, usual),
        reasons.choose("max_seq_len", length, model_max_len, "the model's limit"),
        Pruning(rocket.prompt_budget, rocket.window_size) if rocket else None,
        parallel.pp,
        options.max_wait,
        _STEP_SECONDS,
    )
    if not 2 <= limits.max_seq_len <= model_max_len:
        raise ConfigError(
            f"--max-seq-len is {limits.max_seq_len}, but this model takes 2 to {model_max_len}."
        )
    page = 64, "the default"
    while (
        options.cache_memory
        and page[0] > 16
        and page[0] * kv_bytes_per_token * _MIN_PAGES > options.cache_memory
    ):
        page = page[0] // 2, "small, to suit the budget"
    page_size: int = reasons.choose("page_size", options.page_size, *page)
    turned_off = None if options.prefix_cache else False
    reasons.choose("prefix_cache", turned_off, True, "reuse is on unless turned off")
    eviction = {"value": "by expected tokens saved per byte", "lru": "least recently used first"}
    reasons.choices["policy"] = options.policy, f"evicts {eviction[options.policy]}"
    overlap = reasons.choose("overlap", options.overlap, gpu, usual)
    speculation = _resolve_speculation(options, gpu, reasons)
    topology, graphs = _resolve_topology(options, own_domains, reasons), gpu and options.cuda_graphs
    collectives = _resolve_collectives(options, parallel, gpu, reasons)
    if graphs and collectives == "gloo" and parallel.tp * parallel.dp > 1:
        graphs = reasons.choose("cuda_graphs", None, False, "a graph cannot hold gloo's calls")
    depth = parallel.pp + overlap
    return Settings(limits, page_size, depth, graphs, speculation, topology, parallel, collectives)


def _resolve_collectives(options: Options, parallel: Parallel, gpu: bool, reasons: Reasons) -> str:
    if len(parallel.places) == 1:
        return "none"
    if options.collectives == "nccl" and not gpu:
        raise ConfigError("--collectives nccl needs GPUs.")
    why = f"tp {parallel.tp} x pp {parallel.pp} x dp {parallel.dp}"
    reasons.choices["ranks"] = len(parallel.places), why
    if parallel.pp > 1:
        why = "as given" if options.pp_partition else "as even as they can be"
        reasons.choices["pp_partition"] = ",".join(map(str, parallel.partition)), why
    usual = ("nccl", "the default on GPUs") if gpu else ("gloo", "the default on CPUs")
    return reasons.choose("collectives", options.collectives, *usual)


def _resolve_topology(options: Options, own: int | None, reasons: Reasons) -> Topology:
    if options.domains is None:
        if options.fork_batch:
            raise ConfigError("--fork-batch needs --domains.")
        return Topology()
    count = (own or 1) if options.domains == "auto" else options.domains
    bound = count == own and count > 1
    if bound:
        why = "the device's own, with memory and multiprocessors bound to each"
    elif options.domains == "auto":
        why = "the device has no more" if own else "a GPU is asked only when it runs"
    else:
        why = "as given; not the device's own, so its memory is not bound to them"
    reasons.choices["domains"] = count, why
    return Topology(count, bound, options.fork_batch)


def _resolve_speculation(options: Options, gpu: bool, reasons: Reasons) -> Speculation | None:
    if not options.speculate:
        return None
    reasons.choices["speculate"] = options.speculate, "as given"
    most = reasons.choose("draft_tokens", options.draft_tokens, 3, "fewer when they do not pay")
    token_cost = _GPU_TOKEN_COST if gpu else _CPU_TOKEN_COST
    if options.speculate == "ngram":
        longest = reasons.choose("ngram_size", options.ngram_size, MAX_MATCH, "the default")
        find = partial(repeat_earlier_text, longest=longest)
        return Speculation(most, find, False, _CHECKING_COST, token_cost)
    find = partial(repeat_earlier_text, longest=_MATCH_BESIDE_HEAD, shortest=_MATCH_BESIDE_HEAD)
    return Speculation(most, find, True, _CHECKING_COST + most * _MTP_DRAFT_COST, token_cost)


def resolve_budget(options: Options, device: str, free_bytes: int, reasons: Reasons) -> int:
    """`free_bytes` is what the cache could have: on a GPU, less the measured reserve."""
    default, room = (free_bytes, "what the GPU has free, less a measured reserve"), ""
    if device == "cuda" and options.gpu_fraction:
        room = f" within {options.gpu_fraction:g} of its memory"
        default = free_bytes, f"what the GPU has free{room}, less a measured reserve"
        if not free_bytes:
            key = next(iter(options.origins.keys_of("gpu_fraction")), "--gpu-fraction")
            raise ConfigError(f"The GPU has no room for a cache{room}. Raise {key}.")
    if device == "cpu":
        share = min(int(free_bytes * _CPU_SHARE_OF_RAM), _CPU_MAX_DEFAULT_BYTES)
        default = share, "about a ninth of RAM, at most 8 GiB"
    elif options.cache_fraction:
        share = int(free_bytes * options.cache_fraction)
        default = share, f"{options.cache_fraction:g} of {default[1]}"
    budget_bytes = options.cache_memory or default[0]
    why = "as given" if options.cache_memory else default[1]
    reasons.choices["cache_memory"] = budget_bytes, why
    if budget_bytes > free_bytes:
        raise ConfigError(
            f"--cache-memory is {format_size(budget_bytes)}, but the {device} device has only "
            f"{format_size(free_bytes)} to give{room}."
        )
    return budget_bytes


def resolve_lower_budgets(
    options: Options, host_room_bytes: int, disk_room_bytes: int, reasons: Reasons
) -> tuple[int, int | None]:
    """The host's budget, and the disk's if there is a disk tier."""
    if options.disk_cache_size and not options.disk_cache:
        raise ConfigError("--disk-cache-size needs --disk-cache DIR.")
    if not options.prefix_cache and (options.host_cache or options.disk_cache):
        raise ConfigError("--host-cache and --disk-cache do nothing with --no-prefix-cache.")
    host_bytes = reasons.choose("host_cache", options.host_cache, 0, "off unless asked for")
    if host_bytes > host_room_bytes:
        raise ConfigError(
            f"--host-cache is {format_size(host_bytes)}, but only "
            f"{format_size(host_room_bytes)} of RAM is available."
        )
    if not options.disk_cache:
        return host_bytes, None
    if (options.disk_cache_size or 0) > disk_room_bytes:
        raise ConfigError(
            f"--disk-cache-size is {format_size(options.disk_cache_size or 0)}, but "
            f"{options.disk_cache} has room for only {format_size(disk_room_bytes)}."
        )
    default = min(disk_room_bytes // 2, _MAX_DEFAULT_DISK_BYTES)
    why = "half of what is free, at most 100 GiB"
    return host_bytes, reasons.choose("disk_cache_size", options.disk_cache_size, default, why)


def make_cache(
    options: Options,
    spec: CacheSpec,
    budget_bytes: int,
    granularity_bytes: int,
    host_bytes: int = 0,
    disk_bytes: int | None = None,
    *,
    domains: Domains,
    limits: Limits,
    reasons: Reasons,
    ranks: Sequence[CacheSpec] = (),
) -> CacheManager:
    split = resolve_split(options, spec, limits, domains.count, reasons)
    reuse = options.saves_snapshots if spec.state_bytes else options.prefix_cache
    policy = Policy(
        options.policy,
        options.snapshot_interval,
        options.snapshot_offsets,
        configured_only=options.snapshots == "configured",
    )
    cache = CacheManager(
        spec,
        budget_bytes,
        choose_chunk_bytes(budget_bytes // domains.count, granularity_bytes),
        reuse=reuse,
        policy=policy,
        host_bytes=host_bytes if reuse else 0,
        disk_bytes=disk_bytes,
        domains=domains,
        split=split,
        ranks=ranks,
    )
    if not split.elastic and cache.bytes_for(1) > budget_bytes:
        raise ConfigError(
            f"A cache of {format_size(budget_bytes)} leaves no page beside a fixed pool of at "
            f"least {limits.num_rows} states, one for each request: that takes "
            f"{format_size(cache.bytes_for(1))}. Raise --cache-memory, lower --max-batch-size, "
            "or give --elastic."
        )
    if cache.bytes_for(1) > budget_bytes:
        each = f" in each of {domains.count} domains" if domains.count > 1 else ""
        raise ConfigError(
            f"A cache of {format_size(budget_bytes)} holds no request: one page and one state"
            f"{each} take {format_size(cache.bytes_for(1))}. Raise --cache-memory."
        )
    return cache


def usual_granularity_bytes(device: str) -> int:
    """For sizing without the device. A running engine asks the driver."""
    return 2 << 20 if device == "cuda" else mmap.PAGESIZE


def usable_ram_bytes() -> int:
    """Linux refuses even an untouched mapping that is as large as its RAM."""
    return int(psutil.virtual_memory().total * 0.9)


def _stored_dtype(checkpoint: Checkpoint, *keys: str) -> tuple[str, str] | None:
    dtype = checkpoint.setting(*keys)
    if dtype in (None, "auto"):
        return None
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise CheckpointError(
            f"config.json sets {keys[0]} to {dtype!r}. Supported: {', '.join(_DTYPES)}."
        )
    return dtype, "from config.json"
