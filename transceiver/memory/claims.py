"""Which pages a rank's live transfers are writing, and which they need unchanged.

A page may have many readers or one writer. The counts change only in compiled code that keeps the GIL, so ranks that
share one memory need no common lock.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from transceiver.memory.overlap import Alias
from transceiver.memory.tables import Ints, Pages
from transceiver.runtime.native import compiled

READ, WRITE = 1, 1 << 32
"""What a claim adds to the count of each of its pages."""


class Extent(NamedTuple):
    """What one group's table holds: this rank's tokens from `first` to `end`."""

    per_token: bool
    first: int
    end: int
    block_size: int
    pages_per_block: int


class Claim(NamedTuple):
    """A claim on a request's pages for some `use`. Pages that hold only its first `held` tokens are just read."""

    pages: Pages
    bounds: Ints
    """With `pages`, the request's `FlatTables`."""
    extents: Ints
    """An `Extent` for each group."""
    held: int
    use: int


class Conflict(NamedTuple):
    group: int
    page: int


_GROUP, _OTHER, _STEP, _OTHER_STEP, _LOW, _HIGH = range(len(Alias._fields))
_PER_TOKEN, _FIRST, _END, _BLOCK_SIZE, _PAGES_PER_BLOCK = range(len(Extent._fields))


class Claims:
    def __init__(self, pages: Sequence[int], aliases: Collection[Alias]) -> None:
        """`pages` is how many each group has."""
        own = [Alias(group, group, 1, 1, 0, 0) for group in range(len(pages))]
        self._aliases = np.array(sorted([*own, *aliases]), np.int64)
        self._starts = np.cumsum([0, *pages], dtype=np.int64)
        self._counts = np.zeros(self._starts[-1], np.int64)
        self._no_counts = np.zeros_like(self._counts)

    def take(self, claim: Claim) -> Conflict | None:
        """Claim all the pages, or else none."""
        group, page = _take(self._counts, self._starts, self._aliases, *claim, True)
        return Conflict(group, page) if group >= 0 else None

    def repeated(self, claim: Claim) -> Conflict | None:
        """A page that shares memory with another of the same claim."""
        group, page = _take(self._no_counts, self._starts, self._aliases, *claim[:-1], WRITE, False)
        return Conflict(group, page) if group >= 0 else None

    def release(self, claim: Claim) -> None:
        _add(self._counts, self._starts, *claim, -1)


def load() -> None:
    """Load the compiled code now, and not in the first request."""
    claims = Claims([0], ())
    nothing = Claim(np.empty(0, np.int32), np.zeros(2, np.int64), np.array([Extent(False, 0, 0, 1, 1)]), 0, WRITE)
    claims.take(nothing)
    claims.release(nothing)


@compiled()
def _entries(table: Pages, extent: Ints, held: int) -> tuple[int, int]:
    """Where the entries that a claim only reads begin, and where those that it uses do. Earlier ones are ignored."""
    first, end, size, width = extent[_FIRST], extent[_END], extent[_BLOCK_SIZE], extent[_PAGES_PER_BLOCK]
    new = max(first, held) if extent[_PER_TOKEN] else first
    kept = min(first // size * width, len(table))
    used = min(new // size * width, len(table)) if new < end else len(table)
    # In a ring of blocks, a window's newest tokens lie in its oldest block, before the oldest tokens.
    if width == 1 and kept + 1 < len(table) and table[kept] == table[-1] and (end - 1) % size < first % size:
        kept += 1
    return kept, max(kept, used)


@compiled()
def _add(counts: Ints, starts: Ints, pages: Pages, bounds: Ints, extents: Ints, held: int, use: int, sign: int) -> None:
    for group in range(len(extents)):
        table = pages[bounds[group] : bounds[group + 1]]
        kept, used = _entries(table, extents[group], held)
        own = counts[starts[group] :]
        for page in table[kept:used]:
            own[np.uint32(page)] += sign * READ
        for page in table[used:]:
            own[np.uint32(page)] += sign * use


@compiled()
def _take(
    counts: Ints,
    starts: Ints,
    aliases: Ints,
    pages: Pages,
    bounds: Ints,
    extents: Ints,
    held: int,
    use: int,
    keep: bool,
) -> tuple[int, int]:
    """The first group and page in conflict, or -1. The claim's own counts go in first, so that repeats show too."""
    _add(counts, starts, pages, bounds, extents, held, use, 1)
    conflict = -1, -1
    for alias in aliases:
        group, other = alias[_GROUP], alias[_OTHER]
        table = pages[bounds[group] : bounds[group + 1]]
        used = table[_entries(table, extents[group], held)[1] :]
        page = _over(used, counts[starts[other] : starts[other + 1]], alias, _highest_count(alias, use))
        if page >= 0:
            conflict = group, page
            break
    if conflict[0] >= 0 or not keep:
        _add(counts, starts, pages, bounds, extents, held, use, -1)
    return conflict


@compiled(inline="always")
def _highest_count(alias: Ints, use: int) -> int:
    """A reader bears any number of readers. A writer bears only its own claim, which is counted in its own group."""
    if use == READ:
        return WRITE - 1
    return WRITE if alias[_GROUP] == alias[_OTHER] else 0


@compiled()
def _over(pages: Pages, others: Ints, alias: Ints, highest: int) -> int:
    """The first of these pages that covers another whose count is too high, or -1."""
    step, other_step, low, high = alias[_STEP], alias[_OTHER_STEP], alias[_LOW], alias[_HIGH]
    if step == 1 and other_step == 1 and low == 0 and high == 0:
        # Most pools number their pages alike in every group, and the divisions below cost ten times as much.
        for page in pages:
            if page < len(others) and others[np.uint32(page)] > highest:
                return page
        return -1
    for page in pages:
        first, last = -((high - page * step) // other_step), (page * step - low) // other_step
        for covered in range(max(first, 0), min(last + 1, len(others))):
            if others[covered] > highest:
                return page
    return -1
