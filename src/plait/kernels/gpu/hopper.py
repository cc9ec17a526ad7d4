"""What the hand-scheduled kernels share. They are written in Gluon, Triton's lower level."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

SHARED = gl.constexpr(gl.NVMMASharedLayout(128, 16))

# Triton 3.7 renamed it.
barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.constexpr_function
def by_rows(dtype, num_warps, row_bytes=128):
    """Each thread has 16 bytes of a row at a time, and a warp has `row_bytes` of it."""
    each, across = 128 // dtype.primitive_bitwidth, row_bytes // 16
    return gl.BlockedLayout([1, each], [32 // across, across], [num_warps, 1], [1, 0])


@gluon.jit
def start_copy(tile, first_row, count: gl.tensor, STRIDE: gl.constexpr):
    """Rows from `count` on are not read, and become zero."""
    # With any other width, a warp's writes would meet in the same banks.
    layout: gl.constexpr = by_rows(tile.dtype, gl.num_warps(), tile.layout.swizzle_byte_width)
    rows = gl.arange(0, tile.shape[0], gl.SliceLayout(1, layout))[:, None]
    columns = gl.arange(0, tile.shape[1], gl.SliceLayout(0, layout))[None, :]
    cells = first_row + (rows * STRIDE + columns)
    async_copy.async_copy_global_to_shared(tile, cells, rows < count)
