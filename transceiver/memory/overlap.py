"""Which of a rank's views share bytes.

Within a group none may. Two groups may lie over the same memory, as KV and state do in a pool that serves both. A page
of one then covers some pages of the other, and `claims` keeps those from being used together.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import accumulate, product
from math import gcd
from typing import NamedTuple

import numpy as np

from transceiver.errors import SetupError

Axes = tuple[tuple[int, int], ...]
"""Each axis's size and stride."""

# Whether two strided views meet is NP-hard. Views that slices and permutations give take a few steps.
_MAX_STEPS = 1 << 20
_ALL_MEMORY = 1 << 64


class Footprint(NamedTuple):
    """The bytes of one view, whose first axis is its pages and whose last is the bytes of one element."""

    name: str
    group: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def axes(self) -> Axes:
        return tuple(zip(self.shape, self.strides, strict=True))

    def page_runs(self) -> Iterator[tuple[int, int]]:
        """Where page 0 lies, as the starts and stops of runs that no other page of this view lies within."""
        axes = self.axes[1:]
        length = _extent((size, stride) for size, stride in axes if stride < self.strides[0])
        outer = [range(0, size * stride, stride) for size, stride in axes if stride >= self.strides[0]]
        for offsets in product(*outer):
            yield self.address + sum(offsets), self.address + sum(offsets) + length


class Alias(NamedTuple):
    """Page p of `group` covers page q of `other` if `low <= p * step - q * other_step <= high`."""

    group: int
    other: int
    step: int
    other_step: int
    low: int
    high: int


def aliases(footprints: Sequence[Footprint]) -> set[Alias]:
    """The pages that different groups share. Raises if a view shares bytes with itself or another of its group."""
    # Most layers' views are alike, and lie equally far apart.
    meets_itself, meet = cache(_meets_itself), cache(_meet)
    for footprint in footprints:
        if meets_itself(footprint.axes):
            raise SetupError(
                f"the view of {footprint.name} overlaps itself, so its elements share memory; give each its own"
            )
    found = set[Alias]()
    for cluster in _clusters(footprints):
        for one, other in _neighbours(cluster):
            if meet(one.axes, other.axes, other.address - one.address):
                if one.group == other.group:
                    raise SetupError(f"the views of {one.name} and of {other.name} share memory; give each its own")
                found |= {*_covered(one, other), *_covered(other, one)}
    return found


def _extent(axes: Iterable[tuple[int, int]]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in axes)


def _meet(first: Axes, second: Axes, distance: int) -> bool:
    """Whether a view has a byte in common with one that starts `distance` later.

    Steps forwards from the first's start and backwards from the second's end then add up to the span between the two.
    """
    most_steps = Counter[int]()
    for size, stride in first + second:
        if size > 1 and stride:
            most_steps[stride] += size - 1
    return _adds_up(sorted(most_steps.items()), distance + _extent(second) - 1)


def _adds_up(terms: list[tuple[int, int]], total: int) -> bool:
    """Whether some steps add up to the total. `terms` are strides, smallest first, each with its most steps.

    The largest stride goes first, since the smaller ones can make up for only a few of its steps.
    """
    reach = [0, *accumulate(stride * most for stride, most in terms)]
    divisor = [0, *accumulate((stride for stride, _ in terms), gcd)]
    pending = [(len(terms), total)]
    for _ in range(_MAX_STEPS):
        if not pending:
            return False
        left, rest = pending.pop()
        if not rest:
            return True
        if left and rest % divisor[left] == 0:
            stride, most = terms[left - 1]
            counts = range(max(0, -((reach[left - 1] - rest) // stride)), min(most, rest // stride) + 1)
            pending += ((left - 1, rest - count * stride) for count in counts)
    raise SetupError("the views' strides are too irregular to prove them apart; use slices of a tensor")


def _meets_itself(axes: Axes) -> bool:
    """Two elements that meet first differ on some axis, and still meet when moved to its start."""
    for index, (size, stride) in enumerate(axes):
        inner = axes[index + 1 :]
        if size > 1 and _meet(inner, ((size - 1, stride), *inner), stride):
            return True
    return False


def _clusters(footprints: Sequence[Footprint]) -> list[list[Footprint]]:
    """The sets of two or more views whose ranges of addresses run into each other."""
    clusters: list[list[Footprint]] = []
    end = 0
    for footprint in sorted(footprints, key=lambda each: each.address):
        if footprint.address >= end:
            clusters.append([])
        clusters[-1].append(footprint)
        end = max(end, footprint.address + _extent(footprint.axes))
    return [cluster for cluster in clusters if len(cluster) > 1]


def _neighbours(cluster: list[Footprint]) -> Iterator[tuple[Footprint, Footprint]]:
    """The pairs that could meet. Views that are interleaved lie apart modulo some stride, such as that of a page."""
    periods = {stride for footprint in cluster for stride in footprint.strides if stride} | {_ALL_MEMORY}
    ring, counts = min((_fold(cluster, period) for period in periods), key=lambda folded: sum(folded[1]))
    for index, count in enumerate(counts):
        for later in range(index + 1, index + 1 + count):
            yield ring[index], ring[later % len(ring)]


def _fold(cluster: list[Footprint], period: int) -> tuple[list[Footprint], list[int]]:
    """The views in a ring, by their addresses modulo the period, and how many of the next ones start within each."""
    ring = sorted(cluster, key=lambda each: each.address % period)
    starts = [each.address % period + lap for lap in (0, period) for each in ring]
    counts = []
    for index, footprint in enumerate(ring):
        end = starts[index] + _extent((size, stride % period) for size, stride in footprint.axes)
        counts.append(bisect_left(starts, end, index + 1, index + len(ring)) - index - 1)
    return ring, counts


def _covered(one: Footprint, other: Footprint) -> Iterator[Alias]:
    """Which pages of the other view each page of the one covers."""
    unit = gcd(one.strides[0], other.strides[0])
    step, other_step = one.strides[0] // unit, other.strides[0] // unit
    least, most = -(other.shape[0] - 1) * other_step, (one.shape[0] - 1) * step
    starts, stops = np.array(list(other.page_runs()), np.int64).T
    for start, stop in one.page_runs():
        low, high = (starts - stop) // unit + 1, (stops - start - 1) // unit
        possible = (low <= high) & (low <= most) & (least <= high)
        for bounds in zip(low[possible].tolist(), high[possible].tolist(), strict=True):
            yield Alias(one.group, other.group, step, other_step, *bounds)
