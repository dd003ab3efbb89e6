"""The cache geometry of some well-known models, for planning and benchmarks with no download."""

from typing import Any

_LATENT = {"kv_lora_rank": 512, "qk_rope_head_dim": 64}
_ONE_GROUP = {"mamba_n_groups": 1, "mamba_d_conv": 4}


def _attention(family: str, layers: int, heads: int, kv_heads: int, head_dim: int) -> dict[str, Any]:
    sizes = {"num_attention_heads": heads, "num_key_value_heads": kv_heads, "head_dim": head_dim}
    return {"model_type": family, "num_hidden_layers": layers, **sizes}


def _nemotron(pattern: str, mamba_heads: int, d_state: int = 128, heads: int = 32, kv_heads: int = 2) -> dict[str, Any]:
    return {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": pattern,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 128,
        "mamba_num_heads": mamba_heads,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": d_state,
        "conv_kernel": 4,
    }


def _qwen(layers: int, heads: int, kv_heads: int, value_heads: int) -> dict[str, Any]:
    return {
        "model_type": "qwen3_next",
        "num_hidden_layers": layers,
        "full_attention_interval": 4,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_key_head_dim": 128,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": 128,
        "linear_conv_kernel_dim": 4,
    }


GEOMETRIES: dict[str, dict[str, Any]] = {
    "Llama-3.1-8B": _attention("llama", 32, 32, 8, 128),
    "Nemotron-3-Nano": _nemotron("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, 64),
    "Nemotron-3-Super": _nemotron("MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4, 128),
    "Nemotron-H-56B": _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 256, d_state=256, heads=64, kv_heads=8),
    "Qwen3-Next-80B-A3B": _qwen(48, 16, 2, 32),
    "Qwen3.5-27B": _qwen(64, 24, 4, 48),
    "Qwen3.5-397B-A17B": _qwen(60, 32, 2, 64),
    "Qwen3.5-0.8B": _qwen(24, 8, 2, 16),
    "DeepSeek-V3": {"model_type": "deepseek_v3", "num_hidden_layers": 61, "num_attention_heads": 128, **_LATENT},
    "gpt-oss-20b": _attention("gpt_oss", 24, 64, 8, 64)
    | {"layer_types": ["sliding_attention", "full_attention"] * 12, "sliding_window": 128},
    "Granite-4.0-H-350M": _attention("granitemoehybrid", 32, 12, 4, 64)
    | {"layer_types": ["attention" if layer in (10, 13, 17, 27) else "mamba" for layer in range(32)]}
    | {"hidden_size": 768, "mamba_expand": 2, "mamba_n_heads": 48, "mamba_d_state": 128, **_ONE_GROUP},
    "Falcon-H1-1.5B": _attention("falcon_h1", 24, 8, 2, 128)
    | {"mamba_d_ssm": 3072, "mamba_n_heads": 48, "mamba_d_state": 256, **_ONE_GROUP},
    "Kimi-Linear-48B-A3B": {"model_type": "kimi_linear", "num_hidden_layers": 27, "num_attention_heads": 32, **_LATENT}
    | {"layer_types": ["attention" if layer % 4 == 3 or layer == 26 else "linear_attention" for layer in range(27)]}
    | {"linear_num_heads": 32, "linear_head_dim": 128, "linear_conv_kernel_dim": 4},
    "Jamba-v0.1": _attention("jamba", 32, 32, 8, 128)
    | {"attn_layer_period": 8, "attn_layer_offset": 4}
    | {"hidden_size": 4096, "mamba_expand": 2, "mamba_d_state": 16, "mamba_d_conv": 4},
    "LFM2-1.2B": _attention("lfm2", 16, 32, 8, 64)
    | {"full_attn_idxs": [2, 5, 8, 10, 12, 14], "hidden_size": 2048, "conv_L_cache": 3},
}

_BILLIONS = (8, 30, 120, 56, 80, 27, 397, 0.8, 671, 21, 0.35, 1.5, 48, 52, 1.2)
PARAMETERS = {name: 1e9 * count for name, count in zip(GEOMETRIES, _BILLIONS, strict=True)}
"""Roughly."""
