"""The dtypes that a checkpoint declares for its cache."""

from typing import Any

from disagg.errors import DisaggError
from disagg.geometry.config import QUANTISATION_FILE, QUANTISATION_KEYS, Config, read_json
from disagg.geometry.kinds import Dtypes
from transceiver import CONVERTIBLE_DTYPES

SHORT_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "fp8_e5m2": "float8_e5m2"}
SHORT_NAMES |= {"float": "float32", "half": "float16"}
SHORT_NAMES |= dict.fromkeys(("fp8", "float8", "fp8_e4m3"), "float8_e4m3fn")


def cache_dtypes(config: Config, kv: str | None = None, conv: str | None = None, state: str | None = None) -> Dtypes:
    """Each is the one given, or else the checkpoint's, or else the usual one."""
    conv = conv or _declared(config, ("dtype", "torch_dtype"), "--dtype") or Dtypes().conv
    return Dtypes(kv or _quantised_kv(config) or conv, conv, state or state_dtype(config))


def state_dtype(config: Config) -> str:
    return _declared(config, ("mamba_ssm_cache_dtype", "mamba_ssm_dtype"), "--state-dtype") or Dtypes().state


def _declared(config: Config, keys: tuple[str, ...], flag: str) -> str | None:
    for key in keys:
        if (value := config.values.get(key)) not in (None, "auto"):
            return _known(value, f"config.json has {key}={value!r:.60}", flag)
    return None


def _quantised_kv(config: Config) -> str | None:
    """Most tools declare it in config.json, and older ModelOpt in a file of its own."""
    places = [("config.json", config.values.get(key)) for key in QUANTISATION_KEYS]
    if config.folder and (config.folder / QUANTISATION_FILE).exists():
        places.append((QUANTISATION_FILE, read_json(config.folder / QUANTISATION_FILE)))
    for file, settings in places:
        if name := _kv_scheme(settings) or _kv_scheme(_entry(settings, "quantization")):
            return _known(name, f"{file} declares KV in {name:.60}", "--kv-dtype")
    return None


def _kv_scheme(settings: Any) -> str | None:
    scheme = _entry(settings, "kv_cache_scheme") or _entry(settings, "kv_cache_quant_algo")
    if isinstance(scheme, dict):
        return f"{scheme.get('type')}{scheme.get('num_bits')}"
    # FP8 checkpoints say only that their KV has static scales, and Quark's name the layers whose KV is in fp8.
    if scheme == "static" or _entry(_entry(settings, "export"), "kv_cache_group"):
        return "fp8"
    return str(scheme) if scheme and str(scheme).lower() != "none" else None


def _entry(settings: Any, key: str) -> Any:
    return settings.get(key) if isinstance(settings, dict) else None


def _known(value: Any, declaration: str, flag: str) -> str:
    name = str(value).lower().removeprefix("torch.")
    if (name := SHORT_NAMES.get(name, name)) not in CONVERTIBLE_DTYPES:
        known = ", ".join(CONVERTIBLE_DTYPES)
        raise DisaggError(f"{declaration}, which is not supported; give {flag} with one of {known}")
    return name
