"""Where a rank's shard lies: strided views, reached through block tables."""

from dataclasses import dataclass
from functools import cached_property

from transceiver.errors import SetupError
from transceiver.layouts.layout import Shard

ALIGN = 16
"""The widest access of a kernel, in bytes. A stream of bytes is cut only at multiples of it."""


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

    def entries(self, index: int, tokens: int) -> int:
        """How many entries that group's table needs for this many of a request's tokens."""
        region = self.regions[index]
        if not region.views:
            return 0
        held = self.shard.token_deal.below(tokens) if self.shard.spec.groups[index].per_token else 1
        return -(-held // region.block_size) * region.pages_per_block

    @cached_property
    def first_layers(self) -> list[int]:
        """The first of each group's layers on this rank, as a mark counts layers."""
        spec = self.shard.spec
        return [min([*self.shard.layers_of(group), spec.layers]) for group in spec.groups]

    def _fits(self, region: Region, view: View, shape: tuple[int, ...], item_bytes: int) -> bool:
        figures = (view.arena, view.base, view.page_stride, view.offset, *view.strides)
        if len(view.strides) != len(shape) or not all(0 <= n < 2**62 for n in figures):
            return False
        if view.arena >= len(self.sizes) or any(n % item_bytes for n in figures[1:]):
            return False
        extent = view.offset + sum((n - 1) * stride for n, stride in zip(shape, view.strides, strict=True)) + item_bytes
        last_page = view.base + (region.pages - 1) * view.page_stride
        # A kernel counts within a block in 32 bits. Where a block is one page, it can take each unit apart.
        if region.pages_per_block == 1:
            unit_extent = extent - (shape[0] - 1) * view.strides[0]
            return unit_extent < 2**31 and last_page + extent <= self.sizes[view.arena]
        if extent > region.pages_per_block * view.page_stride or max(extent, view.page_stride) >= 2**31:
            return False
        return last_page + view.page_stride <= self.sizes[view.arena]
