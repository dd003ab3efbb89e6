"""Describes an engine's own tensors as memory. Nothing is copied, and they may have any strides."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import torch
from torch import Tensor, UntypedStorage

from transceiver.errors import SetupError, items, require_type
from transceiver.layouts.cache import Component, Group, check_names
from transceiver.layouts.layout import Shard
from transceiver.memory import sharing
from transceiver.memory.memory import Memory
from transceiver.memory.placement import Region, View

Tensors = Mapping[str, Mapping[str, Iterable[Tensor]]]
"""By group and then by component, a tensor for each of the group's layers on this rank."""


def zeros(shape: Sequence[int], dtype: torch.dtype, device: torch.device | str = "cpu") -> Tensor:
    """A tensor that another process on this host can map, so that it can be sent by the direct route."""
    memory = sharing.allocate(max(prod(shape), 1) * dtype.itemsize, torch.device(device))
    return memory.view(dtype)[: prod(shape)].view(tuple(shape))


def register(shard: Shard, tensors: Tensors) -> Memory:
    """Each tensor is a view as [block, token, unit, *shape], or for a state as [slot, unit, *shape]."""
    require_type("shard", shard, Shard, "a Shard")
    require_type("tensors", tensors, Mapping, "a dict like {group: {component: tensors}}")
    check_names("groups", tensors, {group.name: group for group in shard.spec.groups})
    found = _Found()
    regions = [_region(shard, group, tensors.get(group.name, {}), found) for group in shard.spec.groups]
    arenas = [torch.empty(0, dtype=torch.uint8, device=each.device).set_(each) for _, each in found.storages.values()]
    return Memory(shard, arenas or [zeros([16], torch.uint8)], regions, list(found.owners.values()))


@dataclass
class _Found:
    storages: dict[tuple[int, int], tuple[int, UntypedStorage]] = field(default_factory=dict)
    """Each storage with the index of its arena, by the storage's address and size."""
    owners: dict[int, Tensor] = field(default_factory=dict)
    """The caller's own tensors, by identity."""

    def watch(self, tensor: Tensor) -> None:
        """Keep the tensor that this one was cut from, which PyTorch does not record under `inference_mode`."""
        owner = tensor if tensor._base is None else tensor._base
        self.owners[id(owner)] = owner


def _region(shard: Shard, group: Group, given: Mapping[str, Iterable[Tensor]], found: _Found) -> Region:
    require_type(f"the entry for {group.name}", given, Mapping, "a dict like {component: tensors}")
    check_names(f"{group.name} components", given, [each.name for each in group.components])
    layers = len(shard.layers_of(group))
    columns = []
    sizes = set()
    for component in group.components:
        name = f"{group.name}.{component.name}"
        whole = given.get(component.name, ())
        tensors = items(name, whole, "a tensor for each layer")
        if len(tensors) != layers:
            raise SetupError(
                f"{name} has {len(tensors)} tensors; give one for each of its {layers} layers on this rank"
            )
        checked = [_blocks(name, tensor, group, component, len(shard.units(group, component))) for tensor in tensors]
        for tensor in [whole] if isinstance(whole, Tensor) else tensors:
            found.watch(tensor)
        sizes |= {tensor.shape[:2] for tensor in checked}
        columns.append([_view(tensor, found) for tensor in checked])
    if len(sizes) > 1:
        raise SetupError(f"the {group.name} tensors share a block table, so give them all the same blocks and tokens")
    pages, block_size = sizes.pop() if sizes else (1, 1)
    return Region(block_size, 1, pages, tuple(zip(*columns, strict=True)))


def _blocks(name: str, tensor: Tensor, group: Group, component: Component, units: int) -> Tensor:
    """The checked tensor as [block, token, unit, *shape]. A state's slot becomes a block of one token."""
    require_type(f"a layer of {name}", tensor, Tensor, "a torch.Tensor")
    lead = ["block", "token"] if group.per_token else ["slot"]
    inner = [units, *component.shape]
    if list(tensor.shape[len(lead) :]) != inner or not tensor.numel():
        wanted = ", ".join(map(str, [*lead, *inner]))
        raise SetupError(f"a tensor of {name} has the shape {list(tensor.shape)}; view it as [{wanted}]")
    if tensor.dtype != getattr(torch, component.dtype):
        raise SetupError(f"a tensor of {name} is {tensor.dtype}, and the cache's description says {component.dtype}")
    if any(size > 1 and not stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
        raise SetupError(f"a tensor of {name} is expanded, so its elements share memory; give the real one")
    return tensor if group.per_token else tensor[:, None]


def _view(tensor: Tensor, found: _Found) -> View:
    storage = tensor.untyped_storage()
    arena, _ = found.storages.setdefault((storage.data_ptr(), storage.nbytes()), (len(found.storages), storage))
    size = tensor.element_size()
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    page, token, unit, *inner = (stride * size if length > 1 else 0 for length, stride in axes)
    return View(arena, int(tensor.storage_offset()) * size, page, 0, (unit, token, *inner))
