"""Usage: python -m tests.vllm.bench cpu|cuda [CASE ...]

A wave's servers start together. While one server or pair is timed, all the others are stopped.
"""

import asyncio
import signal
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import aiohttp
import torch

from tests.integration.cluster import free_port
from tests.vllm.bench import measure
from tests.vllm.bench.calls import Client
from tests.vllm.bench.cases import CASES, DISAGG, TCP, Case, Method, Tuning
from tests.vllm.checks import prompt_of
from tests.vllm.servers import Servers, answer, role


@dataclass
class Entry:
    name: str
    case: Case
    cluster: Servers
    tuning: Tuning
    method: Method | None
    servers: list
    """The generation server comes first."""

    def say(self, text):
        print(
            f"{self.name}, {self.method.name if self.method else 'one server'}, {self.tuning.name}: {text}", flush=True
        )

    def signal(self, number):
        for server in self.servers:
            server.signal(number)


def start(name, case, cluster):
    def serve(tuning, method=None, side=None):
        flags = ("--max-model-len", 9216, "--kv-cache-memory-bytes", case.pool, *tuning.flags)
        env = tuning.environment | (method.environment if method else {}) | (TCP if case.tcp else {})
        env["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(free_port())
        extra = {"route": "ucx"} if case.tcp and method is DISAGG else {}
        return cluster.serve(*flags, connector=method and role(side, method.connector), env=env, graphs=True, **extra)

    for tuning in {tuning.name: tuning for _, tuning in case.pairs}.values():
        yield Entry(name, case, cluster, tuning, None, [serve(tuning)])
    for method, tuning in case.pairs:
        yield Entry(
            name, case, cluster, tuning, method, [serve(tuning, method, side) for side in ("generation", "context")]
        )


def warm(entry):
    """Each server compiles its model's kernels alone, so that no transfer is made yet."""
    for server in entry.servers:
        server.await_start()
        for tokens in entry.case.lengths:
            answer(server, prompt_of(tokens), "warm")
    entry.signal(signal.SIGSTOP)


@asynccontextmanager
async def client_of(entry):
    router = entry.cluster.front(entry.servers[1:], entry.servers[:1]) if entry.method is DISAGG else None
    options = {"headers": {"Content-Type": "application/json"}, "timeout": aiohttp.ClientTimeout(40)}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2), **options) as session:
        yield Client(session, *entry.servers, router=router)
    if router:
        router.service.stop()


async def time_alone(entry, alone):
    async with client_of(entry) as client:
        await measure.use_the_pools(client, "alone", entry.case.lengths[0])
        for tokens in entry.case.lengths:
            runs = alone[entry.name, entry.tuning.name, tokens] = await measure.first_tokens(client, "alone", tokens, 0)
            entry.say(f"{tokens} tokens, first token {measure.spread([end - start for start, end, _ in runs])}")


async def time_pair(entry, alone):
    (judged, *_), longest = entry.method.ways, entry.case.lengths[0]
    # Called this way, the connector's clock does not run during prefill.
    whole = entry.method.ways[-1]
    async with client_of(entry) as client:
        if entry.method is DISAGG:
            seconds = client.generation.metric("vllm:disagg_transfer_seconds_sum")
            entry.say(f"the router's probe, with the handshake, {1e3 * seconds:.2f} ms")
        first = await measure.transfer_seconds(client, client.first_token(whole, prompt_of(longest, "first")))
        entry.say(f"first transfer {1e3 * first:.2f} ms")
        await measure.use_the_pools(client, judged, longest)
        for tokens in entry.case.lengths:
            prompts = (prompt_of(tokens, f"transfer {tokens} {index}") for index in range(7))
            seconds = [await measure.transfer_seconds(client, client.first_token(whole, each)) for each in prompts]
            entry.say(f"{tokens} tokens, transfer {measure.spread(seconds)}")
            reference = alone[entry.name, entry.tuning.name, tokens]
            base = statistics.median(end - start for start, end, _ in reference)
            for seed, way in enumerate(entry.method.ways):
                runs = await measure.first_tokens(client, way, tokens, seed)
                extra = [end - start - base for start, end, _ in runs]
                text = f"{tokens} tokens, {way}, hand-over {measure.spread(extra)}"
                same = sum(ours[2] == theirs[2] for ours, theirs in zip(runs, reference, strict=True))
                entry.say(text + (f", {same} of {len(runs)} tokens as one server's" if not seed else ""))
                if entry.method is DISAGG and way != "at once" and tokens == longest:
                    entry.say(f"in ms: {measure.timeline(entry.servers, runs)}")
        if entry.cluster.gpu and not entry.case.tcp:
            gaps = await measure.gaps_between_tokens(client, judged, longest, 0.25)
            median, p99 = (1e3 * statistics.quantiles(gaps, n=100)[at] for at in (49, 98))
            entry.say(f"between tokens {median:.2f} ms, p99 {p99:.2f} ms, of {len(gaps)}")


def run_wave(cases, device, folder):
    """Says whether every entry has been timed."""
    entries, alone, failed = [], {}, False
    with ExitStack() as stack, ThreadPoolExecutor(64) as pool:
        for name, case in cases.items():
            (folder / name).mkdir(parents=True)
            cluster = stack.enter_context(Servers(folder / name, case.save(folder / name / "model", device), device))
            entries += start(name, case, cluster)
        started = [pool.submit(warm, entry) for entry in entries]
        wait(started)
        for entry, future in zip(entries, started, strict=True):
            try:
                future.result()
                entry.signal(signal.SIGCONT)
                asyncio.run((time_pair if entry.method else time_alone)(entry, alone))
            except Exception:
                failed = True
                entry.say(f"failed\n{traceback.format_exc(-2)[-1500:]}")
            entry.signal(signal.SIGKILL)
    return not failed


def main(device, *names):
    cases = {name: CASES[device][name] for name in names or CASES[device]}
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", flush=True)
    waves = [{name: case for name, case in cases.items() if case.tcp == tcp} for tcp in (False, True)]
    with tempfile.TemporaryDirectory(prefix="bench-vllm-") as folder:
        return all([run_wave(wave, device, Path(folder)) for wave in waves])


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
