"""Shows at start that our views read what vLLM writes. A view that is wrong gives fluent, wrong text and no error.

An attention back end writes a pattern into two blocks with its own cache write. A recurrent layer has no such call, so
its pattern goes through the tensors that vLLM has bound to it.
"""

import torch
import vllm
from torch import Tensor
from vllm.model_executor.layers.mamba.mamba_utils import is_conv_state_dim_first
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from disagg.connectors.vllm.layers import Layer
from disagg.connectors.vllm.memory import Cache
from disagg.errors import DisaggError

_SCALE_BYTES = 4


@torch.inference_mode()
def prove(cache: Cache, dtype: torch.dtype) -> None:
    """`dtype` is the one that the model computes in. The blocks are left as zeros, as they were found."""
    blocks, random = [cache.blocks - 1, 0], torch.Generator().manual_seed(0)
    for layer in cache.layers:
        views, table = cache.views[layer.name], cache.table(layer.group.name, blocks).tolist()
        try:
            if layer.group.per_token:
                written = _write_kv(layer, blocks, dtype, random)
                read = _decode(layer, _rows({name: view[table] for name, view in views.items()}))
            else:
                written = _write_state(layer, blocks, random)
                read = _flat_state([view[table] for view in views.values()])
            problem = (
                None if torch.equal(read.float().round().cpu(), written) else "it reads other values than vLLM wrote"
            )
        except (AttributeError, TypeError, RuntimeError) as error:
            problem = f"{type(error).__name__}: {error}"
        if problem:
            remedy = "--dtype float32" if next(iter(views.values())).is_cpu else "another --attention-backend"
            raise DisaggError(
                f"the connector's view of {layer.name} ({type(getattr(layer.module, 'impl', layer.module)).__name__}) "
                f"does not hold in vLLM {vllm.__version__}, since {problem}; try {remedy}, or a version that "
                "docs/vllm.md lists"
            )
        for view in views.values():
            for block in table:
                view[block].zero_()


def _pattern(shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    """Whole numbers that every format holds, none of them zero."""
    return torch.tensor([-3.0, -2, -1, 1, 2, 3])[torch.randint(6, shape, generator=random)]


def _write_kv(layer: Layer, blocks: list[int], dtype: torch.dtype, random: torch.Generator) -> Tensor:
    """Gives the pattern, as [token, head, K and then V]."""
    module, spec, device = layer.module, layer.spec, layer.module.kv_cache.device
    slots = (torch.tensor(blocks)[:, None] * spec.block_size + torch.arange(spec.block_size)).flatten().to(device)
    pattern = _pattern((len(slots), spec.num_kv_heads, spec.head_size + spec.head_size_v), random)

    def scaled(part: Tensor, scale: Tensor) -> Tensor:
        factor = scale.view(-1, 1).to(device) if spec.kv_quant_mode.name == "FP8_PER_TENSOR" else 1
        return (part.to(device) * factor).to(dtype)

    if type(spec) is MLAAttentionSpec:
        latent, rope = (scaled(part, module._k_scale) for part in pattern.tensor_split([module.kv_lora_rank], 2))
        module.impl.do_kv_cache_update(
            latent[:, 0], rope, module.kv_cache, slots, module.kv_cache_dtype, module._k_scale
        )
    else:
        k, v = pattern.tensor_split([spec.head_size], 2)
        module.impl.do_kv_cache_update(
            module, scaled(k, module._k_scale), scaled(v, module._v_scale), module.kv_cache, slots
        )
    return pattern


def _rows(views: dict[str, Tensor]) -> Tensor:
    """As [token, head, content]."""
    if len(views) == 1:
        return next(iter(views.values())).flatten(0, 1)
    return torch.cat((views["k"].permute(0, 1, 4, 2, 3), views["v"].transpose(2, 3)), -1).flatten(0, 2)


def _decode(layer: Layer, rows: Tensor) -> Tensor:
    format = layer.spec.kv_quant_mode.name
    if format == "NONE":
        return rows
    fp8 = torch.float8_e5m2 if "e5m2" in layer.module.kv_cache_dtype else torch.float8_e4m3fn
    if format == "FP8_PER_TENSOR":
        return rows.view(fp8)
    values, scales = rows.view(torch.uint8).unflatten(2, (2, -1)).tensor_split([-_SCALE_BYTES], 3)
    values = values.view(torch.int8 if format.startswith("INT8") else fp8)
    return (values.float() * scales.contiguous().view(torch.float32)).flatten(2)


def _write_state(layer: Layer, blocks: list[int], random: torch.Generator) -> Tensor:
    """Gives the pattern as `_flat_state` does."""
    conv, state = layer.module.kv_cache
    window = (conv.transpose(1, 2) if is_conv_state_dim_first() else conv)[:, : layer.group.components[0].shape[0]]
    patterns = [_pattern((len(blocks), *tensor.shape[1:]), random) for tensor in (window, state)]
    for tensor, pattern in zip((window, state), patterns, strict=True):
        tensor[blocks] = pattern.to(tensor)
    return torch.cat([pattern.flatten(1) for pattern in patterns], 1)


def _flat_state(views: list[Tensor]) -> Tensor:
    """For each slot, the conv window as [row, channel] and then the state."""
    *sections, state = views
    window = torch.cat([section.transpose(1, 2).flatten(2) for section in sections], 2)
    return torch.cat((window.flatten(1).float(), state.flatten(1).float()), 1)
