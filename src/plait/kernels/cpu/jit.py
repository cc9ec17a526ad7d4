"""Compiles loops with Numba, for steps so small that calling torch costs more than the work.

Like Triton's kernels, the loops check no bounds.
"""

import multiprocessing
import threading
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Floats = NDArray[np.float32]
Loop = Callable[..., None]

_MAX_TOKENS = 64


def _start_threads() -> str:
    """Numba's start would settle two of the program's own settings, so they are put back."""
    method, threads = multiprocessing.get_start_method(allow_none=True), torch.get_num_threads()
    numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]
    numba.get_num_threads()
    multiprocessing.set_start_method(method, force=True)
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)
    return numba.threading_layer()


# With OpenMP, the loops run on torch's own threads. Any other pool would fight those for cores.
_SHARES_THREADS = _start_threads() == "omp"


def compiled(*types: str, threaded: bool = False) -> Callable[[Loop], Loop]:
    """Compiles at once, so that no request waits for it. `threaded` shares out a `prange`."""
    jit: Any = partial(
        numba.njit,
        f"void({', '.join(types)})",
        # Sums may be reordered, but NaN must spread as it does in torch.
        fastmath={"reassoc", "contract"},
        error_model="numpy",
        nogil=True,
        parallel=threaded,
    )

    def compile_loop(loop: Loop) -> Loop:
        try:
            return jit(cache=True)(loop)
        except (RuntimeError, OSError):  # It has nowhere to keep the result.
            return jit()(loop)

    return compile_loop


def is_small(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.shape[0] <= _MAX_TOKENS


def threads_ready() -> bool:
    """Ask before each threaded loop, and do without it if this is false."""
    if _SHARES_THREADS:
        _use_threads(torch.get_num_threads(), threading.get_ident())
    return _SHARES_THREADS


@lru_cache(maxsize=1)
def _use_threads(count: int, _caller: int) -> None:
    """Numba keeps a count for each calling thread."""
    numba.set_num_threads(min(count, numba.config.NUMBA_NUM_THREADS))
