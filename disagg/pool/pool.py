"""A stretch of pages, and which of them are free."""

from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from disagg.errors import DisaggError
from disagg.pool.pages import Paging
from disagg.pool.views import Views
from transceiver import Memory, Tables, zeros

Pages = NDArray[np.int32]


class FreePages:
    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._stack = np.arange(capacity, dtype=np.int32)[::-1].copy()

    def take(self, count: int) -> Pages:
        """They hold whatever their last owner left."""
        if count > self.free:
            raise DisaggError(f"the pool has {self.free} free pages, and {count} are needed")
        self.free -= count
        return self._stack[self.free : self.free + count][::-1].copy()

    def give_back(self, pages: Pages) -> None:
        self._stack[self.free : self.free + len(pages)] = pages[::-1]
        self.free += len(pages)


class Pool(FreePages):
    """A rank's memory on its device, in a form that the transceiver and other processes can reach."""

    def __init__(self, paging: Paging, budget: int, device: torch.device) -> None:
        super().__init__(max(1, budget // paging.page_bytes))
        self.paging = paging
        self.data = zeros([self.capacity * paging.page_bytes], torch.uint8, device)
        self.memory = Memory(paging.shard, [self.data], paging.regions(self.capacity))

    @cached_property
    def views(self) -> Views:
        return Views(self.paging, self.data)

    def reserve(self, tokens: int) -> Tables:
        """Blocks for that many tokens, and a state."""
        return tuple(self.take(count) for count in self.paging.pages(tokens))
