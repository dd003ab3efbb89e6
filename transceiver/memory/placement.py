"""Where a rank's shard lies: strided views, reached through block tables."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from transceiver.errors import SetupError, items
from transceiver.layouts.layout import Shard
from transceiver.layouts.mark import Mark
from transceiver.runtime.native import compiled

Tables = tuple[NDArray[np.int32], ...]
"""One request's page numbers, a table for each group."""
GivenTables = Sequence[ArrayLike] | Mapping[str, ArrayLike]
"""In the groups' order, or by their names."""

_INT32 = np.dtype(np.int32)
_NO_PAGES = np.empty(0, np.int32)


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
        for index in range(len(self.regions)):
            need = self._entries(index, tokens)
            parts.append(slice(start, start + need))
            start += need
        return parts

    def join(self, given: GivenTables, parts: list[slice]) -> NDArray[np.int32]:
        """A copy of a request's tables, each cut to its part and checked against its region's bounds."""
        groups, pages = self.shard.spec.groups, np.empty(parts[-1].stop, np.int32)
        for group, region, entries, part in zip(groups, self.regions, self._in_order(given), parts, strict=True):
            table = _table(group.name, entries, need := part.stop - part.start)
            if len(table) < need:
                raise _short(group.name, len(table), need)
            _copy_checked(group.name, table, region, pages, part.start)
        return pages

    def extend(self, tables: Tables, more: GivenTables, tokens: int) -> Tables:
        """New tables, with those entries added to their ends. None grows beyond what the request needs."""
        groups, extended = self.shard.spec.groups, []
        for index, (entries, part) in enumerate(zip(self._in_order(more), self.parts(tokens), strict=True)):
            old = tables[index] if tables else _NO_PAGES
            added = _table(groups[index].name, entries, part.stop - part.start - len(old))
            table = np.empty(len(old) + len(added), np.int32)
            table[: len(old)] = old
            _copy_checked(groups[index].name, added, self.regions[index], table, len(old))
            extended.append(table)
        return tuple(extended)

    def check_covered(self, tables: Tables, length: int, mark: Mark) -> None:
        """That the tables of a request of that length reach all that the mark includes."""
        spec = self.shard.spec
        for index, (group, first) in enumerate(zip(spec.groups, self._first_layers, strict=True)):
            tokens = max(mark.tokens, mark.through) if min(first, spec.layers) < mark.layers else mark.tokens
            need = self._entries(index, min(tokens, length)) if group.per_token or tokens > length else 0
            if (found := len(tables[index]) if tables else 0) < need:
                raise _short(group.name, found, need)

    @cached_property
    def _first_layers(self) -> list[int]:
        return [min(self.shard.layers_of(group), default=0) for group in self.shard.spec.groups]

    def _entries(self, index: int, tokens: int) -> int:
        group, region = self.shard.spec.groups[index], self.regions[index]
        held = self.shard.deal(group).below(tokens) if group.per_token else 1
        return -(-held // region.block_size) * region.pages_per_block if region.views else 0

    def _in_order(self, given: GivenTables) -> Sequence[ArrayLike]:
        groups = self.shard.spec.groups
        if isinstance(given, Mapping):
            check_names("groups", given, [group.name for group in groups])
            return [given.get(group.name, ()) for group in groups]
        if not isinstance(given, (list, tuple)):
            given = items("tables", given, "a table for each group, by name or in order")
        if len(given) != len(groups):
            raise SetupError(f"{len(given)} block tables for {len(groups)} groups; give one for each")
        return given


def check_names(what: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise SetupError(f"{name!r} is none of this cache's {what}, which are {', '.join(known)}")


def _table(name: str, given: ArrayLike, most: int) -> NDArray[np.integer]:
    """Up to `most` of its first entries, in one of the two types that `_copy_below` is compiled for."""
    if not most:
        return _NO_PAGES
    try:
        pages = np.array(given.cpu().numpy() if isinstance(given, torch.Tensor) else given, copy=None, ndmin=1)[:most]
    except (ValueError, TypeError) as error:
        raise SetupError(f"the {name} table is not a flat list of block numbers") from error
    if not len(pages):
        return _NO_PAGES
    if pages.ndim > 1 or pages.dtype.kind not in "iu":
        raise SetupError(f"the {name} table is not a flat list of block numbers")
    return pages if pages.dtype == _INT32 and pages.flags.carray else pages.astype(np.int64)


def _short(name: str, found: int, need: int) -> SetupError:
    return SetupError(f"the {name} table has {found} pages where the request needs {need}")


def _copy_checked(name: str, table: NDArray[np.integer], region: Region, pages: NDArray[np.int32], start: int) -> None:
    if not _copy_below(table, region.pages, pages, start):
        raise SetupError(f"the {name} table names a page outside 0 to {region.pages - 1}")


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
