"""Each model family's cache, read from the keys of its config."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from disagg.errors import DisaggError
from disagg.geometry import kinds
from disagg.geometry.config import MAX_LAYERS, MAX_SIZE, Config
from disagg.geometry.kinds import Dtypes
from transceiver import CacheSpec, Group

_MIXERS = {
    "full_attention": "attention",
    "attention": "attention",
    "linear_attention": "recurrent",
    "mamba": "recurrent",
}
_LETTERS = {"M": "recurrent", "*": "attention", "E": "", "-": ""}
_WINDOWS = {"full_attention": "attention", "sliding_attention": "window"}
_FOREIGN_KEYS = {
    "kv_lora_rank": ("deepseek_v2", "deepseek_v3", "kimi_k2", "kimi_linear"),
    "sliding_window": ("mistral", "ministral", "gpt_oss"),
    **dict.fromkeys(("index_topk", "attention_chunk_size", "num_kv_shared_layers", "kv_sharing_modes"), ()),
    **dict.fromkeys(("per_layer_config", "block_configs", "use_bidirectional_attention"), ()),
}
"""Each marks a kind of cache, and is listed with the families that we know to have it."""
_DEFAULTS = {
    "num_key_value_heads": dict.fromkeys(("mistral", "ministral", "nemotron_h", "gpt_oss", "falcon_h1", "jamba"), 8)
    | {"lfm2": 8, "lfm2_moe": 8, "qwen3_next": 2, "qwen3_5": 4, "qwen3_5_moe": 2},
    "sliding_window": {"mistral": 4096, "ministral": 4096},
    "head_dim": {"gpt_oss": 64},
    "mamba_d_ssm": {"falcon_h1": 1024},
}
"""What `transformers` takes for a key that is left out, by family, where that is not what it takes for a null."""


def describe(config: Config, dtypes: Dtypes, drafts: bool = False) -> CacheSpec:
    """With `drafts` it has the layers for multi-token prediction too, which are like the model's attention layers."""
    if config.family not in FAMILIES:
        raise DisaggError(f"the model type {config.family[:60]!r} is not supported; use one of {', '.join(FAMILIES)}")
    defaults = {name: sizes[config.family] for name, sizes in _DEFAULTS.items() if config.family in sizes}
    config = Config(defaults | config.values)
    for name in _foreign_keys(config):
        raise DisaggError(f"config.json has {name}, which changes the cache and is not supported for {config.family}")
    spec = FAMILIES[config.family](config, dtypes)
    return replace(spec, groups=(*spec.groups, _drafts(config, spec))) if drafts else spec


def _foreign_keys(config: Config) -> list[str]:
    """Those that are in force. `transformers` or vLLM would act on them, and this family's description would not."""
    values = config.values
    found = {name for name, families in _FOREIGN_KEYS.items() if values.get(name) and config.family not in families}
    if "sliding_window" in found and (
        values.get("layer_types")
        or values.get("use_sliding_window") is False
        or config.size("sliding_window") >= config.size("max_position_embeddings", default=MAX_SIZE + 1)
    ):
        found.remove("sliding_window")
    return sorted(found) + ["is_causal=false"] * (values.get("is_causal") is False)


def _drafts(config: Config, spec: CacheSpec) -> Group:
    count = config.size("num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", most=MAX_LAYERS)
    mixers = _nemotron_layers(config, "mtp_") or ["attention"]
    if not spec.groups[0].per_token or list(filter(None, mixers)) != ["attention"]:
        raise DisaggError("only layers for multi-token prediction with one attention layer each are supported")
    return kinds.for_drafts(replace(spec.groups[0], layers=tuple(range(spec.layers, spec.layers + count))))


def _llama(config: Config, dtypes: Dtypes) -> CacheSpec:
    if config.values.get("layer_types"):
        _layer_types(config, {"full_attention": "attention"})
    return _spec(config, dtypes, ["attention"] * config.layers)


def _mistral(config: Config, dtypes: Dtypes) -> CacheSpec:
    """Every layer has the window, if there is one. `layer_types` may exempt some."""
    layers = ["window"] * config.layers
    if config.values.get("layer_types"):
        layers = _layer_types(config, _WINDOWS)
    window = config.size("sliding_window", default=0)
    return _spec(config, dtypes, layers if window else ["attention"] * config.layers, window=window)


def _nemotron_h(config: Config, dtypes: Dtypes) -> CacheSpec:
    layers = _nemotron_layers(config) or config.kinds("hybrid_override_pattern", _LETTERS)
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


