"""What is timed: real models' caches behind small weights, one model of real size, and the servers for each."""

from dataclasses import dataclass, field

import torch
import transformers

from tests.vllm.models import MODELS
from tests.vllm.servers import OURS

SMALL = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 128, "num_key_value_heads": 2}
SMALL |= {"max_position_embeddings": 16384}
NANO = MODELS["nemotron"] | SMALL | {"mamba_num_heads": 64, "n_groups": 8, "ssm_state_size": 128}
QWEN = {"model_type": "qwen3_5_text", "head_dim": 256, "full_attention_interval": 4, "max_position_embeddings": 16384}
QWEN |= {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "linear_key_head_dim": 128}
QWEN |= {"linear_value_head_dim": 128, "eos_token_id": 2}
ROPE = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
ROPE |= {"mrope_interleaved": True, "mrope_section": [11, 11, 10]}

# NIXL's connectors need the conv windows this way round, and on one GPU they read at 0.8 GB/s without the second.
NIXL_ENVIRONMENT = {"VLLM_SSM_CONV_STATE_LAYOUT": "DS", "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}
NIXL_ENVIRONMENT |= {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1"}
TCP = {"UCX_TLS": "tcp,cuda_copy", "UCX_TCP_TX_SEG_SIZE": "1M", "UCX_TCP_RX_SEG_SIZE": "1M"}


@dataclass(frozen=True)
class Tuning:
    """Settings of vLLM's, for both servers."""

    name: str
    flags: tuple = ()


@dataclass(frozen=True)
class Method:
    name: str
    connector: dict
    ways: tuple
    """How its servers are called. The first is its best, and in the last its own clock does not run during prefill."""
    environment: dict = field(default_factory=dict)


DEFAULTS = Tuning("defaults")
# NIXL is fastest with few, large blocks. A hybrid's are that large by default.
LARGE = Tuning("blocks of 1024", ("--block-size", 1024))
UNCACHED = Tuning("no prefix cache", ("--no-enable-prefix-caching",))
TIMED = OURS | {"kv_connector": "Timed", "kv_connector_module_path": "tests.vllm.bench.timed"}
DISAGG = Method("disagg", TIMED, ("router", "at once", "in turn"))
PULL = Method("NIXL pull", {"kv_connector": "NixlConnector"}, ("in turn",), NIXL_ENVIRONMENT)
PUSH = Method("NIXL push", {"kv_connector": "NixlPushConnector"}, ("at once",), NIXL_ENVIRONMENT)
HOST_PULL = Method("NIXL pull", PULL.connector | {"kv_buffer_device": "cpu"}, PULL.ways, NIXL_ENVIRONMENT)
ALL = ((DISAGG, DEFAULTS), (PULL, DEFAULTS), (PUSH, DEFAULTS))


@dataclass(frozen=True)
class Case:
    config: dict
    pool: str
    pairs: tuple = ALL
    lengths: tuple = (8192, 512)
    runs: int = 6
    """In each of a pair's turns."""
    tcp: bool = False
    """Both connectors are held to TCP. Its servers are large, so they start on their own."""

    def save(self, folder, device):
        return save_random(self.config, folder, device if self.tcp else "cpu")


def save_random(values, folder, device):
    transformers.logging.set_verbosity_error(), transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    config = transformers.CONFIG_MAPPING[values["model_type"]].from_dict(dict(values))
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    torch.cuda.empty_cache()
    return folder


CASES = {
    "cuda": {
        "llama-8b": Case(
            MODELS["llama"] | SMALL | {"num_hidden_layers": 32, "num_key_value_heads": 8},
            "2700M",
            ((DISAGG, DEFAULTS), (DISAGG, LARGE), (PULL, LARGE), (PUSH, LARGE)),
        ),
        "nemotron-3-nano": Case(NANO | {"hybrid_override_pattern": "MMMM*" * 5 + "MMM*"}, "900M"),
        "qwen3-next-80b": Case(
            MODELS["qwen3-next"] | SMALL | QWEN | {"model_type": "qwen3_next", "num_hidden_layers": 48}, "900M"
        ),
        "dense-3.7b": Case(
            QWEN
            | {"hidden_size": 2560, "intermediate_size": 9216, "num_hidden_layers": 32, "vocab_size": 32768}
            | {
                "num_attention_heads": 16,
                "num_key_value_heads": 4,
                "mamba_ssm_dtype": "float32",
                "rope_parameters": ROPE,
            },
            "1200M",
            lengths=(8192,),
            runs=4,
            tcp=True,
        ),
    },
    "cpu": {
        "quarter-nano": Case(
            NANO | {"hybrid_override_pattern": "MM*MMM*M", "hidden_size": 32},
            "1G",
            ((DISAGG, UNCACHED), (HOST_PULL, UNCACHED)),
            (256, 128),
        ),
    },
}
