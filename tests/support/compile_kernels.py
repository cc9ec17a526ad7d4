"""Compiles every kernel for sm_90 at Qwen3.5-9B's shapes, with no GPU. Takes a dtype's name."""

import sys
import time
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from plait.kernels import gpu
from support.kernel_cases import Case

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


def main(dtype):
    case = Case(dtype, [70], [(3, 70, [10])])
    x = case.random(2, 4096)
    gpu.rms_norm(x, case.small(4096), 1e-6, x)
    gpu.silu_gate(x)
    gpu.gated_rms_norm(x.view(2, 32, 128), x.view(2, 32, 128), case.small(128), 1e-6)
    arguments, gate = case.attention(16, 4, 256, 64, True)
    gpu.paged_attention(gpu.rotate_and_store(*arguments), arguments[5], 0.1, gate, case.layout)
    gpu.causal_conv(*case.conv(8192))
    gpu.gated_delta_rule(*case.delta(16, 32, 128, 128))
    gpu.pick_tokens(case.random(1, 248320), case.small(1), case.small(1), case.small(1, 2).int())


if __name__ == "__main__":
    pretend_hopper()
    main(getattr(torch, sys.argv[1] if sys.argv[1:] else "bfloat16"))
