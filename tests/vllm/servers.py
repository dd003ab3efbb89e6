"""Real vLLM servers: on the CPU from the environment that `make test-vllm` installs, and on a GPU from this one."""

import json
import sys
from pathlib import Path

import torch

from tests.integration.cluster import Cluster, Http, default_environment, free_port
from tests.transceiver.rig import eventually

ROOT = Path(__file__).parents[2]
CPU_PYTHON = ROOT / ".venv-vllm/bin/python"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OURS = {"kv_connector": "DisaggConnector", "kv_connector_module_path": "disagg.connectors.vllm", "kv_role": "kv_both"}
PREFILL = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None, "remote_block_ids": None}
START_SECONDS = 600

ENVIRONMENT = {"VLLM_HOST_IP": "127.0.0.1", "UCX_NET_DEVICES": "lo", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}
ENVIRONMENT |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1", "OMP_NUM_THREADS": "1"}
# A forked engine does not import vLLM a second time.
ENVIRONMENT |= {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "VLLM_WORKER_MULTIPROC_METHOD": "fork"}
# With these, a server needs no FlashInfer, does not tune its kernels for minutes, and can share a GPU among its ranks.
GPU_ENVIRONMENT = {"VLLM_USE_FLASHINFER_SAMPLER": "0", "VLLM_ALLREDUCE_USE_FLASHINFER": "0"}
GPU_ENVIRONMENT |= {"VLLM_ALLREDUCE_USE_SYMM_MEM": "0", "VLLM_TRITON_FORCE_FIRST_CONFIG": "1"}
GPU_FLAGS = ("--gdn-prefill-backend", "triton", "--disable-custom-all-reduce", "--dtype", "bfloat16")
GPU_FLAGS += ("--gpu-memory-utilization", 0.01)
CPU_FLAGS = ("--dtype", "float32", "--gpu-memory-utilization", 0.1)
GRAPHS = ("--max-cudagraph-capture-size", 16)
# The CPU back end fails in stages with --enforce-eager.
CPU_STAGES = ("--compilation-config", '{"mode": 1, "backend": "eager"}')


def role(name, connector=OURS):
    return connector | {"kv_role": {"context": "kv_producer", "generation": "kv_consumer"}[name]}


def altered(name):
    """One of the connectors in `altered.py`."""
    return OURS | {"kv_connector": name, "kv_connector_module_path": "tests.vllm.altered"}


class Server(Http):
    def __init__(self, services, port):
        super().__init__(f"http://127.0.0.1:{port}")
        self.services, self.listen = services, f"127.0.0.1:{port}"

    def log(self):
        return "".join(service.log.read_text() for service in self.services)

    def signal(self, number):
        for service in self.services:
            service.signal_all(number)

    def await_start(self):
        def up():
            assert all(service.process.poll() is None for service in self.services), self.log()[-9000:]
            try:
                return self.open("/health", timeout=5).status == 200
            except OSError:
                return False

        eventually(up, START_SECONDS, pause=0.5)
        return self

    def refusal(self):
        """The log of a server that does not start."""
        assert self.services[0].process.wait(START_SECONDS)
        return self.log()

    def prefill(self, prompt, salt, **more):
        """As vLLM's own proxies do."""
        return answer(self, prompt, salt, max_tokens=1, kv_transfer_params=PREFILL, **more)["kv_transfer_params"]

    def computed_tokens(self):
        return self.metric("vllm:prompt_tokens_by_source_total", source="local_compute")

    def await_no_blocks(self, seconds=15):
        """The gauge moves only when a request gives output, so a small one is sent."""

        def empty():
            answer(self, [5], "gauge", max_tokens=1)
            return self.metric("vllm:kv_cache_usage_perc") == 0

        eventually(empty, seconds, pause=0.3)


def post(http, prompt, salt, **more):
    body = {"model": "m", "prompt": prompt, "temperature": 0, "cache_salt": salt, "max_tokens": 4, "logprobs": 20}
    body |= {"ignore_eos": True, "return_tokens_as_token_ids": True}
    return http.ask("/v1/completions", body | more, timeout=300)


def answer(http, prompt, salt, **more):
    status, body = post(http, prompt, salt, **more)
    assert status == 200, body
    return body


class Servers(Cluster):
    @property
    def gpu(self):
        return self.device == "cuda"

    def serve(self, *flags, tp=1, pp=1, connector=OURS, env=None, graphs=False, tokenizer=False, **extra):
        """Later flags win. `graphs` leaves a GPU's server as vLLM sets it by default."""
        port, transfer = free_port(), connector and {"kv_connector_extra_config": extra} | connector
        common = ("--served-model-name", "m", "--host", "127.0.0.1", "--max-model-len", 2048, "--max-num-seqs", 16)
        common += ("--kv-cache-memory-bytes", 1 << 28, "--tensor-parallel-size", tp, "--pipeline-parallel-size", pp)
        common += GPU_FLAGS if self.gpu else CPU_FLAGS
        common += () if tokenizer else ("--skip-tokenizer-init",)
        common += ("--kv-transfer-config", json.dumps(transfer)) if transfer else ()
        own = ENVIRONMENT | (GPU_ENVIRONMENT if self.gpu else {})
        if not self.gpu and pp > 1:
            common, own = (*common, *CPU_STAGES), own | {"TORCHDYNAMO_DISABLE": "1"}
        else:
            common += GRAPHS if graphs and self.gpu else ("--enforce-eager",)
        environment = own | default_environment(**env or {})
        environment["PYTHONPATH"] = ":".join(filter(None, (str(ROOT), environment.get("PYTHONPATH"))))
        environment.pop("TRITON_INTERPRET", None)
        program = [sys.executable if self.gpu else CPU_PYTHON, "-m", "vllm.entrypoints.cli.main"]
        options = {"program": program, "cwd": self.folder}
        services = [
            self.start("serve", self.model, *common, *flags, *node, env=environment | host, **options)
            for node, host in self._nodes(port, tp * pp)
        ]
        return Server(services, port)

    def front(self, contexts, generations, *flags):
        """Our router, once its pairs are warm."""
        service = self.router(contexts, generations, "--engine", "vllm", *flags)
        http = service.http()
        http.service = service
        http.await_ready(len(contexts) + len(generations), pairs=len(contexts) * len(generations))
        return http

    def _nodes(self, port, ranks):
        """Ranks share a GPU as vLLM's nodes, which NCCL takes for as many hosts."""
        if not self.gpu or ranks <= torch.cuda.device_count():
            return [(("--port", port), {})]
        common = ("--nnodes", ranks, "--master-addr", "127.0.0.1", "--master-port", free_port())
        return [
            (
                (*common, "--node-rank", node, *(["--headless"] if node else ["--port", port])),
                {"NCCL_HOSTID": f"n{node}"},
            )
            for node in range(ranks)
        ]
