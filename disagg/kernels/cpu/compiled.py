"""Kernels that numba compiles, whose work is shared among as many threads as PyTorch has."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numba
import numpy as np
import torch
from numpy.typing import NDArray

Floats = NDArray[np.float32]
Integers = NDArray[np.int32]

kernel = numba.njit(cache=True, nogil=True, fastmath={"reassoc", "contract"}, error_model="numpy")
"""Sums may be reordered, so that they use vector instructions. NaN and infinity keep their meaning."""

_LEAST_WORK = 1 << 19
"""Multiplications for each thread. Fewer take less time than waking it."""


def share(run: Callable[..., None], work: int, *arguments: object) -> None:
    """Call the kernel as `run(part, parts, *arguments)`, for every part."""
    parts = max(min(torch.get_num_threads(), work // _LEAST_WORK), 1)
    others = [_helpers().submit(run, part, parts, *arguments) for part in range(1, parts)]
    run(0, parts, *arguments)
    for other in others:
        other.result()


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(torch.get_num_threads(), "kernel")
