"""How one forward pass reads and writes the pool, through its requests' block tables."""

from collections.abc import Callable, Sequence
from math import prod
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from transceiver.cache import Group
from transceiver.placement import Tables


class Row(NamedTuple):
    """A request that gains `ids` after its first `start` tokens. `saves` has the state tables to write at each cut.

    A request of another replica has no tables here.
    """

    ids: Sequence[int]
    start: int
    tables: Tables
    saves: Sequence[Tables]


def padding_row(padding: Tables, cuts: Sequence[int]) -> Row:
    """All its tokens and states go to one slot that no request can own."""
    return Row([0] * cuts[-1], 0, tuple(np.tile(table, cuts[-1]) for table in padding), [padding] * len(cuts))


class Shape(NamedTuple):
    """All that decides which kernels a pass launches. Everything else is in one array of indexes."""

    rows: int
    cuts: tuple[int, ...]
    """The state is saved after each of these numbers of new tokens. The last is all of them."""
    longest: int
    """No request has more tokens than this."""
    ragged: bool
    """Some may have fewer."""

    @classmethod
    def of(cls, rows: Sequence[Row], cuts: Sequence[int]) -> "Shape":
        starts = {row.start for row in rows}
        return cls(len(rows), tuple(cuts), max(starts) + cuts[-1], len(starts) > 1)

    def widths(self, paging: Paging) -> list[int]:
        """A row of the indexes is its start, its ids, and each group's pages: a state's are followed by its saves'."""
        widths = [1, self.cuts[-1]]
        for group, pages in zip(paging.shard.spec.groups, paging.pages_per_block, strict=True):
            blocks = -(-self.keys(group, paging) // paging.block_size) if group.per_token else 1 + len(self.cuts)
            widths.append(blocks * pages)
        return widths

    def keys(self, group: Group, paging: Paging) -> int:
        """How many tokens attention reads, counted from the start of the window's first block."""
        return min(self.longest, group.window + self.cuts[-1] + paging.block_size) if group.window else self.longest


def indexes(paging: Paging, shape: Shape, rows: Sequence[Row], pinned: bool) -> Tensor:
    """On the host. Pinned, it goes to a GPU without a wait."""
    edges = np.cumsum([0, *shape.widths(paging)])
    tensor = torch.zeros(shape.rows, edges[-1], dtype=torch.int64, pin_memory=pinned)
    for line, row in zip(tensor.numpy(), rows, strict=True):
        line[0], line[1 : edges[2]] = row.start, row.ids
        for g, (group, width) in enumerate(zip(paging.shard.spec.groups, paging.pages_per_block, strict=True)):
            if group.per_token:
                pages = row.tables[g][group.first_token(row.start) // paging.block_size * width :]
            else:
                pages = np.concatenate([tables[g][:width] for tables in (row.tables, *row.saves)])
            pages = pages[: edges[g + 3] - edges[g + 2]]
            line[edges[g + 2] : edges[g + 2] + len(pages)] = pages
    return tensor


class Batch:
    """Nothing here reads a value back from the device, so a pass can be captured in a CUDA graph."""

    def __init__(self, pool: Pool, shape: Shape, indexes: Tensor) -> None:
        self._pool, self._paging, self._shard, self._shape = pool, pool.paging, pool.paging.shard, shape
        self._starts, self.ids, *tables = indexes.split(shape.widths(pool.paging), 1)
        self.cuts, self.length = shape.cuts, shape.cuts[-1]
        self.positions = self._starts + torch.arange(self.length, device=indexes.device)
        self._mine: Tensor | None = None
        self._fresh = self._starts == 0
        self._rows = pool.data.view(torch.int64).view(-1, pool.paging.row_bytes // 8)
        self._kv: dict[str, _Blocks] = {}
        self._visible: dict[str, Tensor] = {}
        self._states: dict[str, Tensor] = {}
        for group, table in zip(self._shard.spec.groups, tables, strict=True):
            if table.numel() and group.per_token:
                self._kv[group.name] = self._find_blocks(group, table)
            elif table.numel():
                per_page = pool.paging.page_bytes // pool.paging.row_bytes
                rows = table[..., None] * per_page + torch.arange(per_page, device=indexes.device)
                self._states[group.name] = rows.view(shape.rows, 1 + len(self.cuts), -1)

    @classmethod
    def of(cls, pool: Pool, rows: Sequence[Row], cuts: Sequence[int], padding: Tables = ()) -> "Batch":
        """Of this replica's rows. If it has none, it takes the step with one row in the padding slot."""
        device, mine = pool.data.device, [index for index, row in enumerate(rows) if row.tables]
        own = [rows[index] for index in mine] or [padding_row(padding, cuts)]
        shape = Shape.of(own, cuts)
        batch = cls(pool, shape, indexes(pool.paging, shape, own, pool.data.is_cuda).to(device, non_blocking=True))
        if len(mine) < len(rows):
            batch.ids = torch.tensor([row.ids for row in rows], device=device)
            batch._mine = torch.tensor(mine, dtype=torch.int64, device=device)
        return batch

    def mix(self, mixer: Callable[[Tensor, "Batch"], Tensor], x: Tensor) -> Tensor:
        """Run a layer that has a cache. Other replicas' rows get zeros, so the sum over the ranks has every row."""
        if self._mine is None:
            return mixer(x, self)
        mixed = mixer(x[self._mine] if len(self._mine) else x[:1], self)
        return torch.zeros_like(x).index_copy_(0, self._mine, mixed[: len(self._mine)])

    def visible(self, group: Group) -> Tensor:
        """[request, new token, key]: whether the one may attend to the other."""
        if group.name not in self._visible:
            blocks = self._kv[group.name]
            new, old = blocks.new[..., None], blocks.old
            self._visible[group.name] = (old <= new) & (old > new - group.window) if group.window else old <= new
        return self._visible[group.name]

    def write_kv(self, group: Group, layer: int, *parts: Tensor) -> None:
        """Store the new tokens' [request, token, head, dim]."""
        blocks, (memory, page) = self._kv[group.name], self._layer_memory(group, layer)
        memory[blocks.written[..., page], :, :, blocks.within] = torch.stack(parts, 3)

    def read_kv(self, group: Group, layer: int) -> tuple[Tensor, ...]:
        """The keys and values that the new tokens may see, as [request, head, key, dim]."""
        blocks, (memory, page) = self._kv[group.name], self._layer_memory(group, layer)
        kv = memory[blocks.table[..., page]].permute(3, 0, 2, 1, 4, 5).flatten(3, 4)[:, :, :, : len(blocks.old)]
        if blocks.unseen is not None:
            # Around a request's tokens lie its pages' old bytes, and a NaN there would survive a weight of zero.
            kv = kv.masked_fill(blocks.unseen, 0)
        return kv.unbind()

    def read_state(self, group: Group, layer: int) -> list[Tensor]:
        """Each component as [request, unit, *shape]. A request that starts here gets zeros."""
        data = self._rows[self._state_rows(group, layer, 0)].flatten(1)
        return self._parts(group, data.masked_fill_(self._fresh, 0))

    def write_states(self, group: Group, layer: int, windows: Sequence[list[Tensor]], states: Sequence[Tensor]) -> None:
        """Save the components as they are at each cut: the conv windows, and then the recurrent state."""
        for cut, (window, state) in enumerate(zip(windows, states, strict=True)):
            rows = self._state_rows(group, layer, 1 + cut)
            data = self._rows.new_empty(*rows.shape, self._rows.shape[1])
            for place, part in zip(self._parts(group, data.flatten(1)), (*window, state), strict=True):
                place.copy_(part)
            self._rows[rows] = data

    def _find_blocks(self, group: Group, table: Tensor) -> "_Blocks":
        size, keys = self._paging.block_size, self._shape.keys(group, self._paging)
        table = table.unflatten(1, (-(-keys // size), -1))
        new, old = self.positions, torch.arange(keys, device=table.device)
        if group.window:
            new = new - (self._starts - group.window).clamp(min=0) // size * size
        unseen = None
        if self._shape.ragged or group.window:
            unseen = old > new[:, -1:]
            if group.window:
                unseen |= old <= new[:, :1] - group.window
            unseen = unseen[:, None, :, None]
        written = table.gather(1, (new // size)[..., None].expand(-1, -1, table.shape[-1]))
        return _Blocks(table, written, new % size, new, old, unseen)

    def _layer_memory(self, group: Group, layer: int) -> tuple[Tensor, int]:
        """The pool as [page, head, K or V, token, dim] for this layer, and which of a block's pages has it."""
        key = group.components[0]
        offset = self._shard.layers_of(group).index(layer) * self._paging.layer_bytes(group)
        page, start = divmod(offset, self._paging.page_bytes)
        shape = (len(self._shard.units(group, key)), len(group.components), self._paging.block_size, *key.shape)
        pages = self._pool.data.view(self._pool.capacity, -1)[:, start : start + prod(shape) * key.item_bytes]
        return pages.view(getattr(torch, key.dtype)).unflatten(1, shape), page

    def _state_rows(self, group: Group, layer: int, which: int) -> Tensor:
        count = self._paging.layer_bytes(group) // self._paging.row_bytes
        first = self._shard.layers_of(group).index(layer) * count
        return self._states[group.name][:, which, first : first + count]

    def _parts(self, group: Group, data: Tensor) -> list[Tensor]:
        parts = []
        for component, offset in zip(group.components, self._paging.state_offsets(group), strict=False):
            shape = (len(self._shard.units(group, component)), *component.shape)
            part = data.view(torch.uint8)[:, offset : offset + prod(shape) * component.item_bytes]
            parts.append(part.view(getattr(torch, component.dtype)).unflatten(1, shape))
        return parts


class _Blocks(NamedTuple):
    """One group's blocks: the pages to read, and the page and place of each new token.

    `new` and `old` number the new tokens and the keys from the first block read. No new token sees the `unseen` keys.
    """

    table: Tensor
    written: Tensor
    within: Tensor
    new: Tensor
    old: Tensor
    unseen: Tensor | None
