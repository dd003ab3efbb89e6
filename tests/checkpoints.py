"""Seeded checkpoints of every family. Twelve heads divide by 1, 2, 3 and 4; no other size is a neat multiple."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from disagg.models import seeded

# Real models' config.json files are not ours to ship. The tests that read them run where they have been put here.
PUBLISHED = Path(__file__).parents[2] / "shared" / "configs"

COMMON = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 70,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
NEMOTRON = seeded.SMALL_HYBRID | COMMON
QWEN = COMMON | {
    "num_hidden_layers": 5,
    "full_attention_interval": 2,
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 12,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
}
QWEN_MOE = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 20}
QWEN_MOE |= {"shared_expert_intermediate_size": 22}
MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
MROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 48}
GRANITE = COMMON | {
    "model_type": "granitemoehybrid",
    "num_hidden_layers": 4,
    "layer_types": ["mamba", "attention", "mamba", "mamba"],
    "mamba_n_heads": 12,
    "mamba_n_groups": 1,
    "mamba_d_state": 16,
    "mamba_chunk_size": 32,
    "shared_intermediate_size": 50,
    "embedding_multiplier": 3,
    "residual_multiplier": 0.6,
    "attention_multiplier": 0.3,
    "logits_scaling": 2,
    "tie_word_embeddings": True,
}
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}

CONFIGS = {
    "llama": COMMON
    | {"model_type": "llama", "num_hidden_layers": 3, "head_dim": 8, "rope_parameters": LLAMA3_ROPE}
    | {"attention_bias": True, "mlp_bias": True},
    "mistral": COMMON | {"model_type": "mistral", "num_hidden_layers": 2, "head_dim": 8, "sliding_window": 24},
    "ministral": COMMON
    | {"model_type": "ministral", "num_hidden_layers": 3, "head_dim": 8, "sliding_window": 40}
    | {"layer_types": ["sliding_attention", "sliding_attention", "full_attention"]},
    "nemotron-dense": NEMOTRON | {"hybrid_override_pattern": "M*--M*M", "use_bias": True, "n_groups": 3},
    "nemotron-moe": NEMOTRON | {"n_routed_experts": 8, "n_group": 2, "routed_scaling_factor": 2.5},
    "nemotron-latent-moe": NEMOTRON | {"moe_latent_size": 24, "mlp_bias": True},
    "qwen3-next": QWEN | QWEN_MOE | {"model_type": "qwen3_next", "mlp_only_layers": [1]},
    "qwen3.5": {"model_type": "qwen3_5", "text_config": QWEN | {"rope_parameters": MROPE}, "vision_config": VISION},
    "qwen3.5-moe": QWEN | QWEN_MOE | {"model_type": "qwen3_5_moe_text", "rope_parameters": MROPE},
    "granite": GRANITE | {"num_local_experts": 0, "position_embedding_type": "nope"},
    "granite-moe": GRANITE | {"num_local_experts": 5, "position_embedding_type": "rope"},
}


def save(values, folder, **options):
    """A model with a vision tower is saved whole, and with the `mtp.*` tensors that published ones have."""
    whole = "vision_config" in values
    seeded.build(values, auto="AutoModelForImageTextToText" if whole else "AutoModelForCausalLM").save_pretrained(
        folder, **options
    )
    if whole:
        edit(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.ones(4, 4)}))
    return folder


def edit(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
