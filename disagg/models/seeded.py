"""Small checkpoints that `transformers` builds from a config and a seed, and its own answers to compare with."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

SMALL_HYBRID: dict[str, Any] = {
    "model_type": "nemotron_h",
    "hybrid_override_pattern": "ME*M-M*",
    "vocab_size": 503,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "mamba_num_heads": 12,
    "mamba_head_dim": 8,
    "n_groups": 2,
    "ssm_state_size": 16,
    "conv_kernel": 4,
    # transformers 5.17 also uses this bound of the initialiser as a floor on each step. Later releases do not.
    "time_step_min": 1e-7,
    "time_step_floor": 0.01,
    "n_routed_experts": 4,
    "moe_intermediate_size": 32,
    "moe_shared_expert_intermediate_size": 48,
}
_PLAIN = {"dtype": torch.float32, "experts_implementation": "eager"}


@contextmanager
def _without_fla() -> Iterator[None]:
    """If transformers 5.17 can import fla, it calls fla's GPU kernels even for a model on the CPU."""
    modules: dict[str, Any] = sys.modules
    loaded, modules["fla"] = modules.get("fla"), None
    try:
        yield
    finally:
        del modules["fla"]
        modules.update({"fla": loaded} if loaded else {})


@_without_fla()
def build(values: dict[str, Any], seed: int = 0, spread: float = 0.2, auto: str = "AutoModelForCausalLM") -> Any:
    """With the usual small initial weights, a wrong state barely moves the logits. These make every part matter."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))
    config.initializer_range = config.get_text_config().initializer_range = spread
    torch.manual_seed(seed)
    model = getattr(transformers, auto).from_config(config, **_PLAIN).eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("A_log"):
            # Slow decay keeps the state in play for the whole prompt.
            tensor.uniform_(0.01, 0.3).log_()
        elif tensor.is_floating_point() and tensor.min() == tensor.max():
            tensor.add_(torch.randn_like(tensor) * spread)
    return model


@_without_fla()
def reference(folder: Path, dtype: torch.dtype = torch.float32) -> Any:
    transformers.logging.disable_progress_bar()
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **_PLAIN | {"dtype": dtype}).eval()


def logprobs(model: Any, prompt: Sequence[int], continuation: Sequence[int]) -> torch.Tensor:
    """[position in the continuation, word], from one pass with no cache."""
    with torch.inference_mode():
        logits = model(torch.tensor([[*prompt, *continuation[:-1]]]), use_cache=False).logits
    return logits[0, len(prompt) - 1 :].float().log_softmax(-1)
