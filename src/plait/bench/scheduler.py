"""CPU time of the scheduler and the cache in a decode step, with no model behind them."""

import time

from plait.bench.report import Report
from plait.bench.steady import Workload
from plait.cache import CacheArray, CacheManager, CacheSpec, Kind
from plait.engine.engine import Engine
from plait.scheduler.limits import Limits
from plait.scheduler.scheduler import Scheduler
from plait.sim.executor import NullExecutor

_CHUNK_BYTES = 64 << 20
# The sizes of Qwen3.5-9B's cache.
_SPEC = CacheSpec(
    (
        CacheArray("kv", Kind.PAGE, (8, 2, 4, 256), "bfloat16"),
        CacheArray("recurrent", Kind.STATE, (24, 32, 128, 128), "float32"),
        CacheArray("conv", Kind.STATE, (24, 3, 8192), "bfloat16"),
    )
)


def measure(batch_sizes: list[int], context: int, steps: int) -> Report:
    return {"context": context, "decode": [_run(size, context, steps) for size in batch_sizes]}


def _run(batch_size: int, context: int, steps: int) -> Report:
    # Early requests decode while later ones prefill. The budget holds little more than the
    # requests themselves, so that growing means evicting snapshots and moving chunks.
    length = context + steps + batch_size * context // 4096 + 2 * _SPEC.page_size
    each_bytes = length * _SPEC.kv_bytes_per_token + _SPEC.state_bytes
    cache = CacheManager(_SPEC, batch_size * each_bytes + 4 * _CHUNK_BYTES, _CHUNK_BYTES)
    limits = Limits(batch_size, 8192 + batch_size, length)
    workload = Workload(Engine(Scheduler(cache, limits), NullExecutor(), depth=2), 2**17)
    workload.start_decoding(batch_size, context)
    began = time.process_time()
    workload.decode(batch_size, context, steps)
    cpu_ms = (time.process_time() - began) / steps * 1e3
    return {"batch_size": batch_size, "steps": steps, "cpu_ms_per_step": round(cpu_ms, 4)}
