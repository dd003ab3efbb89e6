"""A request's block tables: how long each must be, and the checked copy of them that the kernels read."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from transceiver.errors import SetupError, items
from transceiver.layouts.cache import check_names
from transceiver.layouts.mark import Mark
from transceiver.memory.placement import Placement
from transceiver.runtime.native import compiled

Pages = NDArray[np.int32]
Ints = NDArray[np.int64]
Tables = tuple[Pages, ...]
"""One request's page numbers, a table for each group."""
GivenTables = Sequence[ArrayLike] | Mapping[str, ArrayLike]
"""A caller's tables, in the groups' order or by their names."""

_INT32 = np.dtype(np.int32)
_NO_PAGES = np.empty(0, np.int32)


class FlatTables(NamedTuple):
    """A request's tables, end to end. Group g's table lies from `bounds[g]` to `bounds[g + 1]`."""

    pages: Pages
    bounds: Ints

    @classmethod
    def of(cls, tables: Sequence[Pages]) -> "FlatTables":
        return cls(np.concatenate(tables), np.array([0, *accumulate(map(len, tables))]))

    def split(self) -> Tables:
        return tuple([self.pages[start:stop] for start, stop in pairwise(self.bounds.tolist())])


NO_TABLES = FlatTables(_NO_PAGES, np.zeros(1, np.int64))


class TableRules:
    """What a request of some length asks of its tables on one rank. The kernels trust whatever passes these checks."""

    def __init__(self, placement: Placement, tokens: int) -> None:
        self._placement = placement
        self._groups = placement.shard.spec.groups
        self._tokens = tokens
        self._needs = [placement.entries(index, tokens) for index in range(len(self._groups))]
        self._bounds = np.array([0, *accumulate(self._needs)])
        self.entries = sum(self._needs)
        """How many entries the tables have in all, once they are whole."""

    def empty(self) -> FlatTables:
        return FlatTables(_NO_PAGES, np.zeros_like(self._bounds))

    def whole(self, given: GivenTables) -> FlatTables:
        """A copy of a request's tables, each cut to the length that the request needs."""
        pages, start = np.empty(self.entries, np.int32), 0
        for index, entries in enumerate(self._in_order(given)):
            need = self._needs[index]
            found = self._copy(index, entries, need, pages, start)
            if found < need:
                raise self._short(index, found, need)
            start += need
        return FlatTables(pages, self._bounds)

    def extend(self, tables: FlatTables, more: GivenTables) -> FlatTables:
        """New tables, with those entries added to their ends. None grows beyond what the request needs."""
        extended = []
        for index, (old, entries) in enumerate(zip(tables.split(), self._in_order(more), strict=True)):
            table = np.empty(self._needs[index], np.int32)
            table[: len(old)] = old
            added = self._copy(index, entries, len(table) - len(old), table, len(old))
            extended.append(table[: len(old) + added])
        return FlatTables.of(extended)

    def check_covered(self, tables: FlatTables, mark: Mark) -> None:
        """Raise unless the tables reach all that the mark includes."""
        if len(tables.pages) == self.entries:
            return
        placement = self._placement
        for index, (group, table) in enumerate(zip(self._groups, tables.split(), strict=True)):
            is_ahead = placement.first_layers[index] < mark.layers
            tokens = max(mark.tokens, mark.through) if is_ahead else mark.tokens
            is_needed = group.per_token or tokens > self._tokens
            need = placement.entries(index, min(tokens, self._tokens)) if is_needed else 0
            if len(table) < need:
                raise self._short(index, len(table), need)

    def _in_order(self, given: GivenTables) -> Sequence[ArrayLike]:
        if not isinstance(given, (list, tuple)):
            if isinstance(given, Mapping):
                check_names("groups", given, [group.name for group in self._groups])
                return [given.get(group.name, ()) for group in self._groups]
            given = items("tables", given, "a table for each group, by name or in order")
        if len(given) != len(self._groups):
            raise SetupError(f"{len(given)} block tables for {len(self._groups)} groups; give one for each")
        return given

    def _copy(self, index: int, given: ArrayLike, most: int, pages: Pages, start: int) -> int:
        """Copy up to `most` of a table's first entries into `pages`, and say how many there were."""
        if not most:
            return 0
        name, limit = self._groups[index].name, self._placement.regions[index].pages
        table = _numbers(name, given, most)
        if not _copy_below(table, limit, pages, start):
            raise SetupError(f"the {name} table names a page outside 0 to {limit - 1}")
        return len(table)

    def _short(self, index: int, found: int, need: int) -> SetupError:
        return SetupError(f"the {self._groups[index].name} table has {found} pages where the request needs {need}")


def _numbers(name: str, given: ArrayLike, most: int) -> NDArray[np.integer]:
    """Up to `most` of a table's first entries, in one of the two types that `_copy_below` is compiled for."""
    if type(given) is np.ndarray and given.dtype is _INT32 and given.ndim == 1 and given.flags.carray:
        return given[:most]
    try:
        pages = np.array(given.cpu().numpy() if isinstance(given, torch.Tensor) else given, copy=None, ndmin=1)[:most]
    except (ValueError, TypeError) as error:
        raise SetupError(f"the {name} table is not a flat list of block numbers") from error
    if len(pages) and (pages.ndim > 1 or pages.dtype.kind not in "iu"):
        raise SetupError(f"the {name} table is not a flat list of block numbers")
    return pages.astype(np.int64).ravel()


@compiled()
def _copy_below(table: NDArray[np.integer], limit: int, pages: Pages, start: int) -> bool:
    """Copy a table, and say whether all its entries are in range. It has no early exit, so that it runs on vectors."""
    fits, copy = True, pages[start:]
    for index in range(len(table)):
        fits &= (table[index] >= 0) & (table[index] < limit)
        copy[index] = table[index]
    return fits


def load() -> None:
    """Load the compiled check now, and not in the first request."""
    for dtype in (np.int32, np.int64):
        _copy_below(np.empty(0, dtype), 0, np.empty(0, np.int32), 0)
