"""A fragmented pool, and the bytes that a rank's part of it must hold."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from disagg.bench.workloads import Workload
from disagg.pool.batch import Batch, Row
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver.cache import Component, Group
from transceiver.layout import Shard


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
        for batch, group, layer, parts in self._layers():
            if group.per_token:
                batch.write_kv(group, layer, *(part.transpose(0, 1)[None] for part in parts))
            else:
                *windows, state = (part.transpose(0, 1) for part in parts)
                batch.write_states(group, layer, [windows], [state])

    def intact(self) -> bool:
        for batch, group, layer, parts in self._layers():
            held = batch.read_kv(group, layer) if group.per_token else batch.read_state(group, layer)
            first = group.first_token(self._tokens)
            for ours, part in zip(held, parts, strict=True):
                if not torch.equal(*(x.view(torch.uint8).flatten() for x in (ours[:, :, first:], part[:, first:]))):
                    return False
        return True

    def _layers(self) -> Iterator[tuple[Batch, Group, int, list[Tensor]]]:
        for request, tables in enumerate(self.tables):
            # A batch that starts at token 0 reads its state as zeros, so the state's batch starts later.
            batches = {
                per_token: Batch.of(self.pool, [Row([0] * length, start, tables, [tables])], [length])
                for per_token, start, length in ((True, 0, self._tokens), (False, 1, 1))
            }
            for g, group in enumerate(self._shard.spec.groups):
                for layer in self._shard.layers_of(group):
                    seeds = (hash((request, layer, g, c)) for c in range(len(group.components)))
                    parts = [self._draw(group, *each) for each in zip(group.components, seeds, strict=True)]
                    yield batches[group.per_token], group, layer, parts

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
