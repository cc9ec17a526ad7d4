"""Compiles kernels at real models' shapes for a GPU that is not there, and checks that they fit.

Run it as `python -m support.compile_kernels sm_89 kernels shapes`, with `tests` on the path.
"""

import itertools
import sys
from contextlib import nullcontext

import torch

from plait.cache import CacheArray, Kind
from plait.kernels import gpu
from plait.kernels.gpu.device import current_gpu
from plait.kernels.interface import Selection, Skipping
from plait.runtime.domain_streams import AttentionShape
from support import qwen4_cases
from support.compile_products import products
from support.compiling import compiling_for, sizes_only
from support.gpus import GPUS
from support.kernel_cases import FP8, Case

# Heads, KV heads, their size, how much of it is rotated, and whether they have norms and a gate.
ATTENTION = {
    "Qwen3.5-9B": (16, 4, 256, 64, True),
    "Qwen3.5-27B": (24, 4, 256, 64, True),
    "Qwen3.5-35B-A3B": (16, 2, 256, 64, True),
    "Nemotron-3-Nano": (32, 2, 128, 0, False),
    "Nemotron-3-Ultra": (64, 2, 128, 0, False),
    "Granite-4.0-H-Tiny": (12, 4, 128, 0, False),
    "Falcon-H1-3B": (10, 2, 128, 128, False),
    "SmolLM2-135M": (9, 3, 64, 64, False),
}
# Key heads or groups, heads, and the sizes of a key and of a value.
DELTA = {"Qwen3.5-9B": (16, 32, 128, 128), "Qwen3.5-27B": (16, 48, 128, 128)}
# Heads, and the sizes of a key and of a value.
KIMI_LINEAR = 32, 128, 128
MAMBA = {
    "Nemotron-3-Nano": (8, 64, 128, 64),
    "Nemotron-3-Nano-4B": (8, 96, 128, 80),
    "Granite-4.0-H-Tiny": (1, 48, 128, 64),
    "Falcon-H1-3B": (1, 32, 256, 128),
}
WIDEST = ATTENTION["Qwen3.5-27B"]


def step(dtype=torch.bfloat16, **how):
    return Case(dtype, [70], [(3, 70, [10])], **how)


def with_drafts(shape, count=1, dtype=torch.bfloat16, **how):
    heads, kv_heads, size, *_ = shape
    array = CacheArray("keys", Kind.PAGE, (kv_heads, size), "bfloat16")
    run = AttentionShape.of(heads, array, array, False, 16).longest_run
    return Case(dtype, [70] * count, [], widths=[4] * count, longest_run=run, **how)


def precisions():
    """Arguments of `step`: the usual ones first."""
    return [{}, dict(dtype=torch.float32), *[dict(kv_dtype=FP8)] * current_gpu().has_fp8]


def attention(case, shape, sparse=False):
    (query, *_, pages, layout), gate = case.attention(*shape)
    kinds = [None]
    if sparse:
        probes = case.small(layout.num_decodes, *shape[1:3])
        kinds += [Skipping(1.0, 1.0, torch.zeros(2).long()), Selection(probes, 2048, 4, 64)]
    for sparsity in kinds:
        gpu.paged_attention(query.contiguous(), pages, 0.1, gate, layout, sparsity)


def large_batches(shape, **how):
    """Three and four programs share a multiprocessor, and each has a shorter pipeline."""
    for programs in (3, 4):
        count = programs * current_gpu().processors // shape[1]
        attention(Case(**dict(dtype=torch.bfloat16) | how, decodes=[1] * count, prefills=[]), shape)
    attention(with_drafts(shape, count, **how), shape)


def latent(case, heads=128, indexed=False):
    """DeepSeek-V3, and V3.2 with its indexer."""
    lists = [None]
    if indexed:
        (query, *_, pages, layout), shares = case.index(64, 128, 64)
        lists.append(gpu.choose_tokens(query, shares, pages.keys, 16, layout))
    (query, *_, pages, layout), latent_query = case.latent(heads, 64, 512)
    for chosen in lists:
        gpu.latent_attention(query.contiguous(), latent_query, pages, 0.1, layout, chosen)


def recurrent(case, delta, mamba):
    for shape in delta:
        gpu.gated_delta_rule(*case.delta(*shape))
    for shape in mamba:
        gpu.selective_scan(*case.scan(*shape))


def streams_and_ngrams(case):
    """Qwen3.8-Flash-Next."""
    norming, mixing = qwen4_cases.streams(case, 4, 2560, 320)
    gpu.norm_streams(*norming)
    gpu.mix_streams(*mixing)
    gpu.embed_ngrams(*qwen4_cases.ngrams(case, 3, 8, 160, fp8=True))
    gpu.gate_ngrams(*qwen4_cases.ngram_gates(case, 4, 2560))


