"""Where a rank's shard lies: strided views, reached through block tables."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from transceiver.errors import SetupError
from transceiver.layout import Shard
from transceiver.native import compiled

Tables = tuple[NDArray[np.int32], ...]
"""One request's page numbers, a table for each group."""
GivenTables = Sequence[ArrayLike] | Mapping[str, ArrayLike]
"""In the groups' order, or by their names."""


@dataclass(frozen=True)
class View:
    """One component of one layer. All figures but `arena` are bytes.

    Page p starts at `base + p * page_stride` in the arena. An element lies at `offset + index . strides` in its block,
    with the index (local unit, token within the block, *shape).
    """

    arena: int
    base: int
    page_stride: int
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Region:
    """One group's memory. `views[i][c]` is component c of the rank's i-th layer in the group.

    A block holds `block_size` tokens, or one state. A block of several pages is those pages laid end to end, wherever
    each lies, which lets a state live in the same pages as KV.
    """

    block_size: int
    pages_per_block: int
    pages: int
    views: tuple[tuple[View, ...], ...]


@dataclass(frozen=True)
class Placement:
    """A shard's regions within arenas at known addresses: this rank's own, or a peer's as mapped here."""

    shard: Shard
    regions: tuple[Region, ...]
    addresses: tuple[int, ...]
    sizes: tuple[int, ...]

    def __post_init__(self) -> None:
        """The kernels check nothing, so prove here that no view can leave its arena."""
        groups = self.shard.spec.groups
        if len(self.regions) != len(groups):
            raise SetupError(f"the cache has {len(groups)} groups but the memory has {len(self.regions)} regions")
        for group, region in zip(groups, self.regions, strict=True):
            if [len(views) for views in region.views] != [len(group.components)] * len(self.shard.layers_of(group)):
                raise SetupError(f"the {group.name} region needs a view for each component of each layer held here")
            if region.views and not all(
                0 < n < 2**31 for n in (region.block_size, region.pages_per_block, region.pages)
            ):
                raise SetupError(f"the {group.name} region needs a positive block size and page count")
            for views in region.views:
                for component, view in zip(group.components, views, strict=True):
                    shape = (len(self.shard.units(group, component)), region.block_size, *component.shape)
                    if not self._fits(region, view, shape, component.item_bytes):
                        faults = "reaches outside its memory, is misaligned, or spreads one unit's block over 2 GiB"
                        raise SetupError(f"a view of {group.name}.{component.name} {faults}")

    def _fits(self, region: Region, view: View, shape: tuple[int, ...], item_bytes: int) -> bool:
        figures = (view.arena, view.base, view.page_stride, view.offset, *view.strides)
        if len(view.strides) != len(shape) or not all(0 <= n < 2**62 for n in figures):
            return False
        if any(n % item_bytes for n in figures[1:]):
            return False
        extent = view.offset + sum((n - 1) * stride for n, stride in zip(shape, view.strides, strict=True)) + item_bytes
        # A kernel counts within a block in 32 bits. Where a block is one page, it can take each unit apart.
        within = extent if region.pages_per_block > 1 else extent - (shape[0] - 1) * view.strides[0]
        if region.pages_per_block > 1:
            if extent > region.pages_per_block * view.page_stride:
                return False
            extent = view.page_stride
        end = view.base + (region.pages - 1) * view.page_stride + extent
        return (
            max(within, view.page_stride * (region.pages_per_block > 1)) < 2**31
            and view.arena < len(self.sizes)
            and end <= self.sizes[view.arena]
        )

    def tables(self, given: GivenTables, tokens: int) -> Tables:
        """Copies of a request's tables, cut to `tokens` and checked against the regions' bounds."""
        if isinstance(given, Mapping):
            given = [given.get(group.name, ()) for group in self.shard.spec.groups]
        if len(given) != len(self.regions):
            raise SetupError(f"{len(given)} block tables for {len(self.regions)} groups; give one for each")
        tables = []
        for group, region, table in zip(self.shard.spec.groups, self.regions, given, strict=True):
            need = 0
            if region.views:
                held = self.shard.deal(group).below(tokens) if group.per_token else 1
                need = -(-held // region.block_size) * region.pages_per_block
            pages = np.atleast_1d(table.cpu() if isinstance(table, torch.Tensor) else table)[:need]
            if pages.shape != (need,):
                raise SetupError(f"the {group.name} table has {len(pages)} pages where {tokens} tokens need {need}")
            tables.append(np.empty(need, np.int32))
            if need and not (
                pages.dtype.kind in "iu" and _copy_below(pages.astype(np.int64), region.pages, tables[-1])
            ):
                raise SetupError(f"the {group.name} table names a page outside 0 to {region.pages - 1}")
        return tuple(tables)


@compiled()
def _copy_below(pages: NDArray[np.int64], limit: int, copy: NDArray[np.int32]) -> bool:
    for index, page in enumerate(pages):
        if not 0 <= page < limit:
            return False
        copy[index] = page
    return True


class Memory:
    """This rank's cache: flat byte tensors on one device, and a region for each group."""

    def __init__(self, shard: Shard, arenas: Sequence[torch.Tensor], regions: Sequence[Region]) -> None:
        self.shard = shard
        self.arenas = tuple(arenas)
        self.device = arenas[0].device
        if not all(a.dtype == torch.uint8 and a.stride() == (1,) and a.device == self.device for a in arenas):
            raise SetupError("arenas must be flat, contiguous uint8 tensors on one device")
        if self.device.type not in ("cpu", "cuda"):
            raise SetupError(f"the memory is on {self.device}; give tensors on the CPU or on a CUDA GPU")
        addresses, sizes = tuple(a.data_ptr() for a in arenas), tuple(a.numel() for a in arenas)
        self.placement = Placement(shard, tuple(regions), addresses, sizes)
        # Load the compiled check now, and not in the first request.
        _copy_below(np.empty(0, np.int64), 0, np.empty(0, np.int32))
