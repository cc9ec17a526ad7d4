"""Whole engine steps, host work included, against floors measured in the same run."""

import statistics
import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from plait.bench import ceilings
from plait.bench.report import Report
from plait.bench.steady import Workload
from plait.build import build_engine
from plait.config.checkpoint import Checkpoint
from plait.config.options import Options
from plait.config.settings import resolve_device
from plait.errors import ConfigError, PlaitError
from plait.layers.indexed_attention import IndexedAttention
from plait.layers.moe import Moe
from plait.models.decoder import Decoder
from plait.runtime.gpu_needs import has_gpu
from plait.runtime.state_logs import state_passes
from plait.scheduler.request import Sampling

_WARM_STEPS, _HITS = 4, 9


def measure(
    model: str,
    options: Options,
    batch_sizes: list[int],
    context: int,
    steps: int,
    prefills: list[int],
    hits: Sequence[tuple[int, int]] = (),
) -> Report:
    """Each of `hits` is a count of cached tokens, and one of new tokens."""
    if options.speculate or options.sparse_attention:
        raise ConfigError(
            "The floor is that of plain, dense decoding. `plait bench speculation` measures drafts."
        )
    checkpoint = Checkpoint.open(model, options)
    device = torch.device(resolve_device(options, has_gpu(options))[0])
    # Before the cache takes the memory that this needs.
    bandwidth = ceilings.read_bytes_per_second(device)
    built = build_engine(checkpoint, options)
    decoder, workload = built.executor.decoder, Workload(built.engine, built.info.vocab_size)
    num_rows = built.engine.scheduler.limits.num_rows
    if max(batch_sizes) > num_rows:
        raise ConfigError(f"Only {num_rows} requests run at once: raise --max-batch-size.")
    return {
        "model": model,
        "device": ceilings.device_name(device),
        "dtype": str(decoder.embedding.dtype).removeprefix("torch."),
        "dummy_weights": options.load_format == "dummy",
        "read_gb_per_s": round(bandwidth / 1e9, 1),
        "decode": [_decode(workload, decoder, n, context, steps, bandwidth) for n in batch_sizes],
        "prefill": [_prefill(workload, decoder, length) for length in prefills],
    } | ({"hit": [_hit(workload, *counts) for counts in hits]} if hits else {})


def _decode(
    workload: Workload,
    decoder: Decoder,
    batch_size: int,
    context: int,
    steps: int,
    bandwidth: float,
) -> Report:
    lengths = workload.start_decoding(batch_size, context)
    workload.decode(batch_size, context, _WARM_STEPS)
    mixtures = [module for module in decoder.modules() if isinstance(module, Moe)]
    # This and the sums below are queued between steps, so they cover exactly `steps` of them.
    for mixture in mixtures:
        mixture.hits.zero_()
    began = time.perf_counter()
    workload.decode(batch_size, context, steps)
    seconds = (time.perf_counter() - began) / steps
    experts_hit = [int(mixture.hits.sum()) / steps for mixture in mixtures]
    workload.drain(abort=list(lengths))

    spec = workload.engine.scheduler.cache.spec
    mean_length = statistics.mean(lengths.values()) + _WARM_STEPS + steps / 2
    # Only a few rows of the embedding are read, unless it is also the output head.
    unread_bytes = 0.0 if decoder.own_head is None else decoder.embedding.nbytes
    unread_bytes += decoder.vision_bytes
    for mixture, count in zip(mixtures, experts_hit, strict=True):
        unread_bytes += (len(mixture.hits) - count) * mixture.expert_bytes
    state_bytes = state_passes(decoder) * spec.state_bytes
    cache_bytes = batch_size * (mean_length * spec.kv_bytes_per_token + state_bytes)
    for layer in decoder.modules():
        if isinstance(layer, IndexedAttention):
            cache_bytes -= batch_size * layer.unread_bytes(mean_length)
    floor_seconds = (decoder.weight_bytes - unread_bytes + cache_bytes) / bandwidth
    return {
        "batch_size": batch_size,
        "mean_context": round(mean_length),
        **({"experts_hit": round(statistics.mean(experts_hit), 1)} if mixtures else {}),
        "step_ms": round(seconds * 1e3, 3),
        "floor_ms": round(floor_seconds * 1e3, 5),
        "ratio": round(seconds / floor_seconds, 3),
        "tokens_per_s": round(batch_size / seconds),
    }


def _check_finite(workload: Workload, length: int) -> None:
    """A GPU multiplies NaN a quarter faster than real numbers, which would flatter the result."""
    workload.engine.scheduler.add(workload.request(length, 2, Sampling(logprobs=0)))
    while workload.engine.busy:
        progress = workload.engine.step()
        if progress and progress.logprobs and not np.isfinite(progress.logprobs.chosen).all():
            raise PlaitError("The model's output is not finite, so its timings mean nothing.")


def _prefill(workload: Workload, decoder: Decoder, length: int) -> Report:
    def first_token() -> None:
        workload.engine.scheduler.add(workload.request(length, max_tokens=1))
        workload.drain()

    seconds = ceilings.median_seconds(first_token, decoder.embedding.device)
    _check_finite(workload, length)
    matmul_seconds = ceilings.weight_matmul_seconds(decoder, length)
    return {
        "tokens": length,
        "prefill_ms": round(seconds * 1e3, 2),
        "matmuls_ms": round(matmul_seconds * 1e3, 2),
        "ratio": round(seconds / matmul_seconds, 3),
        "tokens_per_s": round(length / seconds),
    }


def _hit(workload: Workload, cached: int, new: int) -> Report:
    engine, first, times = workload.engine, workload.request(cached, 1), []
    engine.add(first)
    for _ in range(_WARM_STEPS + _HITS):
        workload.drain()
        request, before = workload.request(new, 1), engine.cache.totals.cached
        request = replace(request, prompt=np.concatenate([first.prompt, request.prompt]))
        began = time.perf_counter()
        engine.add(request)
        while not ((progress := engine.step()) and len(progress.tokens)):
            pass
        times.append(time.perf_counter() - began)
        if engine.cache.totals.cached - before < cached:
            raise ConfigError("--cached needs reuse on, and a cache that keeps that many tokens.")
    milliseconds = statistics.median(times[_WARM_STEPS:]) * 1e3
    return {"cached_tokens": cached, "new_tokens": new, "first_token_ms": round(milliseconds, 2)}
