"""How a rank's shard is laid out in pages. This is arithmetic alone, so any rank can do it for any other."""

from dataclasses import dataclass
from functools import cached_property
from math import gcd, prod

from disagg.pool import BLOCK_SIZE
from transceiver import ALIGN_BYTES, Group, Region, Shard, View

_MAX_ROW = 4096


def _round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


@dataclass(frozen=True)
class Paging:
    """A page is as large as a KV block, with all the rank's layers. A state is cut into such pages, wherever they lie.

    Any free page therefore serves either kind, and no pattern of use can strand memory.

    In a block, a layer is [unit][component][token][*shape]. In a state it is [component][unit][*shape].
    """

    shard: Shard
    block_size: int = BLOCK_SIZE

    @cached_property
    def page_bytes(self) -> int:
        blocks = [self._block_bytes(group) for group in self.shard.spec.groups if group.per_token]
        # With no KV here, any size serves: a power of two that cuts a state into a few hundred pages.
        return gcd(*blocks) or 1 << max(self.shard.request_bytes(0) >> 9, 255).bit_length()

    @cached_property
    def row_bytes(self) -> int:
        """Each layer of a state is whole rows, and no row crosses a page."""
        return gcd(self.page_bytes, _MAX_ROW)

    def layer_bytes(self, group: Group) -> int:
        """From one layer to the next within a block."""
        if group.per_token:
            return _round_up(self.shard.layer_bytes(group) * self.block_size, ALIGN_BYTES)
        return _round_up(self.state_offsets(group)[-1], self.row_bytes)

    def state_offsets(self, group: Group) -> list[int]:
        """Where each component starts within a layer of a state, and where the last ends."""
        offsets = [0]
        for component in group.components:
            size = len(self.shard.units(group, component)) * component.unit_bytes
            offsets.append(offsets[-1] + _round_up(size, ALIGN_BYTES))
        return offsets

    def pages(self, tokens: int) -> tuple[int, ...]:
        """How many pages a request of that length takes, for each group."""
        blocks = -(-tokens // self.block_size)
        return tuple(
            pages * (blocks if group.per_token else 1)
            for group, pages in zip(self.shard.spec.groups, self.pages_per_block, strict=True)
        )

    def request_bytes(self, tokens: int) -> int:
        return sum(self.pages(tokens)) * self.page_bytes

    def regions(self, pages: int) -> list[Region]:
        return [
            Region(
                self.block_size if group.per_token else 1,
                per_block,
                pages,
                tuple(self._views(group, index) for index in range(len(self.shard.layers_of(group)))),
            )
            for group, per_block in zip(self.shard.spec.groups, self.pages_per_block, strict=True)
        ]

    @cached_property
    def pages_per_block(self) -> tuple[int, ...]:
        return tuple(-(-self._block_bytes(group) // self.page_bytes) for group in self.shard.spec.groups)

    def _block_bytes(self, group: Group) -> int:
        return len(self.shard.layers_of(group)) * self.layer_bytes(group)

    def _views(self, group: Group, index: int) -> tuple[View, ...]:
        start, views = index * self.layer_bytes(group), []
        runs = [component.unit_bytes * self.block_size for component in group.components]
        for c, component in enumerate(group.components):
            inner = [prod(component.shape[axis + 1 :]) * component.item_bytes for axis in range(len(component.shape))]
            if group.per_token:
                offset, unit, token = sum(runs[:c]), sum(runs), component.unit_bytes
            else:
                offset, unit, token = self.state_offsets(group)[c], component.unit_bytes, 0
            views.append(View(0, 0, self.page_bytes, start + offset, (unit, token, *inner)))
        return tuple(views)
