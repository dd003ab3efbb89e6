"""A rank's own memory. Its views are proven apart, and its storage is watched."""

from collections.abc import Iterator, Sequence

import torch

from transceiver.errors import SetupError
from transceiver.layouts.layout import Shard
from transceiver.memory import claims, overlap, tables
from transceiver.memory.claims import Claims
from transceiver.memory.placement import Placement, Region


class Memory:
    """This rank's cache: flat byte tensors on one device, and a region for each group.

    `owners` are the caller's own tensors over the arenas, which it could point at other memory.
    """

    def __init__(
        self,
        shard: Shard,
        arenas: Sequence[torch.Tensor],
        regions: Sequence[Region],
        owners: Sequence[torch.Tensor] = (),
    ) -> None:
        self.shard = shard
        self.arenas = tuple(arenas)
        self.device = arenas[0].device
        if not all(a.dtype == torch.uint8 and a.stride() == (1,) and a.device == self.device for a in arenas):
            raise SetupError("arenas must be flat, contiguous uint8 tensors on one device")
        if self.device.type not in ("cpu", "cuda"):
            raise SetupError(f"the memory is on {self.device}; give tensors on the CPU or on a CUDA GPU")
        addresses, sizes = tuple(a.data_ptr() for a in arenas), tuple(a.numel() for a in arenas)
        self.placement = Placement(shard, tuple(regions), addresses, sizes)
        aliases = overlap.aliases(list(self._footprints()))
        self.claims = Claims([region.pages if region.views else 0 for region in regions], aliases)
        self._tensors, self._storages = (*arenas, *owners), [arena.untyped_storage() for arena in arenas]
        self._registered_place = self._place()
        claims.load()
        tables.load()

    def check_in_place(self) -> None:
        """The kernels hold bare addresses, and PyTorch frees the old memory when it moves a tensor's storage."""
        if self._place() != self._registered_place:
            raise SetupError(
                "a registered tensor's storage has moved, as it does in resize_() or share_memory_(); "
                "do that before `register`, or register it again for a new Sender or Receiver"
            )

    def _place(self) -> list[int]:
        return [*map(torch.Tensor.data_ptr, self._tensors), *map(torch.UntypedStorage.nbytes, self._storages)]

    def _footprints(self) -> Iterator[overlap.Footprint]:
        for index, (group, region) in enumerate(zip(self.shard.spec.groups, self.placement.regions, strict=True)):
            whole_pages = set()
            for layer, views in zip(self.shard.layers_of(group), region.views, strict=True):
                for component, view in zip(group.components, views, strict=True):
                    name = f"{group.name}.{component.name} in layer {layer}"
                    address = self.placement.addresses[view.arena] + view.base
                    if region.pages_per_block == 1:
                        units = len(self.shard.units(group, component))
                        shape = (region.pages, units, region.block_size, *component.shape, component.item_bytes)
                        # A view of one page may have no stride for its pages.
                        strides = (view.page_stride or self.placement.sizes[view.arena], *view.strides, 1)
                        yield overlap.Footprint(name, index, address + view.offset, shape, strides)
                    elif (address, view.page_stride) not in whole_pages:
                        whole_pages.add((address, view.page_stride))
                        shape = (region.pages, view.page_stride)
                        yield overlap.Footprint(name, index, address, shape, (view.page_stride, 1))
