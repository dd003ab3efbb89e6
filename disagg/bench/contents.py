"""A fragmented pool, and the bytes that a rank's part of it must hold."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from disagg.bench.workloads import Workload
from disagg.pool.pages import Paging
from disagg.pool.pool import Pages, Pool
from transceiver import Component, Group, Shard

_WHOLE = np.zeros(1, np.int32)
"""One state, whose table is the whole of the pages given."""


class Contents:
    """Every rank draws the same unsharded tensors and cuts out its own part. The planner plays no role."""

    def __init__(self, workload: Workload, shard: Shard, block_size: int, device: torch.device, seed: int) -> None:
        paging = Paging(shard, block_size)
        self.pool = Pool(paging, workload.requests * paging.request_bytes(workload.tokens) * 9 // 8, device)
        self.pool.give_back(np.random.default_rng(seed).permutation(self.pool.take(self.pool.capacity)))
        self.tables = [self.pool.reserve(workload.tokens) for _ in range(workload.requests)]
        self._shard, self._tokens, self._device = shard, workload.tokens, device

    def poison(self) -> None:
        self.pool.data.fill_(0xFF)

    def fill(self) -> None:
        positions = np.arange(self._tokens, dtype=np.int32)
        for table, group, layer, parts in self._layers():
            if group.per_token:
                blocks = self.pool.views.blocks[layer]
                blocks.write(table[blocks.entries(positions)], positions, torch.stack(parts).permute(2, 1, 0, 3))
            else:
                for place, part in zip(self.pool.views.states[layer], parts, strict=True):
                    place.write(table, _WHOLE, part)

    def intact(self) -> bool:
        views = self.pool.views
        for table, group, layer, parts in self._layers():
            first = group.first_token(self._tokens)
            if group.per_token:
                held = list(views.blocks[layer].read(table, first, self._tokens))
            else:
                held = [place.read(table, _WHOLE) for place in views.states[layer]]
            for ours, part in zip(held, parts, strict=True):
                if not torch.equal(*(x.view(torch.uint8).flatten() for x in (ours, part[:, first:]))):
                    return False
        return True

    def _layers(self) -> Iterator[tuple[Pages, Group, int, list[Tensor]]]:
        for request, tables in enumerate(self.tables):
            for g, group in enumerate(self._shard.spec.groups):
                for layer in self._shard.layers_of(group):
                    seeds = (hash((request, layer, g, c)) for c in range(len(group.components)))
                    parts = [self._draw(group, *each) for each in zip(group.components, seeds, strict=True)]
                    yield tables[g], group, layer, parts

    def _draw(self, group: Group, component: Component, seed: int) -> Tensor:
        """Random bits, as [local unit, token, *shape]."""
        shape = (component.units, self._tokens if group.per_token else 1, *component.shape)
        size = component.units * shape[1] * component.unit_bytes
        words = torch.empty(-(-size // 8), dtype=torch.int64, device=self._device)
        words.random_(generator=torch.Generator(self._device).manual_seed(seed))
        units = self._shard.units(group, component)
        return (
            words.view(torch.uint8)[:size].view(getattr(torch, component.dtype)).view(shape)[units.start : units.stop]
        )
