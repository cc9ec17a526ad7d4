"""Runs steps of every kind once on a GPU, to compile each kernel and to measure their memory."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch

from plait.cache.ops import WriteBack
from plait.cache.spec import Ints
from plait.config.settings import Settings
from plait.models.vision import VisionTower
from plait.runtime.executor import LocalExecutor
from plait.scheduler.limits import Limits
from plait.scheduler.plan import Admission, Plan
from plait.scheduler.request import Sampling
from plait.scheduler.speculation import Speculation

# For what no warm-up shows: fragmentation in torch's allocator, and kernels loaded later.
_MARGIN_SHARE = 0.25
_MARGIN_BYTES = 512 << 20
_PAST_GRAPHS_TOKENS = 768
_IMAGE_SIDE = 32

_CUT = Sampling(temperature=1.0, top_k=100, top_p=0.5)
_EVERY_STAGE = replace(_CUT, min_p=0.1, repetition_penalty=2.0, logit_bias={0: 1.0}, logprobs=20)


def warm_up(executor: LocalExecutor, settings: Settings) -> int:
    """Returns the memory to leave free, beyond what torch now keeps for steps."""
    device, limits = executor.device, settings.limits
    torch.cuda.empty_cache()
    idle_bytes = torch.cuda.memory_reserved(device)
    executor.submit(_largest_plan(limits, 0, _EVERY_STAGE))()
    for sampling in (_CUT, replace(_CUT, top_k=20)):
        executor.submit(_plan(np.ones(limits.num_rows, np.int32), 0, sampling))()
    mixed = _largest_plan(limits, limits.num_rows // 2, Sampling())
    executor.submit(_at_the_far_end(mixed, limits))()
    # Without graphs: a step with prompt log-probabilities runs unpadded, at any of these sizes.
    graphs, executor.graphs = executor.graphs, None
    for plan in smaller_plans(limits):
        executor.submit(plan)()
    executor.graphs = graphs
    if pruning := limits.pruning_of(limits.max_seq_len):
        window = _at_the_far_end(_plan(np.array([pruning.window]), 0, Sampling()), limits)
        executor.submit(replace(window, pruned=[0]))()
    if speculation := settings.speculation:
        for plan in _plans_with_drafts(limits, speculation):
            executor.submit(plan)()
    executor.apply([WriteBack(0, 0, 0)])
    step_bytes = torch.cuda.memory_reserved(device) - idle_bytes
    tower = executor.decoder.vision
    image_bytes = _image_bytes(tower, step_bytes) if tower else 0
    return int(step_bytes * _MARGIN_SHARE) + _MARGIN_BYTES + image_bytes


@torch.inference_mode()
def _image_bytes(tower: VisionTower, step_bytes: int) -> int:
    """What the largest image needs beyond a step. Its memory is linear, and its time is not."""
    device, tokens = tower.positions.device, _IMAGE_SIDE**2
    patches = torch.zeros(tokens * tower.bytes_per_token, dtype=torch.uint8, device=device)
    torch.cuda.reset_peak_memory_stats(device)
    before = torch.cuda.memory_allocated(device)
    embeddings = tower(patches.view(-1, *tower.patch_shape), _IMAGE_SIDE, _IMAGE_SIDE)
    peak = (torch.cuda.max_memory_allocated(device) - before) * tower.max_tokens // tokens
    # One image may be waiting for its next chunk while another is encoded.
    return max(0, peak - step_bytes) + 2 * embeddings.nbytes * tower.max_tokens // tokens


def smaller_plans(limits: Limits) -> Iterator[Plan]:
    """A plan for each power of two of tokens, since matmuls choose their tiles by that.

    The output head gets one token from each row, so the number of rows varies likewise.
    """
    most = min(limits.max_batch_tokens, limits.num_rows * limits.max_seq_len)
    for power in reversed(range((most - 1).bit_length() + 1)):
        count = min(most, 1 << power)
        rows = min(count, limits.num_rows)
        yield _plan(np.diff(np.arange(rows + 1) * count // rows), 0, Sampling())


def _plans_with_drafts(limits: Limits, speculation: Speculation) -> Iterator[Plan]:
    """At each power of two of rows, alone and beside a prompt that no graph holds."""
    for width, most in speculation.max_rows(limits).items():
        for rows in {min(1 << power, most) for power in range(most.bit_length() + 1)}:
            counts = np.full(rows, width)
            yield _plan(counts, rows, _EVERY_STAGE, speculation.width)
            chunk = min(limits.max_batch_tokens - rows * width, limits.max_seq_len)
            counts[0] -= rows * width == speculation.max_tokens(limits)
            if chunk and rows < limits.num_rows and counts.sum() > rows:
                chunk = chunk if rows == most else min(chunk, _PAST_GRAPHS_TOKENS)
                yield _plan(np.append(counts, chunk), rows, Sampling(), speculation.width)


def _largest_plan(limits: Limits, num_decodes: int, sampling: Sampling) -> Plan:
    """A plan that uses every row and the whole token budget."""
    counts = np.ones(limits.num_rows, np.int32)
    share = (limits.max_batch_tokens - num_decodes) // (len(counts) - num_decodes)
    counts[num_decodes:] = min(share, limits.max_seq_len)
    return _plan(counts, num_decodes, sampling)


def _at_the_far_end(plan: Plan, limits: Limits) -> Plan:
    """Sparse attention takes memory in proportion to the longest context."""
    starts = plan.starts.copy()
    starts[-1] = limits.max_seq_len - plan.counts[-1]
    return replace(plan, starts=starts)


def _plan(counts: Ints, num_decodes: int, sampling: Sampling, width: int = 1) -> Plan:
    """A dummy plan, which reads and writes only slot 0."""
    rows = np.arange(len(counts), dtype=np.int32)
    zeros = np.zeros_like(rows)
    return replace(
        Plan.empty(),
        admissions=[Admission(row, sampling, zeros[:1], 1) for row in rows.tolist()],
        rows=rows,
        starts=zeros,
        counts=counts.astype(np.int32),
        num_decodes=num_decodes,
        tokens=np.zeros(counts[num_decodes:].sum(), np.int32),
        sources=zeros,
        targets=zeros,
        sampled=rows,
        next_tokens=zeros - 1,
        dropped=zeros,
        shifts=zeros,
        width=width,
    )
