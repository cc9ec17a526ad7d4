"""A kernel that only reads, to measure the memory's ceiling."""

import triton
import triton.language as tl
from torch import Tensor

_BLOCK, _BLOCKS_EACH = 4096, 16


@triton.jit
def _sum_blocks(data, sums, BLOCK: tl.constexpr, BLOCKS_EACH: tl.constexpr):
    first = data + tl.program_id(0).to(tl.int64) * BLOCK * BLOCKS_EACH + tl.arange(0, BLOCK)
    total = tl.load(first)
    for block in range(1, BLOCKS_EACH):
        total += tl.load(first + block * BLOCK)
    tl.store(sums + tl.program_id(0), tl.sum(total))


def read_all(data: Tensor) -> Tensor:
    programs, rest = divmod(data.numel(), _BLOCK * _BLOCKS_EACH)
    assert not rest
    sums = data.new_empty(programs)
    _sum_blocks[(programs,)](data, sums, _BLOCK, _BLOCKS_EACH, num_warps=8)
    return sums
