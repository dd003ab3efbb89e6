"""The cache geometry of some well-known models, for planning and benchmarks with no download."""

from typing import Any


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
    "Llama-3.1-8B": {
        "model_type": "llama",
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
    },
    "Nemotron-3-Nano": _nemotron("MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4, 64),
    "Nemotron-3-Super": _nemotron("MEMEMEM*E" * 3 + "MEMEMEMEM*E" * 4 + "MEMEMEM*E" + "ME" * 4, 128),
    "Nemotron-H-56B": _nemotron("M-M-M-M*-" + "M-M-M-M-M*-" * 9 + "M-" * 5, 256, d_state=256, heads=64, kv_heads=8),
    "Qwen3-Next-80B-A3B": _qwen(48, 16, 2, 32),
    "Qwen3.5-27B": _qwen(64, 24, 4, 48),
    "Qwen3.5-397B-A17B": _qwen(60, 32, 2, 64),
}

PARAMETERS = dict(zip(GEOMETRIES, (8e9, 30e9, 120e9, 56e9, 80e9, 27e9, 397e9), strict=True))
"""Roughly, as the models' names give them."""
