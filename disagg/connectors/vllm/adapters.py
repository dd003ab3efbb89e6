"""What a LoRA adapter adds to a cache's identity. Two servers may give one name to different files."""

import hashlib
import uuid
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import xxhash
from vllm import envs
from vllm.logger import init_logger
from vllm.lora.utils import get_adapter_absolute_path

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.models.digest import check_older, check_unchanged, stamps

_log = init_logger("vllm.disagg")


class _Known(NamedTuple):
    files: list[Path]
    stamps: list[tuple[int, int, int]]
    digest: str


class Adapters:
    def __init__(self, config: Any) -> None:
        self._settings = f"{sorted(config.target_modules or ())} {config.enable_tower_connector_lora}"
        self._known: dict[tuple[int, str], _Known] = {}

    def digest(self, adapter: Any) -> str:
        """If its files may not be those that vLLM has loaded, it matches no other."""
        key = adapter.lora_int_id, adapter.lora_path
        try:
            if key not in self._known:
                self._known[key] = _read(adapter.lora_path)
            files, before, digest = self._known[key]
            check_unchanged(files, before)
        except (DisaggError, OSError) as error:
            _log.warning_once("No cache of the adapter %r can be transferred: %s", adapter.lora_name, str(error))
            return uuid.uuid4().hex
        return f"{digest} {self._settings}"


def _read(path: str) -> _Known:
    folder = Path(get_adapter_absolute_path(path))
    files = [folder / "adapter_config.json", *sorted(folder.glob("adapter_model.*"))]
    if hub.local_path(path) and not envs.VLLM_ALLOW_RUNTIME_LORA_UPDATING:
        check_older(files, psutil.Process().create_time())
    before, digests = stamps(files), []
    for each in files:
        with each.open("rb") as file:
            digests.append(hashlib.file_digest(file, xxhash.xxh3_128).hexdigest())
    return _Known(files, before, " ".join(digests))
