"""Compiles loops with Numba, for steps so small that calling torch costs more than the work.

Like Triton's kernels, the loops check no bounds.
"""

import logging
import multiprocessing
import os
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

logger = logging.getLogger("plait")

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
_team = threading.local() if _start_threads() == "omp" else None


def _leave_team() -> None:
    """Numba ends a forked child that uses its parent's threads."""
    global _team
    _team = None


os.register_at_fork(after_in_child=_leave_team)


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
        except Exception as error:  # A damaged cache file can raise anything.
            afresh = jit()(loop)
            logger.warning(
                "Every start will compile %s again, as Numba's cache cannot be used (%r). "
                "Set NUMBA_CACHE_DIR to an empty folder.",
                loop.__name__,
                error,
            )
            return afresh

    return compile_loop


def is_small(x: Tensor) -> bool:
    return x.dtype == torch.float32 and x.shape[0] <= _MAX_TOKENS


def threads_ready() -> bool:
    """Ask before each threaded loop, and do without it if this is false."""
    if _team is None:
        return False
    # Numba keeps a count for each calling thread, and is slow to set it.
    if getattr(_team, "size", None) != (size := torch.get_num_threads()):
        numba.set_num_threads(min(size, numba.config.NUMBA_NUM_THREADS))
        _team.size = size
    return True
