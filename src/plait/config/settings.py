"""Resolves options once, by pure functions that record why each choice was made."""

from dataclasses import dataclass, field
from typing import TypeVar

from plait.config.checkpoint import Checkpoint
from plait.config.options import Options
from plait.errors import CheckpointError, ConfigError
from plait.scheduler.scheduler import Limits
from plait.sizes import format_size

T = TypeVar("T")

_DTYPES = ("float32", "bfloat16", "float16")
_CPU_SHARE_OF_RAM = 1 / 8
_CPU_MAX_DEFAULT_BYTES = 8 << 30
# A part-filled page should waste only a sliver of the budget.
_MIN_PAGES = 256


@dataclass(frozen=True)
class Reasons:
    """Each resolved choice, as (value, why)."""

    choices: dict[str, tuple[object, str]] = field(default_factory=dict)

    def choose(self, name: str, given: T | None, default: T, why: str) -> T:
        chosen, why = (default, why) if given in (None, "auto") else (given, "as given")
        assert chosen is not None
        self.choices[name] = chosen, why
        return chosen

    def lines(self) -> list[str]:
        return [f"{name}: {value} ({why})" for name, (value, why) in self.choices.items()]


@dataclass(frozen=True)
class Precision:
    """What must be known to build the model."""

    device: str
    dtype: str
    state_dtype: str
    kv_dtype: str


@dataclass(frozen=True)
class Settings:
    """What must be known to run it."""

    limits: Limits
    page_size: int
    depth: int
    cuda_graphs: bool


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
    options: Options, device: str, model_max_len: int, kv_bytes_per_token: int, reasons: Reasons
) -> Settings:
    gpu, usual = device == "cuda", f"the default on {device}"
    limits = Limits(
        reasons.choose("max_batch_size", options.max_batch_size, 256 if gpu else 64, usual),
        reasons.choose("max_batch_tokens", options.max_batch_tokens, 8192 if gpu else 1024, usual),
        reasons.choose("max_seq_len", options.max_seq_len, model_max_len, "the model's limit"),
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
    overlap = reasons.choose("overlap", options.overlap, gpu, usual)
    return Settings(limits, page_size, 2 if overlap else 1, gpu and options.cuda_graphs)


def resolve_budget(options: Options, device: str, free_bytes: int, reasons: Reasons) -> int:
    """`free_bytes` is what the cache could have: on a GPU, less the measured reserve."""
    default = free_bytes, "what the GPU has free, less a measured reserve"
    if device == "cpu":
        share = min(int(free_bytes * _CPU_SHARE_OF_RAM), _CPU_MAX_DEFAULT_BYTES)
        default = share, "about a ninth of RAM, at most 8 GiB"
    budget_bytes = options.cache_memory or default[0]
    why = "as given" if options.cache_memory else default[1]
    reasons.choices["cache_memory"] = format_size(budget_bytes), why
    if budget_bytes > free_bytes:
        raise ConfigError(
            f"--cache-memory is {format_size(budget_bytes)}, but the {device} device has only "
            f"{format_size(free_bytes)} to give."
        )
    return budget_bytes


def _stored_dtype(checkpoint: Checkpoint, *keys: str) -> tuple[str, str] | None:
    dtype = checkpoint.setting(*keys)
    if dtype in (None, "auto"):
        return None
    if not isinstance(dtype, str) or dtype not in _DTYPES:
        raise CheckpointError(
            f"config.json sets {keys[0]} to {dtype!r}. Supported: {', '.join(_DTYPES)}."
        )
    return dtype, "from config.json"
