"""Runs the largest steps once on a GPU, to compile every kernel and to measure their memory."""

from dataclasses import replace

import numpy as np
import torch

from plait.runtime.executor import LocalExecutor
from plait.scheduler.plan import Admission, Plan
from plait.scheduler.request import Sampling
from plait.scheduler.scheduler import Limits

# For what no warm-up shows: fragmentation in torch's allocator, and kernels loaded later.
_MARGIN_SHARE = 0.25
_MARGIN_BYTES = 512 << 20

_EVERY_STAGE = Sampling(
    temperature=1.0, top_p=0.5, min_p=0.1, presence_penalty=1.0, logit_bias={0: 1.0}, logprobs=20
)


def warm_up(executor: LocalExecutor, limits: Limits) -> int:
    """Returns the memory to leave free, beyond what torch now keeps for steps."""
    device, num_rows = executor.device, limits.num_rows
    torch.cuda.empty_cache()
    idle_bytes = torch.cuda.memory_reserved(device)
    for sampling in (_EVERY_STAGE, replace(Sampling(), temperature=1.0, top_k=20, top_p=0.5)):
        executor.submit(_largest_plan(limits, 0, sampling))()
    executor.submit(_largest_plan(limits, num_rows // 2, Sampling()))()
    step_bytes = torch.cuda.memory_reserved(device) - idle_bytes
    return int(step_bytes * _MARGIN_SHARE) + _MARGIN_BYTES


def _largest_plan(limits: Limits, num_decodes: int, sampling: Sampling) -> Plan:
    """Every row and the whole token budget. It touches only the sinks."""
    rows = np.arange(limits.num_rows, dtype=np.int32)
    counts = np.ones_like(rows)
    share = (limits.max_batch_tokens - num_decodes) // (len(rows) - num_decodes)
    counts[num_decodes:] = min(share, limits.max_seq_len)
    tokens = np.zeros(counts[num_decodes:].sum(), np.int32)
    return replace(
        Plan.empty(),
        admissions=[Admission(row, sampling, tokens[:1], 1) for row in rows.tolist()],
        rows=rows,
        starts=np.zeros_like(rows),
        counts=counts,
        num_decodes=num_decodes,
        tokens=tokens,
        sources=np.zeros_like(rows),
        targets=np.zeros_like(rows),
        sampled=rows,
    )
