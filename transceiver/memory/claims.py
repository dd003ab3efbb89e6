"""Which pages a rank's live transfers are writing, and which they need unchanged.

A page may have many readers or one writer. The counts change only in compiled code that keeps the GIL, so ranks that
share one memory need no common lock.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transceiver.memory.overlap import Alias
from transceiver.runtime.native import compiled

Ints = NDArray[np.int64]
Pages = NDArray[np.int32]

READ, WRITE = 1, 1 << 32
"""What a claim adds to the count of each of its pages."""


class Extent(NamedTuple):
    """One group's table, as the entries from `start` to `stop`. It holds this rank's tokens `first` to `end`."""

    start: int
    stop: int
    per_token: bool
    first: int
    end: int
    block_size: int
    pages_per_block: int


class Claim(NamedTuple):
    """It uses the pages of a request's tokens, but only reads those that hold no more than its first `held`."""

    pages: Pages
    """The request's tables, end to end."""
    extents: Ints
    """An `Extent` for each group."""
    held: int
    use: int


class Conflict(NamedTuple):
    group: int
    page: int


_GROUP, _OTHER, _STEP, _OTHER_STEP, _LOW, _HIGH = range(len(Alias._fields))
_START, _STOP, _PER_TOKEN, _FIRST, _END, _BLOCK_SIZE, _PAGES_PER_BLOCK = range(len(Extent._fields))


class Claims:
    def __init__(self, pages: Sequence[int], aliases: Collection[Alias]) -> None:
        """`pages` is how many each group has."""
        own = [Alias(group, group, 1, 1, 0, 0) for group in range(len(pages))]
        self._aliases = np.array(sorted([*own, *aliases]), np.int64)
        self._starts = np.cumsum([0, *pages], dtype=np.int64)
        self._counts, self._no_counts = np.zeros((2, self._starts[-1]), np.int64)

    def take(self, claim: Claim) -> Conflict | None:
        """It takes all the pages, or else none."""
        group, page = _take(self._counts, self._starts, self._aliases, *claim, True)
        return Conflict(group, page) if group >= 0 else None

    def repeated(self, claim: Claim) -> Conflict | None:
        """A page that shares memory with another of the same claim."""
        group, page = _take(self._no_counts, self._starts, self._aliases, *claim._replace(use=WRITE), False)
        return Conflict(group, page) if group >= 0 else None

    def release(self, claim: Claim) -> None:
        _add(self._counts, self._starts, *claim, -1)


def load() -> None:
    """Load the compiled code now, and not in the first request."""
    claims = Claims([0], ())
    nothing = Claim(np.empty(0, np.int32), np.array([Extent(0, 0, False, 0, 0, 1, 1)]), 0, WRITE)
    claims.take(nothing)
    claims.release(nothing)


@compiled()
def _entries(pages: Pages, extent: Ints, held: int) -> tuple[int, int]:
    """Where the entries that a claim only reads begin, and where those that it uses do. Earlier ones are ignored."""
    start, stop, first, end = extent[_START], extent[_STOP], extent[_FIRST], extent[_END]
    size, width = extent[_BLOCK_SIZE], extent[_PAGES_PER_BLOCK]
    new = max(first, held * extent[_PER_TOKEN])
    kept = min(start + first // size * width, stop)
    used = min(start + new // size * width, stop) if new < end else stop
    # In a ring of blocks, a window's newest tokens lie in its oldest block, before the oldest tokens.
    if width == 1 and kept + 1 < stop and pages[kept] == pages[stop - 1] and (end - 1) % size < first % size:
        kept += 1
    return kept, max(kept, used)


@compiled()
def _add(counts: Ints, starts: Ints, pages: Pages, extents: Ints, held: int, use: int, sign: int) -> None:
    for group in range(len(extents)):
        kept, used = _entries(pages, extents[group], held)
        own = counts[starts[group] :]
        for page in pages[kept:used]:
            own[np.uint32(page)] += sign * READ
        for page in pages[used : extents[group, _STOP]]:
            own[np.uint32(page)] += sign * use


@compiled()
def _take(
    counts: Ints, starts: Ints, aliases: Ints, pages: Pages, extents: Ints, held: int, use: int, keep: bool
) -> tuple[int, int]:
    """The first group and page in conflict, or -1. The claim's own counts go in first, so that repeats show too."""
    _add(counts, starts, pages, extents, held, use, 1)
    group = page = -1
    for alias in aliases:
        extent, other = extents[alias[_GROUP]], alias[_OTHER]
        used = pages[_entries(pages, extent, held)[1] : extent[_STOP]]
        page = _over(used, counts[starts[other] : starts[other + 1]], alias, _highest_count(alias, use))
        if page >= 0:
            group = alias[_GROUP]
            break
    if group >= 0 or not keep:
        _add(counts, starts, pages, extents, held, use, -1)
    return group, page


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
