"""Matrix products inside kernels."""

import triton
import triton.language as tl
from triton.language import target_info

from plait.kernels.gpu.device import COMPILED

_WAIT_FOR_DOTS = tl.constexpr("wgmma.wait_group.sync.aligned 0;")


def padded(size: int) -> int:
    """The smallest block that holds `size` and that `tl.dot` accepts."""
    return max(16, triton.next_power_of_2(size))


@triton.jit
def dot(left, right, total=None):
    """Triton rounds float32 operands to 10 bits by default, which would make float32 inexact."""
    return tl.dot(left, right, total, input_precision="ieee")


@triton.jit
def finish_dots():
    """Ends a turn of a loop whose `dot` takes its left operand from registers.

    On Hopper, Triton would let that `dot` run on into the next turn, and may meanwhile reuse the
    registers (triton-lang/triton#9433).
    """
    if COMPILED and target_info.cuda_capability_geq(9) and not target_info.cuda_capability_geq(10):
        tl.inline_asm_elementwise(_WAIT_FOR_DOTS, "=r", [], tl.int32, False, 1)


@triton.jit
def in_bands(tile, down, ACROSS: tl.constexpr):
    """The row and column of a tile. They go down a band before across, so its tokens stay in L2."""
    BAND: tl.constexpr = 16
    top, within = tile // (BAND * ACROSS) * BAND, tile % (BAND * ACROSS)
    height = tl.minimum(down - top, BAND)
    return top + within % height, within // height
