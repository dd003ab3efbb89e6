"""What fits in a worker's pools. Pages are interchangeable, so counting them is exact."""

from collections.abc import Callable, Sequence

from disagg.pool.pages import Paging
from transceiver import CacheSpec, Layout

Counts = Sequence[int]
"""A number of blocks, or of states, for each group."""
Fits = Callable[[Counts], bool]


class Capacity:
    def __init__(self, spec: CacheSpec, layout: Layout, block_size: int, budget: int) -> None:
        self.spec, self.block_size, self.budget = spec, block_size, budget
        pagings = [Paging(shard, block_size) for shard in layout.shards(spec)]
        self._sizes = {tuple(pages * paging.page_bytes for pages in paging.pages_per_block) for paging in pagings}

    def nbytes(self, counts: Counts) -> int:
        """On the rank where they take the most. A rank pays only for the layers that it has."""
        return max(sum(count * size for count, size in zip(counts, sizes, strict=True)) for sizes in self._sizes)

    def fits(self, counts: Counts) -> bool:
        return self.nbytes(counts) <= self.budget
