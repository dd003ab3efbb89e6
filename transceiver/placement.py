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

_INT32 = np.dtype(np.int32)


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

    def parts(self, tokens: int) -> list[slice]:
        """Where each group's table lies, when those of a request of that length are laid end to end."""
        parts, start = [], 0
        for group, region in zip(self.shard.spec.groups, self.regions, strict=True):
            held = self.shard.deal(group).below(tokens) if group.per_token else 1
            need = -(-held // region.block_size) * region.pages_per_block if region.views else 0
            parts.append(slice(start, start + need))
            start += need
        return parts

    def join(self, given: GivenTables, parts: list[slice]) -> NDArray[np.int32]:
        """A copy of a request's tables, each cut to its part and checked against its region's bounds."""
        groups = self.shard.spec.groups
        if not isinstance(given, (list, tuple)):
            given = self._in_order(given)
        if len(given) != len(groups):
            raise SetupError(f"{len(given)} block tables for {len(groups)} groups; give one for each")
        tables = [
            _table(group.name, table, part.stop - part.start)
            for group, table, part in zip(groups, given, parts, strict=True)
        ]
        pages = np.empty(parts[-1].stop, np.int32)
        for group, region, table, part in zip(groups, self.regions, tables, parts, strict=True):
            if not _copy_below(table, region.pages, pages, part.start):
                raise SetupError(f"the {group.name} table names a page outside 0 to {region.pages - 1}")
        return pages

    def tables(self, given: GivenTables, tokens: int) -> Tables:
        """As `join`, with a table for each group."""
        parts = self.parts(tokens)
        pages = self.join(given, parts)
        return tuple(pages[part] for part in parts)

    def _in_order(self, given: GivenTables) -> Sequence[ArrayLike]:
        if not isinstance(given, Mapping):
            return items("tables", given, "a table for each group, by name or in order")
        names = [group.name for group in self.shard.spec.groups]
        check_names("groups", given, names)
        return [given.get(name, ()) for name in names]


def check_names(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SetupError(f"{name!r} is none of this cache's {what}, which are {', '.join(known)}")


def _table(name: str, given: ArrayLike, need: int) -> NDArray[np.integer]:
    """Its first `need` entries, in one of the two types that `_copy_below` is compiled for."""
    if not need:
        return np.empty(0, np.int32)
    try:
        pages = np.array(given.cpu().numpy() if isinstance(given, torch.Tensor) else given, copy=None, ndmin=1)[:need]
    except (ValueError, TypeError) as error:
        raise SetupError(f"the {name} table is not a flat list of block numbers") from error
    if len(pages) < need:
        raise SetupError(f"the {name} table has {len(pages)} pages where the request needs {need}")
    if pages.ndim > 1 or pages.dtype.kind not in "iu":
        raise SetupError(f"the {name} table is not a flat list of block numbers")
    return pages if pages.dtype == _INT32 and pages.flags.carray else pages.astype(np.int64)


@compiled()
def _copy_below(table: NDArray[np.integer], limit: int, pages: NDArray[np.int32], start: int) -> bool:
    """It has no early exit, so that it runs on vectors."""
    fits, copy = True, pages[start:]
    for index in range(len(table)):
        fits &= (table[index] >= 0) & (table[index] < limit)
        copy[index] = table[index]
    return fits


def load() -> None:
    """Load the compiled check now, and not in the first request."""
    for dtype in (np.int32, np.int64):
        _copy_below(np.empty(0, dtype), 0, np.empty(0, np.int32), 0)
