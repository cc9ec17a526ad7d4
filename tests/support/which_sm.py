"""A kernel that records where it ran."""

import triton
import triton.language as tl


@triton.jit
def which_sm(out):
    own = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    tl.store(out + tl.program_id(0), own)
