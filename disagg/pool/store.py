"""A rank's side of the pool: it carries out rank 0's orders, and keeps each request's block tables."""

import numpy as np
import torch

from disagg.pool import orders as o
from disagg.pool.mover import GpuMover, HostMover
from disagg.pool.pool import FreePages, Pages, Pool
from transceiver import Tables


class Store:
    def __init__(self, pool: Pool, host_budget: int) -> None:
        self.pool, device, words = pool, pool.data.device, pool.paging.page_bytes // 8
        self._host = FreePages(host_budget // pool.paging.page_bytes)
        self._host_data = torch.empty(self._host.capacity, words, dtype=torch.int64)
        if pool.data.is_cuda and self._host.capacity:
            # PyTorch's own pinned allocator would round the size up to a power of two.
            status = torch.cuda.cudart().cudaHostRegister(self._host_data.data_ptr(), self._host_data.nbytes, 0)
            torch.cuda.check_error(status)
        self._data = pool.data.view(torch.int64).view(-1, words)
        self.mover = GpuMover(device) if pool.data.is_cuda else HostMover()
        self._pages = [np.zeros((0, width), np.int32) for width in pool.paging.pages_per_block]
        """For each group, [number, page]: where each block or state lies, on the device or on the host."""
        self._tables: dict[str, list[Pages]] = {}
        self.copy(np.zeros(1, np.int32), np.zeros(1, np.int32))  # Loads the kernel.

    def tables(self, key: str) -> Tables:
        """They may run past the request's end, and entries for blocks that it does not hold mean nothing.

        A request of another replica has none.
        """
        return tuple(table.ravel() for table in self._tables.get(key, ()))

    def pages(self, group: int, number: int) -> Pages:
        return self._pages[group][number]

    def copy(self, pages: Pages, places: Pages) -> None:
        if len(pages):
            self.mover.copy(self._data, pages, self._data, places)

    def forget(self, key: str) -> None:
        self._tables.pop(key, None)

    def apply(self, order: o.Order) -> None:
        numbers = np.array(order.numbers)
        known = self._pages[order.group] = _at_least(self._pages[order.group], numbers.max() + 1)
        pages = known[numbers]
        match order.action:
            case o.TAKE:
                known[numbers] = self.pool.take(pages.size).reshape(pages.shape)
            case o.FREE | o.FORGET:
                (self.pool if order.action == o.FREE else self._host).give_back(pages.ravel())
            case o.OFFLOAD | o.RESTORE if pages.size:
                ends = [(self.pool, self._data), (self._host, self._host_data)]
                (old, source), (new, destination) = ends if order.action == o.OFFLOAD else reversed(ends)
                places = new.take(pages.size)
                self.mover.copy(source, pages.ravel(), destination, places)
                # Whoever writes these pages next waits for the mover first.
                old.give_back(pages.ravel())
                known[numbers] = places.reshape(pages.shape)
            case o.COPY:
                self.copy(pages[0], pages[1])
            case o.BIND:
                tables = self._tables.setdefault(order.key, [each[:0].copy() for each in self._pages])
                tables[order.group] = _at_least(tables[order.group], order.first + len(pages))
                tables[order.group][order.first : order.first + len(pages)] = pages


def _at_least(table: Pages, rows: int) -> Pages:
    return table if len(table) >= rows else np.pad(table, ((0, max(rows, 2 * len(table)) - len(table)), (0, 0)))
