"""Which pages a rank's live transfers are writing, or have sealed for a receiver to read.

A page may have many readers or one writer. The counts change only in compiled code that keeps the GIL, so ranks that
share one memory need no common lock.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transceiver.native import compiled
from transceiver.overlap import Alias

Ints = NDArray[np.int64]

READ, WRITE = 1, 1 << 32
"""What a claim adds to the count of each of its pages."""
_GROUP, _OTHER, _STEP, _OTHER_STEP, _LOW, _HIGH = range(len(Alias._fields))
_KEPT, _CLAIMED, _END = range(3)


class Claim(NamedTuple):
    """One request's pages. Those that it keeps as they are may be shared, but it must not write them itself."""

    pages: NDArray[np.int32]
    """Its tables, end to end."""
    bounds: Ints
    """For each group, where in `pages` those that it keeps begin, where those that it uses begin, and their end."""
    use: int


class Conflict(NamedTuple):
    group: int
    page: int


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
        group, page = _take(self._no_counts, self._starts, self._aliases, claim.pages, claim.bounds, WRITE, False)
        return Conflict(group, page) if group >= 0 else None

    def release(self, claim: Claim) -> None:
        _add(self._counts, self._starts, claim.pages, claim.bounds, _CLAIMED, -claim.use)


def load() -> None:
    """Load the compiled code now, and not in the first request."""
    claims, nothing = Claims([0], ()), Claim(np.empty(0, np.int32), np.zeros((1, 3), np.int64), WRITE)
    claims.take(nothing)
    claims.release(nothing)


@compiled()
def _add(counts: Ints, starts: Ints, pages: NDArray[np.int32], bounds: Ints, part: int, amount: int) -> None:
    for group in range(len(bounds)):
        own = counts[starts[group] :]
        for page in pages[bounds[group, part] : bounds[group, part + 1]]:
            own[np.uint32(page)] += amount


@compiled()
def _take(
    counts: Ints, starts: Ints, aliases: Ints, pages: NDArray[np.int32], bounds: Ints, use: int, keep: bool
) -> tuple[int, int]:
    _add(counts, starts, pages, bounds, _KEPT, READ)
    _add(counts, starts, pages, bounds, _CLAIMED, use)
    conflict = _conflict(counts, starts, aliases, pages, bounds, use)
    _add(counts, starts, pages, bounds, _KEPT, -READ)
    if conflict[0] >= 0 or not keep:
        _add(counts, starts, pages, bounds, _CLAIMED, -use)
    return conflict


@compiled()
def _conflict(
    counts: Ints, starts: Ints, aliases: Ints, pages: NDArray[np.int32], bounds: Ints, use: int
) -> tuple[int, int]:
    """The first group and page that covers a page with too high a count. The claim's own counts are in already."""
    for alias in aliases:
        group, other = alias[_GROUP], alias[_OTHER]
        step, other_step, low, high = alias[_STEP], alias[_OTHER_STEP], alias[_LOW], alias[_HIGH]
        most = WRITE - 1 if use == READ else WRITE if other == group else 0
        others = counts[starts[other] : starts[other + 1]]
        claimed = pages[bounds[group, _CLAIMED] : bounds[group, _END]]
        if (step, other_step, low, high) == (1, 1, 0, 0):
            # Most pools number their pages alike in every group, and the divisions below cost ten times as much.
            for page in claimed:
                if page < len(others) and others[np.uint32(page)] > most:
                    return group, page
        else:
            for page in claimed:
                first, last = -((high - page * step) // other_step), (page * step - low) // other_step
                for covered in range(max(first, 0), min(last + 1, len(others))):
                    if others[covered] > most:
                        return group, page
    return -1, -1
