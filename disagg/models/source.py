"""Opens a model for the workers: its files, its settings as `transformers` reads them, and its identity."""

import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from disagg.errors import DisaggError
from disagg.geometry import hub
from disagg.geometry.builtin import GEOMETRIES
from disagg.geometry.config import QUANTISATION_FILE, Config, facts, load_config, model_type, read_json
from disagg.geometry.dtypes import state_dtype
from disagg.geometry.families import describe
from disagg.geometry.kinds import Dtypes
from disagg.models import tokenizer
from disagg.models.checkpoint import Checkpoint
from disagg.models.decoder import Model, verify
from disagg.models.digest import stamps, weights_digest
from disagg.models.families import FAMILIES


def open_model(name: str, device: str, dtype: str | None = None, state: str | None = None) -> Model:
    """Check all that can be checked with no weights in memory. By default a CPU computes in fp32."""
    folder = hub.local_path(name)
    if (folder and not folder.is_dir()) or (not folder and name.lower() in map(str.lower, GEOMETRIES)):
        raise DisaggError(f"{name!r} has no weights; give the model's folder or its Hugging Face id")
    # Refuse what we cannot run before gigabytes are fetched.
    raw = load_config(name)
    describe(raw, Dtypes())
    if not {raw.family, f"{raw.family}_text"} & FAMILIES.keys():
        raise DisaggError(
            f"the workers cannot run a {raw.family} model, though `plan` and the transceiver know its cache"
        )
    if raw.values.get("quantization_config") or (raw.folder and (raw.folder / QUANTISATION_FILE).exists()):
        raise DisaggError(f"{name!r} is quantised; use a bf16, fp16 or fp32 checkpoint")
    folder = (folder or hub.fetch(name, [*tokenizer.FILES, "model*.safetensors"])).resolve()

    whole = _transformers_config(folder)
    text = whole.get_text_config()
    try:
        values = text.to_dict() | {"rope": _rope(text)}
    except (TypeError, KeyError, ValueError, ArithmeticError) as error:
        raise DisaggError(f"config.json has unusable RoPE settings ({error}); mend it or fetch it again") from error
    values["tie_word_embeddings"] = any(getattr(config, "tie_word_embeddings", False) for config in (whole, text))
    stored = str(text.dtype or whole.dtype or "bfloat16").removeprefix("torch.")
    dtype = dtype or ("float32" if device == "cpu" else stored)
    spec = describe(Config(values), Dtypes(dtype, dtype, state or state_dtype(raw)))
    checkpoint = Checkpoint(folder)
    model = Model(
        folder, SimpleNamespace(**values), spec, dtype, _stop_tokens(folder, text), {}, stamps(checkpoint.files)
    )
    verify(model, checkpoint)
    model.identity.update(weights=weights_digest(checkpoint.files), **facts(values))
    return model


def _transformers_config(folder: Path) -> Any:
    transformers.logging.set_verbosity_error()
    values = read_json(folder / "config.json")
    values["model_type"] = model_type(values)
    try:
        return transformers.CONFIG_MAPPING[values["model_type"]].from_dict(_floats(values))
    except Exception as error:  # Its validators raise many kinds.
        raise DisaggError(f"transformers refuses this config.json ({error}); mend it or fetch it again") from error


def _floats(values: dict[str, Any]) -> dict[str, Any]:
    """`transformers` saves infinity as {"__float__": "Infinity"}."""
    return json.loads(json.dumps(values), object_hook=lambda d: float(d["__float__"]) if "__float__" in d else d)


def _rope(config: Any) -> tuple[list[float], float] | None:
    """Each pair's angle per position, and the factor on the sines and cosines."""
    parameters = getattr(config, "rope_parameters", None)
    if not parameters:
        return None
    kind = parameters["rope_type"]
    if kind in ("linear", "dynamic", "yarn", "llama3"):
        frequencies, factor = ROPE_INIT_FUNCTIONS[kind](config)
        return frequencies.tolist(), float(factor)
    if kind != "default":
        raise DisaggError(f"the RoPE type {kind!r} is not supported; use default, linear, dynamic, yarn or llama3")
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    width = int(head_dim * parameters.get("partial_rotary_factor", 1.0))
    return (1.0 / parameters["rope_theta"] ** (torch.arange(0, width, 2) / width)).tolist(), 1.0


def _stop_tokens(folder: Path, config: Any) -> tuple[int, ...]:
    path = folder / "generation_config.json"
    tokens = read_json(path).get("eos_token_id") if path.exists() else None
    tokens = config.eos_token_id if tokens is None else tokens
    return tuple(token for token in (tokens if isinstance(tokens, list) else [tokens]) if isinstance(token, int))
