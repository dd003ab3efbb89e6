"""The transceiver's settings, from `kv_connector_extra_config` and from what vLLM serves."""

import difflib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from disagg.engine.flags import Flags
from disagg.errors import DisaggError
from disagg.service.credentials import read_secrets, require_secret
from disagg.sizes import parse_ports, parse_size
from transceiver import Settings

_DRAFTERS = ("mtp", "eagle", "eagle3", "ngram")
_TEXT, _NUMBER = (str,), (int, float)
_KEYS: dict[str, tuple[str, tuple[type, ...], Callable[[Any], Any]]] = {
    "host": ("host", _TEXT, str),
    "advertise": ("advertise", _TEXT, str),
    "port_range": ("ports", _TEXT, parse_ports),
    "secret_file": ("secrets", _TEXT, lambda path: read_secrets(Path(path))),
    "route": ("route", _TEXT, str),
    "require_transport": ("transport", _TEXT, str),
    "checksum": ("checksum", (bool,), bool),
    "transfer_buffer_size": ("buffer_bytes", (str, int), lambda size: parse_size(str(size))),
    "transfer_timeout": ("timeout", _NUMBER, float),
    "lease": ("lease", _NUMBER, float),
}
"""Each key's field of `Settings`, its JSON types, and how to read it."""


def read_settings(config: Any) -> Settings:
    _refuse_unchecked(config)
    given: dict[str, Any] = {"timeout": Flags.transfer_timeout, "lease": 30.0}
    for key, value in config.kv_transfer_config.kv_connector_extra_config.items():
        if (name := key.replace("-", "_")) not in _KEYS:
            near = difflib.get_close_matches(name, _KEYS, 1, 0)[0]
            raise DisaggError(f"kv_connector_extra_config has no key {key[:60]!r}; did you mean {near!r}?")
        field, kinds, read = _KEYS[name]
        if type(value) not in kinds:
            raise DisaggError(f"{key} in kv_connector_extra_config must be of type {kinds[0].__name__}")
        given[field] = read(value)
    given["secrets"] = given.get("secrets") or read_secrets(None)
    settings = Settings(**given)
    require_secret(settings.secrets, settings.host)
    if settings.host in ("0.0.0.0", "::") and not settings.advertise:
        raise DisaggError(f"other servers cannot dial {settings.host}; give this host's address as host or advertise")
    return settings


def ranks_of(config: Any) -> int:
    """Of one engine."""
    return config.parallel_config.tensor_parallel_size * config.parallel_config.pipeline_parallel_size


def _refuse_unchecked(config: Any) -> None:
    parallel, device = config.parallel_config, config.device_config.device_type
    drafts = config.speculative_config and config.speculative_config.method
    unchecked = {
        f"speculative decoding by {drafts}": drafts and drafts not in _DRAFTERS,
        "context parallelism": parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size > 1,
        "sleep mode": config.model_config.enable_sleep_mode,
        f"the {device} back end's memory": device not in ("cpu", "cuda"),
    }
    for name in filter(unchecked.__getitem__, unchecked):
        raise unchecked_error(name)


def unchecked_error(what: str) -> DisaggError:
    return DisaggError(f"the connector has not been checked with {what}, and so refuses it")