def indexed_attention(case, heads=4, size=128):
    """Qwen3.8-Flash-Next."""
    *_, index, layout = arguments = qwen4_cases.index(case, heads, size, 64, 4)
    chosen = gpu.choose_groups(gpu.index_groups(*arguments), index, 512, layout)
    (query, *_, pages, _), gate = case.attention(24, 2, 256, 64, True)
    gpu.attend_to_groups(query.contiguous(), pages, 0.1, gate, layout, chosen, 4)


def kernels():
    """Each kernel but the products, down to machine code."""
    case, drafts = step(), with_drafts(WIDEST)
    gpu.rotate_and_store(*case.attention(*WIDEST)[0])
    attention(case, WIDEST, sparse=True)
    latent(case, indexed=True)
    if current_gpu().has_fp8:
        narrow = step(kv_dtype=FP8)
        gpu.rotate_and_store(*narrow.attention(*WIDEST)[0])
        attention(narrow, WIDEST)
    gpu.causal_conv(*case.conv(6144), case.small(6144))
    recurrent(case, [DELTA["Qwen3.5-27B"]], [MAMBA["Nemotron-3-Nano"]])
    gpu.channel_delta_rule(*case.channel_delta(*KIMI_LINEAR))
    gpu.channel_delta_rule(*drafts.channel_delta(*KIMI_LINEAR))
    gpu.causal_conv(*(conv := drafts.conv(8192)))
    slot, offsets = conv[2][1].flatten(), torch.zeros(1).long()
    gpu.write_back_inputs(slot, offsets, conv[3][None], drafts.layout.rows, 0, 9, 3)
    recurrent(drafts, [DELTA["Qwen3.5-27B"]], [MAMBA["Nemotron-3-Nano"]])
    recurrent(Case(torch.bfloat16, [1] * 64, []), [DELTA["Qwen3.5-27B"]], [MAMBA["Falcon-H1-3B"]])
    *_, states, log, layout = drafts.delta(*DELTA["Qwen3.5-27B"])
    gpu.open_logs(layout.rows, layout.rows, layout.rows, 8, layout)
    logs = log._make(one[None] for one in log)
    gpu.write_back(states[1].flatten(), offsets, logs, layout.rows, 0, 9)
    attention(drafts, WIDEST)
    # These take the same paths on every GPU, so machine code for two of them is enough.
    with nullcontext() if current_gpu().arch in (80, 90) else sizes_only():
        streams_and_ngrams(drafts)
        gpu.mix_streams(*qwen4_cases.streams(Case(torch.bfloat16, [1] * 70, []), 4, 2560, 320)[1])
        indexed_attention(drafts)
    rows, scores = torch.zeros(1, dtype=torch.int32), case.random(1, 248320)
    for temperatures in (None, case.small(1)):
        gpu.raise_floors(scores, case.small(1), rows, case.small(1), temperatures)
    gpu.pick_tokens(case.random(1, 248320), case.small(1), case.small(1), case.small(1, 2).int())


@sizes_only()
def shapes():
    """One model of each head size, and the largest shapes at each precision and page size."""
    for name in ("Nemotron-3-Ultra", "SmolLM2-135M"):
        attention(step(), ATTENTION[name])
        attention(with_drafts(ATTENTION[name]), ATTENTION[name])
    large_batches(WIDEST)
    for how in precisions()[1:]:
        attention(step(**how), WIDEST, sparse=True)
        attention(with_drafts(WIDEST, **how), WIDEST)
        latent(step(**how))
    for page_size in (32, 16):
        attention(step(page_size=page_size), WIDEST)
    recurrent(step(), [], [MAMBA["Falcon-H1-3B"]])
    recurrent(step(torch.float32), [DELTA["Qwen3.5-27B"]], [MAMBA["Falcon-H1-3B"]])
    gpu.channel_delta_rule(*step(torch.float32).channel_delta(*KIMI_LINEAR))


@sizes_only()
def every_shape():
    """Every model at every precision and page size. It takes too long for the tests."""
    for how, page_size in itertools.product(precisions(), (64, 32, 16)):
        case = step(page_size=page_size, **how)
        for shape in ATTENTION.values():
            attention(case, shape, sparse=True)
        large_batches(WIDEST, page_size=page_size, **how)
        for heads in (128, 32, 16):
            latent(case, heads, indexed=True)
        for index in ((4, 128), (16, 256)):
            indexed_attention(case, *index)
        streams_and_ngrams(case)
    for dtype in (torch.bfloat16, torch.float32):
        recurrent(step(dtype), DELTA.values(), MAMBA.values())
        gpu.channel_delta_rule(*step(dtype).channel_delta(*KIMI_LINEAR))


GROUPS = {group.__name__: group for group in (kernels, products, shapes, every_shape)}

if __name__ == "__main__":
    with compiling_for(GPUS[sys.argv[1]]):
        for name in sys.argv[2:]:
            GROUPS[name]()