def _nemotron_layers(config: Config, prefix: str = "") -> list[str]:
    """They are listed under one of three names, or else not at all."""
    words = {**_MIXERS, "moe": "", "mlp": ""}
    for name, meanings in (("layer_types", words), ("layers_block_type", words), ("hybrid_override_pattern", _LETTERS)):
        if config.values.get(prefix + name):
            return config.kinds(prefix + name, meanings)
    return []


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
    layers, inner = _layer_types(config), config.size("mamba_expand") * config.size("hidden_size")
    mamba = _mamba2(config, dtypes, _where(layers, "recurrent"), config.size("mamba_n_heads"), inner)
    return _spec(config, dtypes, layers, mamba)


def _deepseek(config: Config, dtypes: Dtypes) -> CacheSpec:
    return CacheSpec(config.layers, (_latent(config, dtypes, range(config.layers)),))


def _gpt_oss(config: Config, dtypes: Dtypes) -> CacheSpec:
    return _spec(config, dtypes, _layer_types(config, _WINDOWS), window=config.size("sliding_window"))


def _falcon_h1(config: Config, dtypes: Dtypes) -> CacheSpec:
    """Every layer holds both kinds."""
    heads = config.size("mamba_n_heads")
    inner = config.size("mamba_d_ssm", default=0) or config.size("mamba_expand") * config.size("hidden_size")
    mamba = _mamba2(config, dtypes, range(config.layers), heads, inner)
    return _spec(config, dtypes, ["attention"] * config.layers, mamba)


def _kimi_linear(config: Config, dtypes: Dtypes) -> CacheSpec:
    """A published config nests these settings, and its layer lists count from 1. `transformers` saves them flat."""
    nested = config.values.get("linear_attn_config")
    linear = Config(nested if isinstance(nested, dict) else {})
    if config.values.get("layer_types"):
        layers = _layer_types(config)
    else:
        full, delta = (linear.numbers(name, 1, config.layers) for name in ("full_attn_layers", "kda_layers"))
        if sorted(full + delta) != list(range(1, config.layers + 1)):
            raise DisaggError(f"config.json must list each of its {config.layers} layers once, counting from 1")
        layers = ["attention" if layer + 1 in full else "recurrent" for layer in range(config.layers)]
    kda = kinds.kda(
        _where(layers, "recurrent"),
        dtypes,
        heads=linear.size("num_heads", default=0) or config.size("linear_num_heads"),
        head_dim=linear.size("head_dim", default=0) or config.size("linear_head_dim"),
        kernel=linear.size("short_conv_kernel_size", default=0) or config.size("linear_conv_kernel_dim"),
    )
    groups = _latent(config, dtypes, _where(layers, "attention")), kda
    return CacheSpec(config.layers, tuple(group for group in groups if group.layers))


def _jamba(config: Config, dtypes: Dtypes) -> CacheSpec:
    period = config.size("attn_layer_period")
    offset = config.size("attn_layer_offset", least=0, most=period - 1)
    layers = ["attention" if layer % period == offset else "recurrent" for layer in range(config.layers)]
    mamba = kinds.mamba1(
        _where(layers, "recurrent"),
        dtypes,
        width=config.size("mamba_expand") * config.size("hidden_size"),
        d_state=config.size("mamba_d_state"),
        kernel=config.size("mamba_d_conv"),
    )
    return _spec(config, dtypes, layers, mamba)


def _lfm2(config: Config, dtypes: Dtypes) -> CacheSpec:
    if config.values.get("layer_types"):
        layers = _layer_types(config, {"full_attention": "attention", "conv": "recurrent"})
    else:
        full = config.numbers("full_attn_idxs", 0, config.layers - 1)
        layers = ["attention" if layer in full else "recurrent" for layer in range(config.layers)]
    width, kernel = config.size("conv_dim", "hidden_size"), config.size("conv_L_cache")
    return _spec(
        config, dtypes, layers, kinds.short_conv(_where(layers, "recurrent"), dtypes, width=width, kernel=kernel)
    )


def _latent(config: Config, dtypes: Dtypes, layers: Sequence[int]) -> Group:
    width = config.size("kv_lora_rank") + config.size("qk_rope_head_dim")
    return kinds.latent(layers, dtypes, heads=config.size("num_attention_heads"), width=width)


def _mamba2(config: Config, dtypes: Dtypes, layers: Sequence[int], heads: int, inner: int) -> Group:
    if inner % heads:
        raise DisaggError(f"config.json has {heads} Mamba heads for an inner width of {inner}; make them agree")
    return kinds.mamba2(
        layers,
        dtypes,
        heads=heads,
        head_dim=inner // heads,
        groups=config.size("mamba_n_groups"),
        d_state=config.size("mamba_d_state"),
        kernel=config.size("mamba_d_conv"),
    )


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
    "deepseek_v2": _deepseek,
    "deepseek_v3": _deepseek,
    "kimi_k2": _deepseek,
    "gpt_oss": _gpt_oss,
    "falcon_h1": _falcon_h1,
    "kimi_linear": _kimi_linear,
    "jamba": _jamba,
    "lfm2": _lfm2,
    "lfm2_moe": _lfm2,
}
