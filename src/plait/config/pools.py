"""Caps on the device's budget, and its split between states and pages."""

from typing import TYPE_CHECKING

from plait.cache import CacheSpec, Kind, Split
from plait.cache.memory import choose_chunk_bytes
from plait.config.options import Options
from plait.scheduler.limits import Limits

if TYPE_CHECKING:
    from plait.config.settings import Reasons

_MANAGERS = {"configured": "Cpp", "none": "Mixed"}
_SNAPSHOTS = {
    "auto": "where conversations are likely to resume",
    "configured": "only at the given interval and offsets",
    "none": "none are saved",
}


def capped_budget(
    options: Options,
    spec: CacheSpec,
    limits: Limits,
    budget_bytes: int,
    granularity_bytes: int,
    reasons: "Reasons",
) -> int:
    """The tightest of `budget_bytes`, `cache_limit` and what `cache_tokens` take."""
    caps = []
    if options.cache_limit:
        caps.append((options.cache_limit, f"capped by {_key(options, 'cache_limit')}"))
    if options.cache_tokens and spec.kv_bytes_per_token:
        pools = (
            spec.pages_for(options.cache_tokens) * spec.slot_bytes(Kind.PAGE),
            limits.num_rows * spec.slot_bytes(Kind.STATE),
        )
        # Each pool takes whole chunks, and the rounding may itself make chunks larger.
        chunk_bytes = choose_chunk_bytes(2 * sum(pools), granularity_bytes)
        why = f"capped by {_key(options, 'cache_tokens')}: KV of {options.cache_tokens} tokens"
        why += f", and {limits.num_rows} states" if spec.state_bytes else ""
        caps.append((sum(-(-size // chunk_bytes) for size in pools) * chunk_bytes, why))
    if caps and min(caps)[0] < budget_bytes:
        budget_bytes, _ = reasons.choices["cache_memory"] = min(caps)
    return budget_bytes


def resolve_split(
    options: Options, spec: CacheSpec, limits: Limits, domains: int, reasons: "Reasons"
) -> Split:
    if not spec.state_bytes:
        reasons.choices["pools"] = "KV only", "this model has no recurrent layer"
        return Split()
    _explain_snapshots(options, reasons)
    if not spec.kv_bytes_per_token:
        reasons.choices["pools"] = "states only", "this model has no attention layer"
        return Split()
    if options.elastic:
        why = "memory moves to the pool that needs it; this stands in for TensorRT-LLM's V2 manager"
        reasons.choices["pools"] = "elastic", why
    else:
        reasons.choices["pools"] = "fixed", _chosen_by(options, "elastic") or "as given"
    rows, share = limits.num_rows, options.state_share
    if not options.elastic and not options.saves_snapshots:
        share, why = 0, f"nothing is reused, so states get their floor of {rows} and KV the rest"
    elif share:
        why = f"from {_key(options, 'state_share')}"
    elif options.elastic and not options.avg_seq_len:
        return Split()
    else:
        length = min(options.avg_seq_len or limits.max_seq_len // 2, limits.max_seq_len)
        interval = options.snapshot_interval if options.saves_snapshots else None
        states = (1 + (length // interval if interval else 0)) * spec.slot_bytes(Kind.STATE)
        share = states / (states + spec.pages_for(length) * spec.slot_bytes(Kind.PAGE))
        why = f"solved for requests of {length} tokens"
        why += "" if options.avg_seq_len else ", half of max_seq_len"
    if options.elastic:
        reasons.choices["state_share"] = round(share, 4), f"{why}; only at the start"
        return Split(share)
    why += f"; at least {rows} states" if share else ""
    reasons.choices["state_share"] = round(share, 4), why
    return Split(share, -(-rows // domains), elastic=False)


def _explain_snapshots(options: Options, reasons: "Reasons") -> None:
    if not options.prefix_cache:
        return
    why = filter(None, (_SNAPSHOTS[options.snapshots], _chosen_by(options, "snapshots")))
    reasons.choices["snapshots"] = options.snapshots, "; ".join(why)
    if not options.saves_snapshots:
        lack = "none are saved" if options.snapshots == "none" else "no interval is given"
        reasons.choices["prefix_cache"] = False, f"reuse needs snapshots, and {lack}"


def _chosen_by(options: Options, option: str) -> str | None:
    keys, manager = options.origins.keys_of(option), _MANAGERS.get(options.snapshots)
    if not keys:
        return None
    return f"TensorRT-LLM's {manager} manager, from {keys[0]}" if manager else f"from {keys[0]}"


def _key(options: Options, option: str) -> str:
    return next(iter(options.origins.keys_of(option)), option)
