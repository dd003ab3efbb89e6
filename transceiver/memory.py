"""A rank's own memory, and the checks that keep a caller's mistakes out of it."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from transceiver import claims, overlap, placement
from transceiver.claims import READ, WRITE, Claim, Claims, Conflict
from transceiver.errors import SetupError
from transceiver.layout import Shard
from transceiver.placement import Placement, Region, Tables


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
        self._claims = Claims([region.pages if region.views else 0 for region in regions], aliases)
        self._deals = [shard.deal(group) for group in shard.spec.groups]
        self._tensors, self._storages = (*arenas, *owners), [arena.untyped_storage() for arena in arenas]
        self._registered_place = self._place()
        claims.load()
        placement.load()

    def check_in_place(self) -> None:
        """The kernels hold bare addresses, and PyTorch frees the old memory when it moves a tensor's storage."""
        if self._place() != self._registered_place:
            raise SetupError(
                "a registered tensor's storage has moved, as it does in resize_() or share_memory_(); "
                "do that before `register`, or register it again for a new Sender or Receiver"
            )

    def check_distinct(self, tables: Tables, tokens: int) -> None:
        if tables:
            self._refuse_repeats(self._claim(tables, tokens, 0, READ))

    def claim_to_read(self, tables: Tables, tokens: int) -> Claim | None:
        return self._take(self._claim(tables, tokens, 0, READ)) if tables else None

    def claim_to_write(self, tables: Tables, tokens: int, have: int) -> Claim | None:
        """Blocks that hold only the first `have` tokens stay free for other requests to share."""
        return self._take(self._claim(tables, tokens, have, WRITE)) if tables else None

    def release(self, claim: Claim | None) -> None:
        if claim:
            self._claims.release(claim)

    def _take(self, claim: Claim) -> Claim:
        if conflict := self._claims.take(claim):
            self._refuse_repeats(claim)
            raise SetupError(f"{self._name(conflict)} is in use by another transfer; wait until that one is done")
        return claim

    def _refuse_repeats(self, claim: Claim) -> None:
        if conflict := self._claims.repeated(claim):
            raise SetupError(f"{self._name(conflict)} shares memory with another entry of these tables; use each once")

    def _name(self, conflict: Conflict) -> str:
        return f"block {conflict.page} of the {self.shard.spec.groups[conflict.group].name} table"

    def _claim(self, tables: Tables, tokens: int, have: int, use: int) -> Claim:
        """Entries before a window count for nothing."""
        bounds, end = [], 0
        for group, region, deal, table in zip(
            self.shard.spec.groups, self.placement.regions, self._deals, tables, strict=True
        ):
            kept = used = end
            if group.per_token and len(table) and (have or group.window):
                oldest, new = deal.below(group.first_token(tokens)), deal.below(max(group.first_token(tokens), have))
                kept, used = (end + token // region.block_size * region.pages_per_block for token in (oldest, new))
                used = used if new < deal.below(tokens) else end + len(table)
            end += len(table)
            bounds.append((kept, used, end))
        return Claim(np.concatenate(tables), np.array(bounds, np.int64), use)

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
