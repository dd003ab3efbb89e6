"""How many requests a pair of workers would hold, and what they would ask of the link. No model is loaded."""

import math
from contextlib import suppress
from dataclasses import dataclass

from disagg.engine.options import POOL_SHARE, Options
from disagg.engine.roles import Role
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.builtin import PARAMETERS
from disagg.geometry.config import read_json
from transceiver import DEFAULT_BUFFER_BYTES, CacheSpec, Layout

RUNTIME_BYTES = 1 << 30
"""Assumed for a rank's CUDA context and libraries."""
BUFFERED_SECONDS = 0.01
_INDEX = "model.safetensors.index.json"


@dataclass(frozen=True)
class Side:
    """For the rank that holds the most."""

    pool_bytes: int
    request_bytes: int
    requests: int


def default_pool(gpu_bytes: int, weight_bytes: int, layout: Layout) -> int:
    """What a worker would take, with a GPU for each rank."""
    return int(POOL_SHARE["cuda"] * max(gpu_bytes - RUNTIME_BYTES - weight_bytes / layout.ranks, 0))


def side(spec: CacheSpec, layout: Layout, role: Role, pool_bytes: int, tokens: int, max_tokens: int) -> Side:
    sizing = Sizing(spec, layout, role, Options(), pool_bytes)
    return Side(pool_bytes, *sizing.room(tokens, max_tokens))


def buffer_bytes(link_rate: float) -> int:
    """Enough to keep the link busy while a rank's thread is away, within the defaults for the CPU and a GPU."""
    wanted = 1 << math.ceil(math.log2(link_rate * BUFFERED_SECONDS + 1))
    return min(max(wanted, DEFAULT_BUFFER_BYTES["cpu"]), DEFAULT_BUFFER_BYTES["cuda"])


def weight_bytes(model: str, item_bytes: int) -> int | None:
    """As stored, or for a built-in geometry in the given dtype. None if the files do not tell."""
    folder = hub.local_path(model)
    if not folder and "/" not in model:
        return next(int(count * item_bytes) for name, count in PARAMETERS.items() if name.lower() == model.lower())
    if folder and not folder.is_dir():
        return None
    if folder and (files := list(folder.glob("model*.safetensors"))):
        return sum(path.stat().st_size for path in files)
    with suppress(DisaggError, KeyError, TypeError, ValueError):
        return int(read_json((folder or hub.fetch(model, [_INDEX])) / _INDEX, 64 << 20)["metadata"]["total_size"])
    return None
