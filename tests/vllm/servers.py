"""Real vLLM servers on the CPU, from the environment that `make test-vllm` installs."""

import json
from pathlib import Path

from tests.checkpoints import CONFIGS
from tests.integration.cluster import Cluster, Http, default_environment, free_port
from tests.transceiver.rig import eventually

ROOT = Path(__file__).parents[2]
VLLM = ROOT / ".venv-vllm/bin/vllm"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.connectors.vllm", "kv_role": "kv_both"}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_block_ids": None}
START_SECONDS = 600

# vLLM's kernels take only some sizes. With one KV head, its blocks differ in size between tp=1 and tp=2.
# Its GatedDeltaNet needs bf16, for which heads of 80 are packed alike on every x86 processor.
SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 1}
SIZES |= {"vocab_size": 256, "max_position_embeddings": 2048}
MODELS = {
    "nemotron": CONFIGS["nemotron-dense"] | SIZES | {"hybrid_override_pattern": "M*-MM*M", "use_bias": False}
    | {"head_dim": 32, "mamba_num_heads": 8, "mamba_head_dim": 32, "n_groups": 2, "ssm_state_size": 64},
    "granite": CONFIGS["granite"] | SIZES | {"layer_types": ["mamba", "attention", "mamba", "attention"]}
    | {"mamba_n_heads": 8, "mamba_d_state": 64, "shared_intermediate_size": 128},
    "qwen3-next": CONFIGS["qwen3-next"] | SIZES | {"num_hidden_layers": 4, "head_dim": 80, "mlp_only_layers": []}
    | {"linear_num_value_heads": 4, "linear_key_head_dim": 64, "linear_value_head_dim": 64, "num_experts": 4}
    | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 64, "num_experts_per_tok": 4}
    | {"partial_rotary_factor": 0.4},
}  # fmt: skip


class Server(Http):
    def __init__(self, service, port):
        super().__init__(f"http://127.0.0.1:{port}")
        self.service, self.listen = service, f"127.0.0.1:{port}"

    def await_start(self):
        def up():
            assert self.service.process.poll() is None, self.service.log.read_text()[-6000:]
            try:
                return self.open("/health", timeout=5).status == 200
            except OSError:
                return False

        eventually(up, START_SECONDS, pause=0.5)
        return self

    def post(self, prompt, salt, **more):
        body = {"model": "m", "prompt": prompt, "temperature": 0, "cache_salt": salt, "max_tokens": 6, "logprobs": 20}
        body |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
        return self.ask("/v1/completions", body | more)

    def answer(self, prompt, salt, **more):
        status, answer = self.post(prompt, salt, **more)
        assert status == 200, answer
        return answer

    def prefill(self, prompt, salt):
        """As vLLM's own proxies do."""
        return self.answer(prompt, salt, max_tokens=1, kv_transfer_params=PREFILL)["kv_transfer_params"]

    def computed_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="local_compute")

    def await_no_blocks(self, seconds=15):
        """The gauge moves only when a request gives output, so a small one is sent."""

        def empty():
            self.answer([5], "gauge", max_tokens=1)
            return self.metric("vllm:kv_cache_usage_perc") == 0

        eventually(empty, seconds, pause=0.3)


class Servers(Cluster):
    def serve(self, *flags, connector=OURS, env=None, eager=True, **extra):
        port, transfer = free_port(), connector and connector | {"kv_connector_extra_config": extra}
        arguments = ("--served-model-name", "m", "--host", "127.0.0.1", "--port", port, *["--enforce-eager"] * eager)
        arguments += ("--max-model-len", 2048, "--kv-cache-memory-bytes", 1 << 28, "--gpu-memory-utilization", 0.1)
        arguments += ("--kv-transfer-config", json.dumps(transfer)) * bool(transfer)
        quiet = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "UCX_NET_DEVICES": "lo", "DO_NOT_TRACK": "1"}
        cores = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(ROOT)}
        environment = default_environment(**quiet | cores | (env or {}))
        environment.pop("TRITON_INTERPRET", None)
        service = self.start("serve", self.model, *arguments, *flags, program=[VLLM], env=environment, cwd=self.folder)
        return Server(service, port)
