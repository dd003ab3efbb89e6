"""Copies whole pages within the pool, and between it and the host, in order and off the model's path."""

from concurrent.futures import Future, ThreadPoolExecutor

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.pool.pool import Pages


class HostMover:
    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "pool-mover")
        self._pending: list[Future[None]] = []

    def copy(self, source: Tensor, pages: Pages, destination: Tensor, places: Pages) -> None:
        """Both tensors are [page, word]."""
        self._pending.append(self._thread.submit(_copy, source.numpy(), pages, destination.numpy(), places))

    def wait(self) -> None:
        """What the caller does from now on comes after every copy so far."""
        while self._pending:
            self._pending.pop().result()


@numba.njit(cache=True, nogil=True)
def _copy(source: NDArray[np.int64], pages: Pages, destination: NDArray[np.int64], places: Pages) -> None:
    for index in range(len(pages)):
        origin, target = source[pages[index]], destination[places[index]]
        for word in range(len(origin)):
            target[word] = origin[word]


class GpuMover:
    """One launch for each copy, on a stream of its own. The kernel reaches pinned host memory directly."""

    def __init__(self, device: torch.device) -> None:
        from disagg.pool.page_kernel import copy_pages  # Triton comes only with CUDA builds of PyTorch.

        self._kernel, self._stream, self._pending = copy_pages, torch.cuda.Stream(device), False

    def copy(self, source: Tensor, pages: Pages, destination: Tensor, places: Pages) -> None:
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            pairs = torch.from_numpy(np.stack((pages, places), 1)).pin_memory()
            self._kernel(source, destination, pairs.to(self._stream.device, non_blocking=True))
        self._pending = True

    def wait(self) -> None:
        if self._pending:
            torch.cuda.current_stream().wait_stream(self._stream)
            self._pending = False
