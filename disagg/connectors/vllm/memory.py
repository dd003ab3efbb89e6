"""A rank's part of vLLM's cache, as views for the transceiver.

A layer's KV is [block, head, token, content] with any strides, and the content is K, then V, with any scales of their
own. An attention back end may split each of the scheduler's blocks into several. On the CPU back end a (block, head)
run holds all of K as [dim, token] and then all of V as [token, dim].
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first

from disagg.connectors.vllm.layers import Layer, layers_of, shard_of, tile_of
from disagg.errors import DisaggError
from transceiver import Memory, register, zeros


class Mappable(TorchFunctionMode):
    """While vLLM allocates its cache in host memory, this gives it memory that the direct route can map."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and len(args) == 1 and isinstance(args[0], int) and kwargs.get("dtype") == torch.int8:
            return zeros(args, torch.int8, kwargs["device"])
        return func(*args, **kwargs or {})


class Cache:
    def __init__(self, config: Any, groups: Any, tensors: Mapping[str, Tensor]) -> None:
        """Every rank makes it together. `groups` is vLLM's `KVCacheConfig`."""
        self.blocks: int = groups.num_blocks
        self.tile = tile_of(config, groups.kv_cache_groups)
        self.layers = layers_of(config, groups.kv_cache_groups, self.tile)
        self.shard, self._tables = shard_of(config, self.layers)
        self.views: dict[str, dict[str, Tensor]] = {}
        """By the layer's name, and then by the component's."""
        self._splits: dict[str, int] = {}
        for layer in self.layers:
            tensor, group = tensors[layer.name], layer.group
            try:
                views = self._attention(layer, tensor) if group.per_token else self._state(layer, tensor)
            except (RuntimeError, IndexError, ValueError) as error:
                shape = list(tensor.shape)
                raise DisaggError(f"the connector cannot read {layer.name}, of the shape {shape}: {error}") from error
            self.views[layer.name] = {part.name: view for part, view in zip(group.components, views, strict=True)}
            self._splits[group.name] = len(tensor) // self.blocks

    def register(self) -> Memory:
        views: dict[str, dict[str, list[Tensor]]] = {}
        for layer in self.layers:
            for name, view in self.views[layer.name].items():
                views.setdefault(layer.group.name, {}).setdefault(name, []).append(view)
        return register(self.shard, views)

    def tiles(self, tokens: int) -> int:
        return -(-tokens // self.tile)

    def tables(self, ids: Sequence[Sequence[int]]) -> dict[str, NDArray[np.int32]]:
        """From the scheduler's blocks, which it gives for each of vLLM's groups."""
        groups = zip(self.shard.spec.groups, self._tables, strict=True)
        return {group.name: self.table(group.name, ids[index]) for group, index in groups if group.name in self._splits}

    def table(self, group: str, ids: Sequence[int]) -> NDArray[np.int32]:
        table = np.array(ids, np.int32)
        if (split := self._splits[group]) > 1:
            return np.add.outer(table * split, np.arange(split, dtype=np.int32)).ravel()
        return table

    def _attention(self, layer: Layer, cache: Tensor) -> list[Tensor]:
        if len(layer.group.components) == 1:
            return [cache.transpose(1, 2)]
        k, v = cache.view(*cache.shape[:2], -1).chunk(2, 2)
        k = k.unflatten(2, (layer.spec.head_size, -1, self.tile)).permute(0, 3, 1, 2, 4)
        return [k, v.unflatten(2, (-1, self.tile, layer.spec.head_size_v)).transpose(1, 2)]

    def _state(self, layer: Layer, cache: Tensor) -> list[Tensor]:
        """A page is the conv window, the state, and padding. The window's last rows are scratch for drafts."""
        pages, parts, start = cache.view(len(cache), -1), [], 0
        for shape, dtype in zip(layer.spec.shapes, layer.spec.dtypes, strict=True):
            stop = start + prod(shape) * dtype.itemsize
            parts.append(pages[:, start:stop].view(dtype).unflatten(1, shape))
            start = stop
        conv, state = parts
        sections = layer.group.components[:-1]
        shapes = [(len(self.shard.units(layer.group, section)), section.shape[1]) for section in sections]
        window = (conv.transpose(1, 2) if is_conv_state_dim_first() else conv)[:, : sections[0].shape[0]]
        cut = zip(window.split(list(map(prod, shapes)), 2), shapes, strict=True)
        return [*(section.unflatten(2, shape).transpose(1, 2) for section, shape in cut), state]
