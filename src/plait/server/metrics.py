"""Prometheus metrics. No label holds text from a request."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from plait.cache.ops import TierName

# From 1 ms to 1,000 s.
_BUCKETS = [
    round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 1.5, 2.5, 4, 6.5)
]


def seconds_histogram(name: str, about: str, registry: CollectorRegistry) -> Histogram:
    return Histogram(f"plait_{name}_seconds", about, buckets=[*_BUCKETS, 1000], registry=registry)


class Metrics:
    def __init__(self) -> None:
        self._registry = CollectorRegistry()
        seconds = partial(seconds_histogram, registry=self._registry)
        self.first_token = seconds("first_token", "From a request's arrival to its first token")
        self.inter_token = seconds("inter_token", "Between two tokens of one reply")
        self.duration = seconds("request", "From arrival to the end, for those that generated")
        self.requests = Counter(
            "plait_requests",
            "POST requests; 499 means that the client left",
            ["route", "status"],
            registry=self._registry,
        )

    def render(self, stats: dict[str, Any] | None) -> bytes:
        """`stats` is the engine's, or None if it is dead."""
        return generate_latest(self._registry) + generate_latest(_EngineFigures(stats))


@dataclass(frozen=True)
class _EngineFigures:
    stats: dict[str, Any] | None

    def collect(self) -> Iterator[Metric]:
        stats = self.stats
        yield GaugeMetricFamily("plait_engine_up", "1 while the engine runs", stats is not None)
        if stats is None:
            return
        for name in ("running", "waiting"):
            count = stats[f"{name}_requests"]
            yield GaugeMetricFamily(f"plait_{name}_requests", f"Replies that are {name}", count)
        prompt = stats["prompt_tokens"]
        for name, about, count in (
            ("prompt_tokens", "Tokens of the prompts that have started", sum(prompt.values())),
            ("generated_tokens", "Tokens sampled", stats["generated_tokens"]),
            ("draft_tokens", "Drafts checked", stats["draft_tokens"]),
            ("accepted_draft_tokens", "Drafts accepted", stats["accepted_draft_tokens"]),
            ("preemptions", "Requests paused for lack of memory", stats["preemptions"]),
        ):
            yield CounterMetricFamily(f"plait_{name}", about, count)
        hits = CounterMetricFamily("plait_cached_tokens", "Prompt tokens reused", labels=["tier"])
        misses = CounterMetricFamily(
            "plait_missed_tokens", "Prompt tokens computed", labels=["reason"]
        )
        for name, count in prompt.items():
            (hits if name in get_args(TierName) else misses).add_metric([name], count)
        yield from (hits, misses)
        yield from _memory(stats["tiers"])


def _memory(tiers: dict[str, dict[str, int]]) -> Iterator[Metric]:
    used = GaugeMetricFamily("plait_cache_used_bytes", "Bytes in use", labels=["tier", "kind"])
    for tier, own in tiers.items():
        for kind in ("kv", "state"):
            used.add_metric([tier, kind], own[f"{kind}_bytes"])
    yield used
    for name, about in (
        ("budget_bytes", "The tier's size"),
        ("active_bytes", "Bytes that running requests hold"),
        ("snapshots", "Places at which a prompt can resume"),
    ):
        family = GaugeMetricFamily(f"plait_cache_{name}", about, labels=["tier"])
        for tier, own in tiers.items():
            family.add_metric([tier], own[name])
        yield family
