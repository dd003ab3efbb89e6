"""Where a rank's shard lies: strided views, reached through block tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from transceiver.errors import SetupError, items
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
        groups = self.shard.spec.groups
        if isinstance(given, Mapping):
            check_names("groups", given, [group.name for group in groups])
            given = [given.get(group.name, ()) for group in groups]
        elif not isinstance(given, list | tuple):
            given = items("tables", given, "a table for each group, by name or in order")
        if len(given) != len(groups):
            raise SetupError(f"{len(given)} block tables for {len(groups)} groups; give one for each")
        tables = []
        for group, region, table in zip(groups, self.regions, given, strict=True):
            need = 0
            if region.views:
                held = self.shard.deal(group).below(tokens) if group.per_token else 1
                need = -(-held // region.block_size) * region.pages_per_block
            tables.append(_table(group.name, table, need, region.pages) if need else np.empty(0, np.int32))
        return tuple(tables)


def check_names(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SetupError(f"{name!r} is none of this cache's {what}, which are {', '.join(known)}")


def _table(name: str, given: ArrayLike, need: int, limit: int) -> NDArray[np.int32]:
    try:
        pages = np.array(given.cpu().numpy() if isinstance(given, torch.Tensor) else given, copy=None, ndmin=1)[:need]
    except (ValueError, TypeError) as error:
        raise SetupError(f"the {name} table is not a flat list of block numbers") from error
    if len(pages) < need:
        raise SetupError(f"the {name} table has {len(pages)} pages where the request needs {need}")
    if pages.ndim > 1 or pages.dtype.kind not in "iu":
        raise SetupError(f"the {name} table is not a flat list of block numbers")
    table = np.empty(need, np.int32)
    plain = pages.dtype == np.int32 and pages.flags.carray
    if not _copy_below(pages if plain else pages.astype(np.int64), limit, table):
        raise SetupError(f"the {name} table names a page outside 0 to {limit - 1}")
    return table


@compiled()
def _copy_below(pages: NDArray[np.integer], limit: int, copy: NDArray[np.int32]) -> bool:
    """It has no early exit, so that it runs on vectors."""
    fits = True
    for index in range(len(pages)):
        fits &= (pages[index] >= 0) & (pages[index] < limit)
        copy[index] = pages[index]
    return fits


def load() -> None:
    """Load the compiled check now, and not in the first request."""
    for dtype in (np.int32, np.int64):
        _copy_below(np.empty(0, dtype), 0, np.empty(0, np.int32))
