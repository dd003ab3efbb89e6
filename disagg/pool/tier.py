"""One level of memory, the device or the host: how much is in it, and what should leave it first."""

import heapq
from itertools import count

from disagg.pool.capacity import Counts, Fits
from disagg.pool.tree import Item


class Tier:
    """Evicts by GreedyDual: an item's rank is its worth plus a clock that each eviction moves up to the victim's rank.

    So a dear item outlasts cheap ones that are newer, but not for ever. Equal ranks leave in the order that they came.
    """

    def __init__(self, fits: Fits, used: Counts) -> None:
        self.fits, self.used = fits, list(used)
        self._clock, self._turns = 0.0, count()
        self._heap: list[tuple[float, int, Item]] = []
        self._idle: dict[Item, int] = {}

    def has_room(self, group: int, more: int) -> bool:
        return self.fits([used + more * (index == group) for index, used in enumerate(self.used)])

    def offer(self, item: Item) -> None:
        """It may be evicted from now on."""
        self._idle[item] = turn = next(self._turns)
        heapq.heappush(self._heap, (self._clock + item.worth, turn, item))
        if len(self._heap) > 2 * len(self._idle) + 64:
            self._heap = [entry for entry in self._heap if self._idle.get(entry[2]) == entry[1]]
            heapq.heapify(self._heap)

    def withdraw(self, item: Item) -> None:
        self._idle.pop(item, None)

    def victim(self) -> Item | None:
        while self._heap:
            rank, turn, item = heapq.heappop(self._heap)
            if self._idle.get(item) == turn:
                del self._idle[item]
                self._clock = rank
                return item
        return None
