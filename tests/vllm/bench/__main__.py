"""Usage: python -m tests.vllm.bench cpu|cuda [CASE ...]

A wave's servers start together. While one pair is timed, all the others are stopped. A pair's hand-over is counted from
its own context server doing both phases, in turns with it, since no two processes are equally fast.
"""

import asyncio
import signal
import statistics
import sys
import tempfile
import traceback
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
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
from tests.vllm.servers import Server, Servers, answer, role

STRAGGLER_SECONDS = 45


@dataclass
class Pair:
    name: str
    case: Case
    cluster: Servers
    method: Method
    tuning: Tuning
    context: Server
    generation: Server

    def say(self, text):
        print(f"{self.name}, {self.method.name}, {self.tuning.name}: {text}", flush=True)


def start(name, case, cluster):
    """Pairs that differ only in their context servers share a generation server."""
    started = {}

    def serve(method, side, *flags):
        if (method.name, side, flags) not in started:
            env = method.environment | (TCP if case.tcp else {}) | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
            options = {"connector": role(side, method.connector), "env": env, "graphs": True}
            options |= {"route": "ucx"} if case.tcp and method is DISAGG else {}
            sizes = ("--max-model-len", 9216, "--kv-cache-memory-bytes", case.pool)
            started[method.name, side, flags] = cluster.serve(*sizes, *flags, **options)
        return started[method.name, side, flags]

    for method, tuning in case.pairs:
        context = serve(method, "context", *tuning.flags, *tuning.context_flags)
        yield Pair(name, case, cluster, method, tuning, context, serve(method, "generation", *tuning.flags))


def warm(server, lengths):
    """Each server compiles its model's kernels alone, so that no transfer is made yet."""
    server.await_start()
    for tokens in lengths:
        answer(server, prompt_of(tokens), "warm")
    server.signal(signal.SIGSTOP)


def await_all_but_the_stuck(started):
    """A server can hang at its start. It then costs only its own pair."""
    waiting = set(started.values())
    while waiting:
        most_are_up = len(waiting) <= len(started) / 4
        done, waiting = wait(waiting, STRAGGLER_SECONDS if most_are_up else None, FIRST_COMPLETED)
        for server in (server for server, future in started.items() if not done and future in waiting):
            server.signal(signal.SIGKILL)


@asynccontextmanager
async def client_of(pair):
    router = pair.cluster.front([pair.context], [pair.generation]) if pair.method is DISAGG else None
    options = {"headers": {"Content-Type": "application/json"}, "timeout": aiohttp.ClientTimeout(30)}
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2), **options) as session:
        yield Client(session, pair.generation, pair.context, router)
    if router:
        router.service.signal_all(signal.SIGKILL)


async def time_transfers(pair, client, tokens):
    count, way = pair.case.runs // 2, pair.method.ways[-1]
    before = pair.generation.metric("vllm:disagg_moving_seconds_sum")
    prompts = (prompt_of(tokens, index) for index in range(count))
    seconds = [await measure.transfer_seconds(client, client.first_token(way, each)) for each in prompts]
    moving = (pair.generation.metric("vllm:disagg_moving_seconds_sum") - before) / count
    pair.say(
        f"{tokens} tokens, transfer {measure.spread(seconds)}" + (f", moving {1e3 * moving:.2f}" if moving else "")
    )


async def time_hand_overs(pair, client, ways, tokens, count, setting):
    runs = await measure.first_tokens(client, ("alone", *ways), tokens, count)
    alone = statistics.median(end - start for start, end in runs["alone"])
    for way in ways:
        extra = measure.spread([end - start - alone for start, end in runs[way]])
        pair.say(f"{tokens} tokens, {setting}, {way}, hand-over {extra} beyond {1e3 * alone:.2f}")
    if pair.method is DISAGG:
        pair.say(f"{ways[0]}, in ms: {measure.timeline((pair.context, pair.generation), runs[ways[0]])}")


async def time_beside_answers(pair, client, way, tokens):
    gaps = await measure.gaps_between_tokens(client, way, tokens)
    median, p99 = (1e3 * statistics.quantiles(gaps, n=100)[at] for at in (49, 98))
    pair.say(f"between tokens {median:.2f} ms, p99 {p99:.2f} ms, of {len(gaps)}")
    async with measure.running_answers(client):
        await time_hand_overs(pair, client, [way], tokens, pair.case.runs, "beside answers")


async def time_pair(pair):
    ways, longest = pair.method.ways, pair.case.lengths[0]
    before = pair.generation.metric("vllm:disagg_transfer_seconds_sum")
    async with client_of(pair) as client:
        probe = pair.generation.metric("vllm:disagg_transfer_seconds_sum") - before
        first = await measure.transfer_seconds(client, client.first_token(ways[-1], prompt_of(longest)))
        pair.say(f"first transfer {1e3 * first:.2f} ms" + (f", after a probe of {1e3 * probe:.2f}" if probe else ""))
        await measure.use_the_pools(client, ways[0], longest)
        for tokens in pair.case.lengths:
            await time_transfers(pair, client, tokens)
            await time_hand_overs(pair, client, ways, tokens, pair.case.runs, "idle")
        if pair.cluster.gpu and not pair.case.tcp:
            await time_beside_answers(pair, client, ways[0], longest)
        pair.say(f"largest gap from one server {await measure.largest_gap(client, ways[0], longest):.2g}")


def run_wave(cases, device, saved):
    """Says whether every pair has been timed."""
    pairs, failed = [], False
    with ExitStack() as stack, ThreadPoolExecutor(64) as pool:
        for name, case in cases.items():
            model = saved[name].result()
            cluster = stack.enter_context(Servers(model.parent, model, device))
            pairs += start(name, case, cluster)
        lengths = {server: pair.case.lengths for pair in pairs for server in (pair.context, pair.generation)}
        started = {server: pool.submit(warm, server, each) for server, each in lengths.items()}
        await_all_but_the_stuck(started)
        for pair in pairs:
            try:
                for server in (pair.context, pair.generation):
                    started[server].result()
                    server.signal(signal.SIGCONT)
                asyncio.run(time_pair(pair))
            except Exception:
                failed = True
                pair.say(f"failed\n{traceback.format_exc(-2)[-1500:]}")
            pair.context.signal(signal.SIGKILL)
            pair.generation.signal(signal.SIGSTOP)
    return not failed


def main(device, *names):
    cases = {name: CASES[device][name] for name in names or CASES[device]}
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", flush=True)
    waves = [{name: case for name, case in cases.items() if case.tcp == tcp} for tcp in (False, True)]
    with tempfile.TemporaryDirectory(prefix="bench-vllm-") as folder, ThreadPoolExecutor(1) as saving:
        saved = {name: saving.submit(case.save, Path(folder, name, "model"), device) for name, case in cases.items()}
        return all([run_wave(wave, device, saved) for wave in waves])


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
