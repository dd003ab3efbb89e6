"""A folder of safetensors files, as one table of tensors under today's `transformers` names."""

import hashlib
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from disagg.errors import DisaggError
from disagg.geometry.config import read_json

_SKIPPED = re.compile(r"^(model\.)?(mtp|visual)\.|\.rotary_emb\.inv_freq$")
_RENAMED = (
    (re.compile(r"^(backbone|model\.language_model)\."), "model."),
    (re.compile(r"^model\.embeddings?\."), "model.embed_tokens."),
    (re.compile(r"^model\.norm_f\."), "model.norm."),
    (re.compile(r"(?<=block_sparse_moe\.)input_linear\.weight$"), "experts.gate_up_proj"),
    (re.compile(r"(?<=block_sparse_moe\.)output_linear\.weight$"), "experts.down_proj"),
    (re.compile(r"(?<=block_sparse_moe\.router\.)layer\."), ""),
)
_FLOATS = ("F32", "BF16", "F16")
_MAX_INDEX_BYTES = 64 << 20
_SAMPLE = 4096


class Checkpoint:
    """The files are mapped, so reading a slice touches only that slice."""

    def __init__(self, folder: Path, floats_only: bool = True) -> None:
        self.folder, self._floats_only = folder, floats_only
        self._tensors: dict[str, tuple[Any, str]] = {}
        for path in _files(folder):
            try:
                file = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise DisaggError(f"cannot read {str(path)!r} ({error}); fetch the model again") from error
            for stored in file.keys():  # noqa: SIM118
                if not _SKIPPED.search(stored):
                    self._add(file, stored)

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def names(self) -> set[str]:
        return set(self._tensors)

    def stored_name(self, name: str) -> str:
        return self._tensors[name][1]

    def slice(self, name: str) -> Any:
        file, stored = self._tensors[name]
        return file.get_slice(stored)

    def fingerprint(self) -> str:
        """A digest of every tensor's name and of three runs of its values. It tells fine-tunes apart in seconds."""
        digest = hashlib.sha256()
        for name, (file, stored) in sorted(self._tensors.items()):
            values = file.get_tensor(stored).flatten()
            digest.update(name.encode())
            for start in (0, len(values) // 2, max(len(values) - _SAMPLE, 0)):
                digest.update(values[start : start + _SAMPLE].to(torch.float32).numpy())
        return digest.hexdigest()[:16]

    def _add(self, file: Any, stored: str) -> None:
        if (dtype := file.get_slice(stored).get_dtype()) not in _FLOATS and self._floats_only:
            raise DisaggError(f"the weight {stored!r} is quantised ({dtype}); use a bf16, fp16 or fp32 checkpoint")
        name = stored
        for pattern, replacement in _RENAMED:
            name = pattern.sub(replacement, name)
        self._tensors[name] = (file, stored)


def _files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise DisaggError(f"the weights are missing: {str(folder)!r} has no model.safetensors; fetch or convert them")
    names = read_json(index, _MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(names, dict):
        raise DisaggError(f"{str(index)!r} has no weight_map; fetch the model again")
    return [folder / name for name in sorted(set(map(str, names.values())))]
