"""Compiles every kernel for sm_90 at real models' shapes, with no GPU. Takes a dtype's name."""

import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.kernels import gpu
from plait.kernels.interface import Routing, Selection, Skipping
from support.kernel_cases import FP8, Case

HOPPER_SHARED_BYTES = 227 * 1024


def compile_only(kernel, grid):
    def launch(*args, **options):
        began = time.perf_counter()
        shared = kernel.run(*args, grid=grid, warmup=True, **options).metadata.shared
        print(f"{kernel.__name__}: {shared} bytes shared, {time.perf_counter() - began:.1f} s")
        assert shared <= HOPPER_SHARED_BYTES

    return launch


def pretend_hopper():
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_device=lambda: 0,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", 90, 32),
        )
    )
    triton.JITFunction.__getitem__ = compile_only


def attention(case):
    arguments, gate = case.attention(16, 4, 256, 64, True)
    gpu.paged_attention(gpu.rotate_and_store(*arguments), arguments[5], 0.1, gate, case.layout)
    arguments, latent_query = case.latent(128, 64, 512)
    query = gpu.rotate_and_store(*arguments)
    gpu.latent_attention(query, latent_query, arguments[5], 0.1, case.layout)


def sparse(case):
    arguments, gate = case.attention(16, 4, 256, 64, True)
    query, pages, tiles = gpu.rotate_and_store(*arguments), arguments[5], torch.zeros(2).long()
    for sparsity in (Skipping(1.0, 1.0, tiles), Selection(case.small(1, 4, 256), 2048, 4, 64)):
        gpu.paged_attention(query, pages, 0.1, gate, case.layout, sparsity)
    arguments, shares = case.index(64, 128, 64)
    chosen = gpu.choose_tokens(
        gpu.rotate_and_store(*arguments), shares, arguments[5][0], 8, case.layout
    )
    arguments, latent_query = case.latent(128, 64, 512)
    query = gpu.rotate_and_store(*arguments)
    gpu.latent_attention(query, latent_query, arguments[5], 0.1, case.layout, chosen)


def drafts(case):
    for kept in (None, torch.ones(1, dtype=torch.int32)):
        case.layout = replace(case.layout, width=4, kept=kept)
        gpu.causal_conv(*case.conv(8192))
        gpu.gated_delta_rule(*case.delta(16, 32, 128, 128))
        gpu.selective_scan(*case.scan(8, 64, 128, 64))


def main(dtype):
    case = Case(dtype, [70], [(3, 70, [10])])
    x = case.random(2, 4096)
    gpu.rms_norm(x, case.small(4096), 1e-6, x)
    gpu.silu_gate(x)
    gpu.linear(case.random(64, 256), case.random(4096, 256))
    gpu.gated_linear(case.random(2, 256), case.random(8192, 256))
    if dtype.itemsize == 2:
        gpu.long_gated.project_long(case.random(200, 256), case.random(512, 256))
    gpu.gated_rms_norm(x.view(2, 32, 128), x.view(2, 32, 128), case.small(128), 1e-6)
    attention(case)
    sparse(case)
    # Small pages take the general kernels, where the others take the hand-scheduled ones.
    sparse(Case(dtype, [70], [(3, 70, [])], page_size=32))
    drafts(Case(dtype, [70] * 4, []))
    attention(Case(dtype, [70], [(3, 70, [])], kv_dtype=FP8))
    gpu.causal_conv(*case.conv(8192))
    gpu.gated_delta_rule(*case.delta(16, 32, 128, 128))
    gpu.causal_conv(*case.conv(6144), case.small(6144))
    gpu.selective_scan(*case.scan(8, 64, 128, 64))
    gpu.selective_scan(*case.scan(2, 32, 256, 128))
    gpu.route(case.random(2, 512), None, Routing(10))
    gpu.route(case.small(2, 256), case.small(256), Routing(8, True, 2.5, 8, 4))
    for tokens in (2, 100, 200):
        gpu.expert_mlp(*case.experts(tokens, 4, 2, 2688, 1856, parts=1))
        gpu.expert_mlp(*case.experts(tokens, 4, 2, 2048, 512, parts=2))
        gpu.expert_mlp(*case.experts(tokens, 4, 2, 2048, 512, parts=2, fp8=True))
        gpu.fp8_linear(case.random(tokens, 1536), case.matrices(576, 1536, outputs_per_scale=1))
    gpu.pick_tokens(case.random(1, 248320), case.small(1), case.small(1), case.small(1, 2).int())


if __name__ == "__main__":
    pretend_hopper()
    main(getattr(torch, sys.argv[1] if sys.argv[1:] else "bfloat16"))
