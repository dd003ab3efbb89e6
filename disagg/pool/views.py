"""Where one layer's cache lies in the pool's pages. A kernel needs only this and a request's table of pages."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.pool.pages import Paging
from transceiver import Component, Group


@dataclass(frozen=True)
class Blocks:
    """One layer's KV. In each block it starts `offset` elements into that `page` of the block's `pages`."""

    memory: Tensor
    """The whole pool, as [page, element]."""
    group: int
    offset: int
    shape: tuple[int, int, int, int]
    """[head, K or V, token, dim]"""
    page: int
    pages: int
    window: int

    def entries(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        """For each position, the entry of a request's table that names its page."""
        return positions // self.shape[2] * self.pages + self.page

    def write(self, pages: NDArray[np.int32], positions: NDArray[np.int32], values: Tensor) -> None:
        """Store [token, head, K or V, dim], given each token's page and position."""
        self._by_page[torch.from_numpy(pages), :, :, torch.from_numpy(positions % self.shape[2])] = values

    def read(self, table: NDArray[np.int32], start: int, stop: int) -> Tensor:
        """A copy of those positions, as [K or V, head, token, dim]."""
        size = self.shape[2]
        pages = table[self.entries(np.arange(start // size * size, stop, size, dtype=np.int32))]
        blocks = self._by_page[torch.from_numpy(pages)].permute(2, 1, 0, 3, 4).flatten(2, 3)
        return blocks[:, :, start % size : start % size + stop - start]

    @cached_property
    def _by_page(self) -> Tensor:
        return self.memory[:, self.offset : self.offset + prod(self.shape)].unflatten(1, self.shape)


@dataclass(frozen=True)
class Part:
    """One component of one layer's state. It starts `offset` elements into the state, and may cross its pages."""

    memory: Tensor
    """The whole pool, as [page, element]."""
    group: int
    offset: int
    shape: tuple[int, ...]
    """[unit, *the component's shape]"""

    def read(self, pages: NDArray[np.int32], tables: NDArray[np.int32]) -> Tensor:
        """A copy from each of several states, whose tables start at those entries of `pages`."""
        return self._runs.index_select(0, self._find(pages, tables)).view(len(tables), *self.shape)

    def write(self, pages: NDArray[np.int32], tables: NDArray[np.int32], values: Tensor) -> None:
        runs = values.to(self.memory.dtype).reshape(-1, self._runs.shape[1])
        self._runs[self._find(pages, tables)] = runs

    @cached_property
    def _runs(self) -> Tensor:
        """The pool in the longest equal pieces of which this part is a whole number."""
        return self.memory.view(-1, gcd(self.memory.shape[1], self.offset, prod(self.shape)))

    @cached_property
    def _places(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each run's page within the state, and its number within that page."""
        run = self._runs.shape[1]
        return np.divmod(
            np.arange(self.offset, self.offset + prod(self.shape), run) // run, self.memory.shape[1] // run
        )

    def _find(self, pages: NDArray[np.int32], tables: NDArray[np.int32]) -> Tensor:
        page, within = self._places
        per_page = np.int64(self.memory.shape[1] // self._runs.shape[1])
        return torch.from_numpy((pages[tables[:, None] + page] * per_page + within).ravel()).to(self.memory.device)


class Views:
    """By the model's layer."""

    def __init__(self, paging: Paging, data: Tensor) -> None:
        self._paging, self._pages = paging, data.view(-1, paging.page_bytes)
        self.blocks: dict[int, Blocks] = {}
        self.states: dict[int, list[Part]] = {}
        """The conv windows, and then the recurrent state."""
        for g, group in enumerate(paging.shard.spec.groups):
            for index, layer in enumerate(paging.shard.layers_of(group)):
                start = index * paging.layer_bytes(group)
                if group.per_token:
                    self.blocks[layer] = self._blocks(g, group, start)
                else:
                    starts = zip(group.components, paging.state_offsets(group), strict=False)
                    self.states[layer] = [self._part(g, group, each, start + offset) for each, offset in starts]

    def _blocks(self, g: int, group: Group, start: int) -> Blocks:
        paging, key = self._paging, group.components[0]
        page, offset = divmod(start, paging.page_bytes)
        shape = (len(paging.shard.units(group, key)), len(group.components), paging.block_size, prod(key.shape))
        memory = self._pages.view(getattr(torch, key.dtype))
        return Blocks(memory, g, offset // key.item_bytes, shape, page, paging.pages_per_block[g], group.window)

    def _part(self, g: int, group: Group, component: Component, start: int) -> Part:
        shape = (len(self._paging.shard.units(group, component)), *component.shape)
        return Part(self._pages.view(getattr(torch, component.dtype)), g, start // component.item_bytes, shape)
