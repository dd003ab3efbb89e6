"""vLLM's caches on its CPU back end, as a description and views for the transceiver.

Each of vLLM's cache groups is one of ours. A (block, head) run holds all of K as [dim, token] and then all of V as
[token, dim]. The transceiver is told that `TILE` tokens are one, so that it moves K in whole cache lines and still
serves two block sizes.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.attention.backends.cpu_attn import _get_attn_isa
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec

from disagg.errors import DisaggError
from disagg.geometry.config import Config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from transceiver import CacheSpec, Component, Group, Layout, Shard, zeros

TILE = 32
_PACKINGS, _MIXERS = ("vec", "vec16"), {"MAMBA2": "Mamba", "GDN_ATTN": "GatedDeltaNet"}

Views = dict[str, dict[str, list[Tensor]]]


class Mappable(TorchFunctionMode):
    """While vLLM allocates its cache, this gives it memory that the direct route can map."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.zeros and len(args) == 1 and isinstance(args[0], int) and kwargs.get("dtype") == torch.int8:
            return zeros(args, torch.int8, kwargs["device"])
        return func(*args, **kwargs or {})


def tiles(tokens: int) -> int:
    return -(-tokens // TILE)


def shard_of(config: Any, groups: Sequence[Any], rank: int, gather: Callable[[Any], list[Any]]) -> Shard:
    """A rank knows only its own stage's layers, so `gather` gives one answer from each stage."""
    model, parallel = config.model_config, config.parallel_config
    start, stop = model.get_layers_start_end_indices(parallel)
    own = [_group(model, each, index) if each.layer_names else None for index, each in enumerate(groups)]
    sizes, stages = zip(*gather((stop - start, own)), strict=True)
    whole = []
    for parts in zip(*stages, strict=True):
        held = list(filter(None, parts))
        whole.append(replace(held[0], layers=tuple(layer for part in held for layer in part.layers)))
    return Shard(CacheSpec(sum(sizes), tuple(whole)), Layout(parallel.tensor_parallel_size, len(sizes), sizes), rank)


def views_of(shard: Shard, groups: Sequence[Any], caches: Mapping[str, Tensor]) -> Views:
    views: Views = {}
    for group, theirs in zip(shard.spec.groups, groups, strict=True):
        cut = _attention if group.per_token else _state
        names = sorted(theirs.layer_names, key=extract_layer_index)
        layers = [cut(caches[name], theirs.kv_cache_spec, shard, group) for name in names]
        views[group.name] = {part.name: [layer[c] for layer in layers] for c, part in enumerate(group.components)}
    return views


def _group(model: Any, theirs: Any, index: int) -> Group:
    spec, layers = theirs.kv_cache_spec, tuple(sorted(map(extract_layer_index, theirs.layer_names)))
    if type(spec) is FullAttentionSpec and not (spec.sliding_window or spec.attention_chunk_size):
        dtype, heads, dim = _name(spec.dtype), model.get_total_num_kv_heads(), spec.head_size
        components = Component("k", dtype, heads, (dim, TILE)), Component("v", dtype, heads, (TILE * spec.head_size_v,))
        return Group(f"attention {index}", layers, model.hf_text_config.num_attention_heads, True, components)
    kind = spec.mamba_type.name if type(spec) is MambaSpec else type(spec).__name__
    if kind not in _MIXERS:
        what = "a sliding window" if getattr(spec, "sliding_window", None) else kind
        raise DisaggError(
            f"the connector has not been checked with {what}; it serves attention, Mamba2 and GatedDeltaNet"
        )
    # vLLM's shapes hide which groups are replicated, so the model's config gives the geometry.
    dtypes = Dtypes("float32", *map(_name, spec.dtypes[:2]))
    (group,) = (g for g in describe(Config(model.hf_text_config.to_dict()), dtypes).groups if g.name == _MIXERS[kind])
    state = replace(group.components[-1], shape=tuple(spec.shapes[1][1:]))
    return replace(group, name=f"{group.name} {index}", layers=layers, components=(*group.components[:-1], state))


def _attention(cache: Tensor, spec: Any, shard: Shard, group: Group) -> list[Tensor]:
    size, dim = spec.block_size, spec.head_size
    if (packing := _get_attn_isa(spec.dtype, size, dim)) not in _PACKINGS:
        raise DisaggError(
            f"the connector has not been checked with KV that is packed for {packing}; try --dtype float32"
        )
    if size % TILE or cache.shape[2:] != (size, 2 * dim) or cache.stride()[2:] != (2 * dim, 1):
        raise DisaggError(f"the connector has not been checked with KV blocks of the shape {list(cache.shape[1:])}")
    k, v = cache.flatten(2).chunk(2, 2)
    return [k.unflatten(2, (dim, -1, TILE)).permute(0, 3, 1, 2, 4), v.unflatten(2, (-1, TILE * dim)).transpose(1, 2)]


def _state(cache: Tensor, spec: Any, shard: Shard, group: Group) -> list[Tensor]:
    """A page is the conv window, the state, and padding."""
    pages, parts, start = cache.flatten(1), [], 0
    for shape, dtype in zip(spec.shapes, spec.dtypes, strict=True):
        stop = start + prod(shape) * dtype.itemsize
        parts.append(pages[:, start:stop].view(dtype).unflatten(1, shape))
        start = stop
    conv = parts[0].transpose(1, 2) if is_conv_state_dim_first() else parts[0]
    shapes = [(len(shard.units(group, section)), section.shape[1]) for section in group.components[:-1]]
    if len(parts) != 2 or conv.shape[2] != sum(map(prod, shapes)):
        raise DisaggError(f"the connector has not been checked with {group.name} pages of the shapes {spec.shapes}")
    sections = conv.split(list(map(prod, shapes)), 2)
    return [*(each.unflatten(2, shape).transpose(1, 2) for each, shape in zip(sections, shapes, strict=True)), parts[1]]


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
