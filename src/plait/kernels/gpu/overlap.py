"""Lets a kernel start while the one before it ends: Hopper's programmatic dependent launch.

A decode step is hundreds of kernels of a few microseconds, and memory idles between them. A kernel
that is launched `early()` must call `await_inputs` before it writes anything, and before it uses
anything written by the last kernel that was not launched early, or by one after that.
"""

import triton
import triton.language as tl  # noqa: F401 (the interpreter needs it here)
from triton.language import target_info
from triton.language.extra import cuda

from plait.kernels.gpu.device import COMPILED, current_gpu


def early() -> dict[str, bool]:
    return {"launch_pdl": current_gpu().arch >= 90}


# These two follow Triton's target and not `current_gpu`. Where a test pretends that a Hopper is an
# older GPU, they are then compiled in, and do nothing in a kernel that was not launched early.
@triton.jit
def let_next_start():
    if COMPILED and target_info.cuda_capability_geq(9):
        cuda.gdc_launch_dependents()


@triton.jit
def await_inputs():
    if COMPILED and target_info.cuda_capability_geq(9):
        cuda.gdc_wait()


@triton.jit
def begin_short():
    """The first line of a kernel that is too short to keep memory busy by itself."""
    let_next_start()
    await_inputs()
