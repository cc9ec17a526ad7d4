"""How long steps and copies would take, from a model's sizes and a card's rates."""

from dataclasses import dataclass
from typing import NamedTuple

from plait.cache.spec import CacheSpec

# These shares of a card's peak rates fit the times in docs/benchmarks.md, on an H200.
_BANDWIDTH_SHARE = 0.85
_MATMUL_SHARE, _FP8_SPEEDUP = 0.62, 1.5
_EXPERT_SHARE = 0.3
_LAYER_SECONDS = 12e-6


@dataclass(frozen=True)
class Card:
    """Peak rates, as on a data sheet."""

    memory_gb_per_s: float
    tflops: float
    """Of dense 16-bit products."""
    has_fp8: bool = True
    host_gb_per_s: float = 25.0
    disk_gb_per_s: float = 3.0


CARDS = {
    "A100": Card(2039, 312, has_fp8=False, host_gb_per_s=18),
    "L40S": Card(864, 362, host_gb_per_s=18),
    "RTX4090": Card(1008, 165, host_gb_per_s=18),
    "RTX5090": Card(1792, 210, host_gb_per_s=37),
    "H100": Card(3350, 989, host_gb_per_s=37),
    "H200": Card(4800, 989, host_gb_per_s=37),
    "B200": Card(8000, 2250, host_gb_per_s=37),
}


class Work(NamedTuple):
    """What a model does in a step, on one of its ranks."""

    spec: CacheSpec
    layers: int
    dense_bytes: float
    expert_bytes: float
    expert_share: float
    """Of all experts: those that one token takes."""
    flops: float
    """For each token, outside the experts and attention."""
    expert_flops: float
    attention_flops: float
    """For each token and each one that it attends to."""
    in_fp8: bool
    state_passes: float = 2
    """How often a decode reads or writes its state, on average."""


@dataclass(frozen=True)
class Rates:
    work: Work
    card: Card

    def step_seconds(self, rows: int, tokens: int, context: float, pairs: float) -> float:
        """`context` sums the rows' lengths, and `pairs` what each token of a prompt attends to."""
        work, spec = self.work, self.work.spec
        bandwidth = self.card.memory_gb_per_s * 1e9 * _BANDWIDTH_SHARE
        flops = self.card.tflops * 1e12 * _MATMUL_SHARE
        weights = work.dense_bytes + work.expert_bytes * (1 - (1 - work.expert_share) ** tokens)
        products = tokens * (work.flops + work.expert_flops / _EXPERT_SHARE) / flops
        if work.in_fp8 and self.card.has_fp8:
            products /= _FP8_SPEEDUP
        cache = context * spec.kv_bytes_per_token + rows * work.state_passes * spec.state_bytes
        mixing = cache / bandwidth + pairs * work.attention_flops / flops
        return work.layers * _LAYER_SECONDS + max(weights / bandwidth, products) + mixing

    def copy_seconds(self, tier: str, num_pages: int, num_states: int) -> float:
        spec, card = self.work.spec, self.card
        num_bytes = (
            num_pages * spec.page_size * spec.kv_bytes_per_token + num_states * spec.state_bytes
        )
        return num_bytes / 1e9 / (card.disk_gb_per_s if tier == "disk" else card.host_gb_per_s)
