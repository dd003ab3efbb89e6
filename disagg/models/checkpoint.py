"""A folder of safetensors files, as one table of tensors under today's `transformers` names."""

import re
from pathlib import Path
from typing import Any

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


class Checkpoint:
    """The files are mapped, so reading a slice touches only that slice."""

    def __init__(self, folder: Path) -> None:
        self.files = _files(folder)
        self._tensors: dict[str, tuple[Any, str]] = {}
        for file in map(open_file, self.files):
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

    def _add(self, file: Any, stored: str) -> None:
        if (dtype := file.get_slice(stored).get_dtype()) not in _FLOATS:
            raise DisaggError(f"the weight {stored!r} is quantised ({dtype}); use a bf16, fp16 or fp32 checkpoint")
        self._tensors[usual_name(stored)] = (file, stored)


def usual_name(stored: str) -> str:
    for pattern, replacement in _RENAMED:
        stored = pattern.sub(replacement, stored)
    return stored


def open_file(path: Path) -> Any:
    try:
        return safe_open(path, "pt")
    except (SafetensorError, OSError) as error:
        raise DisaggError(f"cannot read {str(path)!r} ({error}); fetch the model again") from error


def indexed_files(index: Path) -> list[Path]:
    names = read_json(index, _MAX_INDEX_BYTES).get("weight_map")
    if not isinstance(names, dict) or not names:
        raise DisaggError(f"{str(index)!r} has no weight_map; fetch the model again")
    return [index.parent / name for name in sorted(set(map(str, names.values())))]


def _files(folder: Path) -> list[Path]:
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists():
        return [whole]
    if not index.exists():
        raise DisaggError(f"the weights are missing: {str(folder)!r} has no model.safetensors; fetch or convert them")
    return indexed_files(index)
