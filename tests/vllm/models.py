"""Seeded checkpoints in sizes that vLLM's kernels take, on the CPU and on a GPU."""

import json
import re

import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from disagg.models import seeded
from tests import checkpoints
from tests.checkpoints import CONFIGS

WORDS, SPREAD = 256, 0.1
# With one KV head, a hybrid's blocks differ in size between tp=1 and tp=2. Every token goes to every expert, so that
# rounding cannot change which ones it goes to.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
SIZES |= {"vocab_size": WORDS, "max_position_embeddings": 2048, "head_dim": 64, "bos_token_id": 1, "eos_token_id": 2}
LLAMA = SIZES | {"model_type": "llama", "num_hidden_layers": 3, "num_key_value_heads": 2}
LATENT = SIZES | {"num_attention_heads": 16, "num_key_value_heads": 16, "kv_lora_rank": 512, "q_lora_rank": None}
LATENT |= {"qk_nope_head_dim": 64, "qk_rope_head_dim": 64, "v_head_dim": 128, "pad_token_id": 0}
MODELS = {
    "llama": LLAMA,
    "nemotron": CONFIGS["nemotron-dense"] | SIZES | {"hybrid_override_pattern": "M*EM*ME-", "use_bias": False}
    | {"mamba_num_heads": 8, "mamba_head_dim": 64, "n_groups": 2, "ssm_state_size": 64, "num_experts_per_tok": 4}
    | {"moe_intermediate_size": 128, "moe_shared_expert_intermediate_size": 128, "time_step_floor": 0.5},
    "granite": CONFIGS["granite"] | SIZES | {"layer_types": ["mamba", "attention", "mamba", "attention"]}
    | {"hidden_size": 256, "mamba_n_heads": 8, "mamba_d_state": 64, "shared_intermediate_size": 128}
    | {"attention_multiplier": 0.05},
    "qwen3-next": CONFIGS["qwen3-next"] | SIZES | {"num_hidden_layers": 4, "mlp_only_layers": [], "num_experts": 4}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 128, "linear_value_head_dim": 128}
    | {"moe_intermediate_size": 128, "shared_expert_intermediate_size": 128, "num_experts_per_tok": 4}
    | {"num_nextn_predict_layers": 1},
    "windows": LLAMA | {"model_type": "gemma3_text", "sliding_window": 48, "query_pre_attn_scalar": 64}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"], "tie_word_embeddings": False},
    "mla": LATENT | {"model_type": "deepseek_v3", "num_hidden_layers": 2, "first_k_dense_replace": 2},
    "kda": LATENT | {"model_type": "kimi_linear", "num_hidden_layers": 4, "linear_num_heads": 4}
    | {"layer_types": ["linear_attention", "full_attention"] * 2, "mlp_layer_types": ["dense"] * 4}
    | {"qk_nope_head_dim": 128},
}  # fmt: skip
# The CPU back end runs GatedDeltaNet only in bf16, for which heads of 80 are packed alike on every x86 processor. It
# does not start with Nemotron-H's experts.
ON_THE_CPU = {
    "qwen3-next": {"head_dim": 80, "partial_rotary_factor": 0.4},
    "nemotron": {"hybrid_override_pattern": "M*-MM*M"},
}
IMAGE, IMAGE_SIDE = "<image>", 32


def save(name, folder, gpu=False):
    values = MODELS[name] | ({} if gpu else ON_THE_CPU.get(name, {}))
    seeded.build(values, spread=SPREAD).save_pretrained(folder)
    if name == "kda":
        _as_published(folder)
    return folder


def _as_published(folder):
    """vLLM reads Kimi-Linear as its makers wrote it, and `transformers` saves it otherwise."""
    config = json.loads((folder / "config.json").read_text())
    linear = {"kda_layers": [1, 3], "full_attn_layers": [2, 4], "num_heads": 4, "head_dim": 128}
    config |= {"linear_attn_config": linear | {"short_conv_kernel_size": 4}, "mla_use_nope": True}
    config |= {"first_k_dense_replace": 4, "model_max_length": 2048}
    del config["layer_types"], config["mlp_layer_types"]
    (folder / "config.json").write_text(json.dumps(config))
    _rename(folder, lambda name: name.replace("block_sparse_moe", "mlp"))


def _rename(folder, change):
    def rename(tensors):
        for name in list(tensors):
            tensors[change(name)] = tensors.pop(name)

    checkpoints.edit(folder, rename)


def save_eagle(folder):
    """A config is enough, since vLLM is told to draw the drafter's weights."""
    values = LLAMA | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]}
    transformers.LlamaConfig.from_dict(values).save_pretrained(folder)
    return folder


def save_adapter(folder, seed):
    """LoRA on Llama's K and V."""
    folder.mkdir()
    random, rank, tensors = torch.Generator().manual_seed(seed), 8, {}
    shapes = {"A": (rank, LLAMA["hidden_size"]), "B": (LLAMA["num_key_value_heads"] * LLAMA["head_dim"], rank)}
    for layer in range(LLAMA["num_hidden_layers"]):
        for module in ("k_proj", "v_proj"):
            for half, shape in shapes.items():
                name = f"base_model.model.model.layers.{layer}.self_attn.{module}.lora_{half}.weight"
                tensors[name] = torch.randn(shape, generator=random) * 0.15
    save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": rank, "lora_alpha": rank, "target_modules": ["k_proj", "v_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def save_llava(folder):
    """Llama with a small vision tower, and a tokenizer of letters."""
    words = [*map(chr, range(32, 127)), *(f"<{index}>" for index in range(WORDS - 96)), IMAGE]
    letters = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, unk_token="?"))
    letters.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=letters, extra_special_tokens=[IMAGE])
    vision = {"model_type": "clip_vision_model", "hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": IMAGE_SIDE, "patch_size": 8}
    values = {"model_type": "llava", "text_config": LLAMA | {"architectures": ["LlamaForCausalLM"]}}
    values |= {"vision_config": vision, "image_token_index": WORDS - 1, "image_seq_length": 16}
    seeded.build(values, spread=SPREAD, auto="AutoModelForImageTextToText").save_pretrained(folder)
    _rename(folder, lambda name: re.sub(r"vision_tower\.(?!vision_model)", "vision_tower.vision_model.", name))
    tokenizer.save_pretrained(folder)
    sizes = {"size": {"shortest_edge": IMAGE_SIDE}, "crop_size": {"height": IMAGE_SIDE, "width": IMAGE_SIDE}}
    processor = {"processor_class": "LlavaProcessor", "patch_size": 8, "num_additional_image_tokens": 1}
    processor |= {"vision_feature_select_strategy": "default", "image_token": IMAGE}
    (folder / "processor_config.json").write_text(json.dumps(processor))
    (folder / "preprocessor_config.json").write_text(
        json.dumps({"image_processor_type": "CLIPImageProcessor", **sizes})
    )
    template = "{% for m in messages %}{% for p in m['content'] %}{{ p['text'] if p['type'] == 'text' else 'IMAGE' }}"
    (folder / "chat_template.jinja").write_text(template.replace("IMAGE", IMAGE) + "{% endfor %}{% endfor %}:")
    return folder
