"""What two vLLM servers must have in common before they exchange a cache: their config, every weight and any scales."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import vllm
from vllm.distributed import get_pp_group, get_tp_group, get_world_group

from disagg.connectors.vllm.layers import Layer, gather
from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.config import facts, load_config
from disagg.models.checkpoint import indexed_files
from disagg.models.digest import Share, check_older, stamps, weights_digest

_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral")
"""The values of `--load-format` with which we know what vLLM has loaded."""
_MODEL_SETTINGS = ("hf_overrides", "model_impl", "disable_sliding_window")
_MEDIA_SETTINGS = ("mm_processor_kwargs", "media_io_kwargs", "video_pruning_rate", "video_pruning_method")


def identity(config: Any, layers: Sequence[Layer]) -> dict[str, str]:
    """Every rank of the server calls it together, after vLLM has loaded the weights."""
    model, load_format = config.model_config, str(config.load_config.load_format)
    local = hub.local_path(model.model)
    folder = local or hub.cached(model.model, model.revision)
    values = load_config(model.hf_config_path or str(folder)).values | _settings_that_change_kv(model)
    files = [] if load_format == "dummy" else loaded_files(folder, load_format)
    weights = weights_digest(files, _among_neighbours(files)) if files else "dummy"
    if local:
        check_older(files, psutil.Process().create_time())
    # No check at start can show that two versions mean the same by a square state, or by the order of K's channels.
    engine = f"vLLM {vllm.__version__.partition('+')[0]} on {config.device_config.device_type}"
    own = {"engine": engine, "weights": weights, "quantization": str(model.quantization)}
    return own | facts(values) | _kv_formats(layers)


def _settings_that_change_kv(model: Any) -> dict[str, Any]:
    found = {name: getattr(model, name) or None for name in _MODEL_SETTINGS}
    found |= {name: getattr(model.multimodal_config, name, None) or None for name in _MEDIA_SETTINGS}
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # vLLM takes the long factors for every token if any could need them.
        found["max_model_len is beyond short RoPE"] = model.max_model_len > rope["original_max_position_embeddings"]
    return found


def _kv_formats(layers: Sequence[Layer]) -> dict[str, str]:
    """Quantised KV is bytes to the transceiver. A scale of a whole layer, or of a head, does not travel with it."""
    own = {}
    for layer in layers:
        if layer.group.per_token and not layer.group.optional and layer.spec.kv_quant_mode.name != "NONE":
            module = layer.module
            format = "fp8_e4m3" if module.kv_cache_dtype == "fp8" else module.kv_cache_dtype
            own[layer.group.layers[0]] = format, module._k_scale.flatten().tolist(), module._v_scale.flatten().tolist()
    found: dict[str, str] = {}
    for stage in gather(gather(own, get_tp_group()), get_pp_group()):
        for number, (format, _, _) in stage[0].items():
            k, v = (list(dict.fromkeys(scale for rank in stage for scale in rank[number][side])) for side in (1, 2))
            found[f"the KV format of layer {number}"] = f"{format} with the scales {k} and {v}"
    return found


def loaded_files(folder: Path, load_format: str) -> list[Path]:
    """As vLLM's loader chooses: Mistral's own files before the others, and of those the ones that an index lists."""
    if load_format not in _FORMATS:
        raise DisaggError(f"the connector cannot tell which weights --load-format {load_format} reads; use safetensors")
    files, index = sorted(folder.glob("consolidated*.safetensors")), folder / "consolidated.safetensors.index.json"
    if not files or load_format not in ("auto", "mistral"):
        files, index = sorted(folder.glob("*.safetensors")), folder / "model.safetensors.index.json"
    if not files:
        raise DisaggError(f"{str(folder)!r} has no safetensors files, and the connector needs them; convert the model")
    return indexed_files(index) if index.exists() else files


def _among_neighbours(files: list[Path]) -> Share:
    """Ranks that see the same files split the reading. The others' files get a digest of their own, to compare."""
    world = get_world_group()

    place = socket.gethostname(), stamps(files)
    ranks = [rank for rank, other in enumerate(gather(place, world)) if other == place]

    def gather_neighbours(value: Any) -> list[Any]:
        return [each for rank, each in enumerate(gather(value, world)) if rank in ranks]

    return Share(ranks.index(world.rank_in_group), len(ranks), gather_neighbours)
