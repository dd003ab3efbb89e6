"""Each model family's cache, read from the keys of its config."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

from disagg.errors import DisaggError
from disagg.geometry import kinds
from disagg.geometry.config import Config
from disagg.geometry.kinds import Dtypes
from transceiver.cache import CacheSpec, Group

_MIXERS = {
    "full_attention": "attention",
    "attention": "attention",
    "linear_attention": "recurrent",
    "mamba": "recurrent",
}


def describe(config: Config, dtypes: Dtypes) -> CacheSpec:
    if config.family not in FAMILIES:
        raise DisaggError(f"the model type {config.family[:60]!r} is not supported; use one of {', '.join(FAMILIES)}")
    return FAMILIES[config.family](config, dtypes)


def _llama(config: Config, dtypes: Dtypes) -> CacheSpec:
    return _spec(config, dtypes, ["attention"] * config.layers)


def _mistral(config: Config, dtypes: Dtypes) -> CacheSpec:
    """Every layer has the window, if there is one. Ministral's `layer_types` may exempt some."""
    layers = ["window"] * config.layers
    if config.family == "ministral" and config.values.get("layer_types"):
        layers = _layer_types(config, {"full_attention": "attention", "sliding_attention": "window"})
    window = config.size("sliding_window", default=0 if "sliding_window" in config.values else 4096)
    return _spec(config, dtypes, layers if window else ["attention"] * config.layers, window=window)


def _nemotron_h(config: Config, dtypes: Dtypes) -> CacheSpec:
    if config.values.get("layers_block_type"):
        layers = config.kinds("layers_block_type", {**_MIXERS, "moe": "", "mlp": ""})
    else:
        layers = config.kinds("hybrid_override_pattern", {"M": "recurrent", "*": "attention", "E": "", "-": ""})
    mamba = kinds.mamba2(
        _where(layers, "recurrent"),
        dtypes,
        heads=config.size("mamba_num_heads"),
        head_dim=config.size("mamba_head_dim"),
        groups=config.size("mamba_n_groups", "n_groups"),
        d_state=config.size("ssm_state_size"),
        kernel=config.size("mamba_d_conv", "conv_kernel"),
    )
    return _spec(config, dtypes, layers, mamba, head_dim=config.size("head_dim", "attention_head_dim", default=128))


def _qwen3_next(config: Config, dtypes: Dtypes) -> CacheSpec:
    if config.values.get("layer_types"):
        layers = _layer_types(config)
    else:
        interval = config.size("full_attention_interval", default=4)
        layers = ["recurrent" if (layer + 1) % interval else "attention" for layer in range(config.layers)]
    delta = kinds.gated_delta(
        _where(layers, "recurrent"),
        dtypes,
        heads=config.size("linear_num_value_heads"),
        value_dim=config.size("linear_value_head_dim"),
        key_heads=config.size("linear_num_key_heads"),
        key_dim=config.size("linear_key_head_dim"),
        kernel=config.size("linear_conv_kernel_dim"),
    )
    return _spec(config, dtypes, layers, delta, head_dim=config.size("head_dim", default=256))


def _granite(config: Config, dtypes: Dtypes) -> CacheSpec:
    layers, heads = _layer_types(config), config.size("mamba_n_heads")
    mamba = kinds.mamba2(
        _where(layers, "recurrent"),
        dtypes,
        heads=heads,
        head_dim=config.size("mamba_expand") * config.size("hidden_size") // heads,
        groups=config.size("mamba_n_groups"),
        d_state=config.size("mamba_d_state"),
        kernel=config.size("mamba_d_conv"),
    )
    return _spec(config, dtypes, layers, mamba)


def _layer_types(config: Config, meanings: Mapping[str, str] = _MIXERS) -> list[str]:
    layers = config.kinds("layer_types", meanings)
    if len(layers) != config.layers:
        raise DisaggError(f"config.json has {len(layers)} layer_types for {config.layers} layers; make them agree")
    return layers


def _where(layers: Sequence[str], kind: str) -> list[int]:
    return [index for index, each in enumerate(layers) if each == kind]


def _spec(
    config: Config, dtypes: Dtypes, layers: Sequence[str], *recurrent: Group, head_dim: int = 0, window: int = 0
) -> CacheSpec:
    heads = config.size("num_attention_heads")
    attention = partial(
        kinds.attention,
        dtypes=dtypes,
        heads=heads,
        kv_heads=config.size("num_key_value_heads", default=heads),
        head_dim=head_dim or config.size("head_dim", default=0) or config.size("hidden_size") // heads,
    )
    groups = (attention(_where(layers, "attention")), attention(_where(layers, "window"), window=window), *recurrent)
    return CacheSpec(len(layers), tuple(group for group in groups if group.layers))


FAMILIES: dict[str, Callable[[Config, Dtypes], CacheSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _mistral,
    "nemotron_h": _nemotron_h,
    "qwen3_next": _qwen3_next,
    "qwen3_5": _qwen3_next,
    "qwen3_5_moe": _qwen3_next,
    "granitemoehybrid": _granite,
}
