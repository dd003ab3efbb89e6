"""vLLM's cached layers, as a description for the transceiver.

vLLM groups its layers by their number, so two servers may group them differently. Each of our groups is the layers of
one kind in one of its groups.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from vllm.distributed import get_pp_group, get_tp_group
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.kv_cache_interface import FullAttentionSpec, MambaSpec, MLAAttentionSpec, SlidingWindowSpec

from disagg.connectors.vllm.blocks import is_state, window_of
from disagg.connectors.vllm.settings import unchecked_error
from disagg.geometry.config import Config
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from transceiver import CacheSpec, Component, Group, Layout, Shard

CPU_TILE = 32
_MIXERS = ("MAMBA2", "GDN_ATTN")
_FORMATS = ("NONE", "FP8_PER_TENSOR", "FP8_PER_TOKEN_HEAD", "INT8_PER_TOKEN_HEAD")
"""In these, the bytes of one head at one token lie together, and mean the same wherever they lie."""


@dataclass(frozen=True)
class Layer:
    name: str
    module: Any
    spec: Any
    table: int
    """The index of its cache group in vLLM."""
    group: Group
    """Ours, with only this layer in it."""


def tile_of(config: Any, groups: Sequence[Any]) -> int:
    """How many tokens the transceiver is told are one.

    The CPU back end holds K as [dim, token], which moves in whole cache lines only that way. A window may begin
    anywhere, so it needs single tokens.
    """
    plain = all(type(group.kv_cache_spec) in (FullAttentionSpec, MambaSpec) for group in groups)
    return CPU_TILE if config.device_config.device_type == "cpu" and plain else 1


def layers_of(config: Any, groups: Sequence[Any], tile: int) -> list[Layer]:
    """This rank's."""
    modules, layers = config.compilation_config.static_forward_context, list[Layer]()
    total, drafts = config.model_config.get_total_num_hidden_layers(), 0
    tables = {name: index for index, group in enumerate(groups) for name in group.layer_names}
    for name in (name for name in modules if name in tables):
        module, spec = modules[name], groups[tables[name]].kv_cache_spec
        if getattr(module, "kv_sharing_target_layer_name", None):
            continue
        spec = getattr(spec, "kv_cache_specs", {}).get(name, spec)
        number = extract_layer_index(name)
        if module.is_draft_layer or number >= total or "mtp" in name.split("."):
            group, number = _draft(config, module, spec, tile), total + drafts
            drafts += 1
        else:
            group = (
                _state(config, spec) if is_state(spec) else _attention(config, config.model_config, module, spec, tile)
            )
        group = replace(group, name=f"{group.name} {tables[name]}", kind=group.name, layers=(number,))
        layers.append(Layer(name, module, spec, tables[name], group))
    return sorted(layers, key=lambda layer: layer.group.layers)


def gather(value: Any, ranks: Any) -> list[Any]:
    """From each member of one of vLLM's process groups."""
    values = [None] * ranks.world_size
    torch.distributed.all_gather_object(values, value, ranks.cpu_group)
    return values


def shard_of(config: Any, layers: Sequence[Layer]) -> tuple[Shard, list[int]]:
    """With the index of each group's table. Every rank calls it together, since each knows only its own stage."""
    tp, pp = get_tp_group(), get_pp_group()
    start, stop = config.model_config.get_layers_start_end_indices(config.parallel_config)
    sizes, stages = zip(*gather((stop - start, [(each.table, each.group) for each in layers]), pp), strict=True)
    groups: dict[tuple[int, str], Group] = {}
    for table, group in (entry for stage in stages for entry in stage):
        known = groups.get((table, group.name))
        groups[table, group.name] = replace(group, layers=known.layers + group.layers) if known else group
    spec, layout = CacheSpec(sum(sizes), tuple(groups.values())), Layout(tp.world_size, len(sizes), sizes)
    return Shard(spec, layout, pp.rank_in_group * tp.world_size + tp.rank_in_group), [table for table, _ in groups]


def _attention(config: Any, model: Any, module: Any, spec: Any, tile: int) -> Group:
    if type(spec) not in (FullAttentionSpec, SlidingWindowSpec, MLAAttentionSpec):
        raise unchecked_error(type(spec).__name__)
    if not hasattr(module, "impl"):
        raise unchecked_error(type(module).__name__)
    if spec.kv_quant_mode.name not in _FORMATS or "ds_mla" in module.kv_cache_dtype:
        raise unchecked_error(f"a KV cache in {module.kv_cache_dtype}")
    dtype, units, window = _name(spec.dtype), model.get_total_num_kv_heads(), window_of(spec)
    width = spec.state_content_size_bytes // spec.dtype.itemsize
    if type(spec) is MLAAttentionSpec:
        kind, components = "MLA", [Component("latent", dtype, 1, (width,))]
    else:
        kind, components = f"window of {window}" if window else "attention", [Component("kv", dtype, units, (width,))]
        if config.device_config.device_type == "cpu":
            shapes = {"k": (spec.head_size, tile), "v": (tile, spec.head_size_v)}
            components = [Component(name, dtype, units, shape) for name, shape in shapes.items()]
    return Group(kind, (), model.hf_text_config.num_attention_heads, True, tuple(components), window)


def _draft(config: Any, module: Any, spec: Any, tile: int) -> Group:
    """Its name holds its shape, so between drafters that differ it does not travel."""
    drafter = config.speculative_config
    if is_state(spec) or drafter.draft_tensor_parallel_size not in (None, get_tp_group().world_size):
        raise unchecked_error("a drafter with recurrent layers, or with a TP of its own")
    group = _attention(config, drafter.draft_model_config, module, spec, tile)
    layers = drafter.draft_model_config.get_total_num_hidden_layers()
    shapes = [(part.units, *part.shape) for part in group.components]
    return replace(group, name=f"{drafter.method} {group.name} {layers} {group.heads} {shapes}", optional=True)


def _state(config: Any, spec: Any) -> Group:
    if spec.mamba_type.name not in _MIXERS or len(spec.shapes) != 2:
        raise unchecked_error(f"{spec.mamba_type.name} layers that hold {len(spec.shapes)} tensors")
    # vLLM's shapes hide which groups are replicated, so the model's config gives the geometry.
    whole = describe(Config(config.model_config.hf_text_config.to_dict()), Dtypes("float32", *map(_name, spec.dtypes)))
    (group,) = (group for group in whole.groups if not group.per_token)
    state = replace(group.components[-1], shape=tuple(spec.shapes[1][1:]))
    return replace(group, components=(*group.components[:-1], state))


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
