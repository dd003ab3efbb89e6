"""The servers of a run. Each is planned with the memory that it takes, and started when that is free."""

import asyncio
import importlib.util
import os
import signal
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from disagg.bench.serving.client import Client
from tests.integration.cluster import free_port
from tests.transceiver.rig import eventually
from tests.vllm.bench.cases import HOST_PULL, PULL
from tests.vllm.servers import Servers, role

START_SECONDS = 330
OVERHEAD_GIB = 2.5
"""A server's CUDA context, graphs, activations and transfer buffers."""
GRAPH_SIZES = (1, 2, 4, 8, 16, 24, 32, 64, 128, 256, 384, 512)
# The servers share what Triton has compiled and tuned, so that those that start later start sooner.
TUNED = {"VLLM_TRITON_FORCE_FIRST_CONFIG": "0"}
TUNED |= {"TRITON_CACHE_DIR": os.environ.get("TRITON_CACHE_DIR", str(Path.home() / ".triton/cache"))}


class Member:
    """`subject` is the model that it serves. Its `launch` starts the processes, and `warm` waits for them."""

    def __init__(self, subject, name, cache_gib):
        self.subject, self.name, self.cache_bytes = subject, name, int(cache_gib * 2**30)
        self.gib = subject.model.weights + cache_gib + OVERHEAD_GIB
        self.cluster = subject.cluster(name, Servers)
        self.began = self._warming = None
        self.stopped = False

    @property
    def running(self):
        return self.began is not None and not self.stopped

    def start(self, threads):
        self.began = time.monotonic()
        if self.subject.await_written():
            self.began = time.monotonic()
            self.launch()
            self._warming = threads.submit(self.warm)

    def ready(self):
        """Waits for its start. One that fails is reported once, and stopped."""
        if not self.running:
            return False
        try:
            assert self._warming, "there is no model"
            self._warming.result(max(self.began + START_SECONDS - time.monotonic(), 30))
        except Exception as error:
            self.subject.say(f"{self.name} FAILED to start ({type(error).__name__})\n{self.log_tail()}")
            self.stop()
        return self.running

    def stop(self):
        self.stopped = True
        self.cluster.close()

    def log_tail(self):
        lines = [line for log in self.cluster.folder.glob("*.log") for line in log.read_text().splitlines()]
        errors = [line for line in lines if "Error" in line and "WARNING" not in line]
        return "\n".join(f"    {line[-240:]}" for line in (*errors[:2], *lines[-3:]))

    def say_seconds(self, what):
        self.subject.say(f"{self.name} {what} {time.monotonic() - self.began:.1f} s after its start")


class Worker(Member):
    def __init__(self, subject, role, flags):
        super().__init__(subject, f"our {role} worker", subject.model.pool)
        self.role, self._flags, self.listen = role, flags, f"127.0.0.1:{free_port()}"

    def launch(self):
        flags = ("--pool-size", self.cache_bytes, "--max-batch-size", self.subject.sizes.clients)
        flags += ("--dtype", "bfloat16") if self.cluster.gpu else ()
        program = (sys.executable, "-m", "tests.vllm.workers.noted" if self.role == "context" else "disagg")
        self.service = self.cluster.worker(self.role, "tp=1", *flags, *self._flags, listen=self.listen, program=program)

    def warm(self):
        """It gets no request, so that its very first one can be timed."""
        service = self.service
        eventually(lambda: service.events("worker ready") or service.process.poll() is not None, START_SECONDS, 0.1)
        assert service.process.poll() is None
        self.say_seconds("is ready")


class Vllm(Member):
    """`side` is "single", or its role in a pair."""

    def __init__(self, subject, side):
        model = subject.model
        super().__init__(subject, f"vLLM's {side} server", model.single_cache if side == "single" else model.pair_cache)
        self._side, self.server = side, None

    def launch(self):
        sizes, gpu = self.subject.sizes, self.cluster.gpu
        flags = ("--max-model-len", sizes.longest_request, "--max-num-seqs", sizes.clients)
        flags += ("--kv-cache-memory-bytes", self.cache_bytes, "--disable-uvicorn-access-log")
        # No prompt comes twice, and a hybrid's prefix cache costs it a step for each prompt's last block.
        flags += ("--no-enable-prefix-caching",)
        if gpu:
            flags += ("--max-cudagraph-capture-size", GRAPH_SIZES[-1], "--cudagraph-capture-sizes", *GRAPH_SIZES)
        connector, env = None, TUNED | (self._tuned_experts() if gpu else {})
        if self._side != "single":
            method = PULL if gpu else HOST_PULL
            connector = role(self._side, method.connector)
            env = env | method.environment | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        self.server = self.cluster.serve(*flags, connector=connector, env=env, graphs=True)

    def _tuned_experts(self):
        """An H200 has an H100's processor, and gets that card's tuned settings where vLLM has none for it."""
        configs = Path(importlib.util.find_spec("vllm").origin).parent / "model_executor/layers/fused_moe/configs"
        folder = Path(self.cluster.enter_context(tempfile.TemporaryDirectory()))
        for path in configs.glob("*H100_80GB_HBM3.json"):
            if not (configs / (name := path.name.replace("H100_80GB_HBM3", "H200"))).exists():
                (folder / name).symlink_to(path)
        return {"VLLM_TUNED_CONFIG_FOLDER": str(folder)}

    def warm(self):
        """Triton compiles and tunes at the first requests, which can thus overlap the other servers' starts."""
        self.server.await_start()
        self.say_seconds("is up")
        sizes, client = self.subject.sizes, Client(self.server.url, self.subject.words)
        for load in sizes.loads() if self._side == "single" else [sizes.alone(sizes.long)]:
            asyncio.run(client.run("m", replace(load, answer_tokens=2)))
        self.say_seconds("is warm")

    def pause(self, paused):
        if self.running and self.server:
            self.server.signal(signal.SIGSTOP if paused else signal.SIGCONT)
