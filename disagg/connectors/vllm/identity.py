"""What two vLLM servers must have in common before they exchange a cache: their config, and every weight."""

import socket
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist
from vllm.distributed import get_world_group

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.config import facts, load_config
from disagg.models.checkpoint import indexed_files
from disagg.models.digest import Share, check_older, stamps, weights_digest

_FORMATS = ("auto", "hf", "safetensors", "fastsafetensors", "instanttensor", "runai_streamer", "mistral", "dummy")
"""The values of `--load-format` with which we know what vLLM has loaded."""


def identity(config: Any) -> dict[str, str]:
    """Every rank of the server calls it together, after vLLM has loaded the weights."""
    model, load_format = config.model_config, str(config.load_config.load_format)
    local = hub.local_path(model.model)
    folder = local or hub.cached(model.model, model.revision)
    values = load_config(str(folder)).values | {"overrides": model.hf_overrides or None, "engine": "vLLM on the CPU"}
    files = loaded_files(folder, load_format)
    weights = "dummy" if load_format == "dummy" else weights_digest(files, _among_neighbours(files))
    if local:
        check_older(files, psutil.Process().create_time())
    return facts(values) | {"weights": weights, "quantization": str(model.quantization)}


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

    def gather(value: Any) -> list[Any]:
        values = [None] * world.world_size
        dist.all_gather_object(values, value, world.cpu_group)
        return values

    place = socket.gethostname(), stamps(files)
    ranks = [rank for rank, other in enumerate(gather(place)) if other == place]

    def gather_neighbours(value: Any) -> list[Any]:
        return [each for rank, each in enumerate(gather(value)) if rank in ranks]

    return Share(ranks.index(world.rank_in_group), len(ranks), gather_neighbours)
