"""Turns launches into compilations for a GPU that is not there, and checks that each would fit."""

import time
from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import triton
from triton._C.libtriton import ir, nvidia, passes
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend, get_ptx_version_from_options

from plait.kernels.gpu.device import as_gpu
from support.hazards import overwritten_operands

TENSOR_MEMORY_COLUMNS = 512


class _Allocated(Exception):
    """Ends a compilation once it is known how much memory the kernel takes."""


def _allocate(backend, module, metadata, options, capability):
    """The first passes of Triton's `make_llir`. All that follows them takes most of the time."""
    manager = ir.pass_manager(module.context)
    passes.ttgpuir.add_combine_tensor_select_and_if(manager)
    passes.ttgpuir.add_allocate_warp_groups(manager)
    passes.convert.add_scf_to_cf(manager)
    passes.gluon.add_inliner(manager)
    version = get_ptx_version_from_options(options, capability)
    nvidia.passes.ttgpuir.add_allocate_shared_memory_nv(manager, capability, version)
    nvidia.passes.ttnvgpuir.add_allocate_tensor_memory(manager)
    manager.run(module, "allocate")
    raise _Allocated(*map(module.get_int_attr, ("ttg.shared", "ttg.tensor_memory_size")))


def sizes_only():
    """Within it, a kernel is compiled only as far as its memory is laid out."""
    return patch.object(CUDABackend, "make_llir", _allocate)


def _memory_of(kernel, grid, args, options):
    """Bytes of shared memory, and columns of tensor memory."""
    try:
        made = kernel.run(*args, grid=grid, warmup=True, **options)
    except _Allocated as allocated:
        return allocated.args
    if made.metadata.target.arch == 90:
        assert not overwritten_operands(made.asm["cubin"]), f"{kernel.__name__} races with itself"
    return made.metadata.shared, made.metadata.tmem_size


@contextmanager
def compiling_for(gpu):
    """Prints a line for each launch. At the end, fails if `gpu` would refuse to load any."""
    too_large = []

    def launcher(kernel, grid):
        def launch(*args, **options):
            began = time.perf_counter()
            shared_bytes, columns = _memory_of(kernel, grid, args, options)
            name = f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.__name__}"
            line = f"{name}: {shared_bytes} bytes shared, {columns} columns of tensor memory"
            print(f"{line}, {time.perf_counter() - began:.1f} s", flush=True)
            if shared_bytes > gpu.shared_bytes or columns > TENSOR_MEMORY_COLUMNS:
                too_large.append(line)

        return launch

    triton.runtime.driver.set_active(
        SimpleNamespace(
            # Triton keeps what it has compiled by device.
            get_current_device=lambda: gpu.arch,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: GPUTarget("cuda", gpu.arch, 32),
        )
    )
    with as_gpu(gpu), patch.object(triton.JITFunction, "__getitem__", launcher):
        yield
    assert not too_large, "\n".join([f"Too large for {gpu}:", *too_large])
