"""Which of a rank's views share bytes.

Within a group none may. Two groups may lie over the same memory, as KV and state do in a pool that serves both. A page
of one then covers some pages of the other, and `claims` keeps those from being used together.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from math import gcd
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transceiver.errors import SetupError

# Whether two strided views meet is NP-hard. Views that slices and permutations give take a few steps.
_MAX_WORK = 1 << 20


class Footprint(NamedTuple):
    """The bytes of one view, whose first axis is its pages and whose last is the bytes of one element."""

    name: str
    group: int
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @property
    def extent(self) -> int:
        return _extent(self.shape, self.strides)

    @property
    def page_extent(self) -> int:
        return _extent(self.shape[1:], self.strides[1:])

    def array(self) -> NDArray[np.uint8]:
        """For NumPy's arithmetic on addresses alone. It may point into a GPU, and must never be read."""
        facts = {"version": 3, "typestr": "|u1", "data": (self.address, True)}
        return np.asarray(SimpleNamespace(__array_interface__=facts | {"shape": self.shape, "strides": self.strides}))

    def page_runs(self) -> Iterator[tuple[int, int]]:
        """Where page 0 lies, as the starts and stops of runs that no other page of this view lies within."""
        axes = list(zip(self.shape[1:], self.strides[1:], strict=True))
        inner = [(size, stride) for size, stride in axes if stride < self.strides[0]]
        length = _extent([size for size, _ in inner], [stride for _, stride in inner])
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
    """Those between different groups. Raises if a view shares bytes with itself or with another of its group."""
    arrays = [footprint.array() for footprint in footprints]
    # A view's own elements meet or not wherever it lies, and most layers' views are alike.
    for index in {(each.shape, each.strides): index for index, each in enumerate(footprints)}.values():
        if _meets_itself(arrays[index]):
            raise SetupError(
                f"the view of {footprints[index].name} overlaps itself, so its elements share memory; give each its own"
            )
    found = set[Alias]()
    for first, second in _neighbours(footprints):
        if _meet(arrays[first], arrays[second]):
            one, other = footprints[first], footprints[second]
            if one.group == other.group:
                raise SetupError(f"the views of {one.name} and of {other.name} share memory; give each its own")
            found |= {*_covered(one, other), *_covered(other, one)}
    return found


def _extent(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))


def _meet(first: NDArray[np.uint8], second: NDArray[np.uint8]) -> bool:
    try:
        return np.shares_memory(first, second, _MAX_WORK)  # type: ignore[arg-type]
    except np.exceptions.TooHardError as error:
        raise SetupError("the views' strides are too irregular to prove them apart; use slices of a tensor") from error


def _meets_itself(array: NDArray[np.uint8]) -> bool:
    """Two elements that meet first differ on some axis, and still meet when moved to its start."""
    while array.ndim > 1:
        if _meet(array[:1], array[1:]):
            return True
        array = array[0]
    return False


def _neighbours(footprints: Sequence[Footprint]) -> Iterator[tuple[int, int]]:
    """The pairs that could meet: their memory overlaps, and so do their places within a page."""
    facts = [(each.address, each.extent, each.strides[0], each.page_extent) for each in footprints]
    start, size, stride, extent = np.array(facts, np.int64).reshape(-1, 4).T
    for index in range(1, len(footprints)):
        distance, period = start[:index] - start[index], np.gcd(stride[:index], stride[index])
        phase = distance % period
        near = (distance < size[index]) & (-distance < size[:index])
        near &= (phase < extent[index]) | (period - phase < extent[:index])
        yield from ((int(earlier), index) for earlier in np.flatnonzero(near))


def _covered(one: Footprint, other: Footprint) -> Iterator[Alias]:
    unit = gcd(one.strides[0], other.strides[0])
    step, other_step = one.strides[0] // unit, other.strides[0] // unit
    least, most = -(other.shape[0] - 1) * other_step, (one.shape[0] - 1) * step
    starts, stops = np.array(list(other.page_runs()), np.int64).T
    for start, stop in one.page_runs():
        low, high = (starts - stop) // unit + 1, (stops - start - 1) // unit
        possible = (low <= high) & (low <= most) & (least <= high)
        for bounds in zip(low[possible].tolist(), high[possible].tolist(), strict=True):
            yield Alias(one.group, other.group, step, other_step, *bounds)
