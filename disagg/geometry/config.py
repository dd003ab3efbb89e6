"""Finds and reads a model's `config.json`."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.builtin import GEOMETRIES

QUANTISATION_FILE = "hf_quant_config.json"
MAX_CONFIG_BYTES = 4 << 20
QUANTISATION_KEYS = ("quantization_config", "compression_config")
MAX_LAYERS = 4096
MAX_SIZE = 1 << 24
_NOT_MATHEMATICS = {"_name_or_path", "transformers_version", "architectures", "auto_map", "dtype", "use_cache"}


class Config:
    """A text model's settings, with checked access."""

    def __init__(self, values: Mapping[str, Any], folder: Path | None = None) -> None:
        self.folder = folder
        """Where the model's other files are, if it has any."""
        text = values.get("text_config")
        self.values = dict(values)
        if isinstance(text, dict):
            # A text model with no dtype or quantisation of its own has the whole model's.
            inherited = ("dtype", *QUANTISATION_KEYS)
            self.values |= {name: value for name, value in text.items() if value or not name.endswith(inherited)}
        self.family = str(model_type(self.values)).removesuffix("_text")

    def size(self, *names: str, default: int | None = None, least: int = 1, most: int = MAX_SIZE) -> int:
        """The first of these keys that is set."""
        for name in names:
            value = self.values.get(name)
            if value is None:
                continue
            if type(value) not in (int, float) or not least <= value <= most or value != int(value):
                rule = f"it must be a whole number from {least} to {most}"
                raise DisaggError(f"config.json has {name}={value!r:.40}; {rule}")
            return int(value)
        if default is None:
            raise DisaggError(f"config.json has no {' or '.join(names)}; use the model's whole config.json")
        return default

    @property
    def layers(self) -> int:
        return self.size("num_hidden_layers", most=MAX_LAYERS)

    def numbers(self, name: str, least: int, most: int) -> list[int]:
        entries = self.values.get(name)
        if not isinstance(entries, list) or len(entries) > MAX_LAYERS or None in entries:
            raise DisaggError(f"config.json needs {name}, as a list of layers")
        return [Config({name: entry}).size(name, least=least, most=most) for entry in entries]

    def kinds(self, name: str, meanings: Mapping[str, str]) -> list[str]:
        """Translate a list, or a pattern, that has an entry for each layer."""
        entries = self.values.get(name)
        if not isinstance(entries, list | str) or not 0 < len(entries) <= MAX_LAYERS:
            raise DisaggError(f"config.json needs {name}, with an entry for each of 1 to {MAX_LAYERS} layers")
        for entry in entries:
            if not isinstance(entry, str) or entry not in meanings:
                raise DisaggError(f"config.json has {entry!r:.40} in {name}; this family has {', '.join(meanings)}")
        return [meanings[entry] for entry in entries]


def model_type(values: Mapping[str, Any]) -> Any:
    """`transformers` takes a Mistral with `layer_types` for a Ministral, some of whose layers may have no window."""
    return (
        "ministral" if values.get("model_type") == "mistral" and "layer_types" in values else values.get("model_type")
    )


def load_config(model: str) -> Config:
    """`model` is a config file, a folder, a built-in geometry's name or a Hugging Face id."""
    path = hub.local_path(model)
    if path is None:
        for name, values in GEOMETRIES.items():
            if name.lower() == model.lower():
                return Config(values)
        if "/" not in model:
            raise DisaggError(
                f"{model!r} is no file, folder or built-in geometry; give a Hugging Face id or {', '.join(GEOMETRIES)}"
            )
        path = hub.fetch(model, ["config.json", QUANTISATION_FILE])
    file = path / "config.json" if path.is_dir() else path
    return Config(read_json(file), file.parent if file.name == "config.json" else None)


def read_json(path: Path, limit: int = MAX_CONFIG_BYTES) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
        if len(data) > limit:
            raise DisaggError(f"{str(path)!r} is over {limit >> 20} MiB; give a model's config.json")
        values = json.loads(data)
    except OSError as error:
        raise DisaggError(f"cannot read {str(path)!r} ({error.strerror}); give a model's folder or id") from error
    except (ValueError, RecursionError) as error:
        raise DisaggError(f"{str(path)!r} is not valid JSON ({error}); mend it or fetch it again") from error
    if not isinstance(values, dict):
        raise DisaggError(f"{str(path)!r} does not hold a JSON object; give a model's config.json")
    return values


def facts(values: dict[str, Any]) -> dict[str, str]:
    """What two sides must agree on, each short enough to name in an error."""
    texts = {name: json.dumps(value, sort_keys=True) for name, value in values.items() if name not in _NOT_MATHEMATICS}
    return {
        f"config.{name}": text if len(text) <= 200 else hashlib.sha256(text.encode()).hexdigest()[:16]
        for name, text in texts.items()
    }
