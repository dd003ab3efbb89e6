"""Usage: python -m tests.vllm.bench cpu|cuda [CASE ...]

A wave's servers start together. While one case is timed, the servers of the others are stopped.
"""

import asyncio
import signal
import sys
import tempfile
import traceback
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path

import torch

from tests.integration.cluster import free_port
from tests.vllm.bench.cases import CASES, DISAGG, TCP
from tests.vllm.bench.figures import Pair, time_pair
from tests.vllm.checks import prompt_of
from tests.vllm.servers import Servers, answer, role

STRAGGLER_SECONDS, WAKING_SECONDS = 45, 0.5


def start(name, case, cluster):
    def serve(method, tuning, side):
        env = method.environment | (TCP if case.tcp else {}) | {"VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        options = {"connector": role(side, method.connector), "env": env, "graphs": True}
        options |= {"route": "ucx"} if case.tcp and method is DISAGG else {}
        return cluster.serve("--max-model-len", 9216, "--kv-cache-memory-bytes", case.pool, *tuning.flags, **options)

    return [
        Pair(name, case, cluster, *choice, serve(*choice, "context"), serve(*choice, "generation"))
        for choice in case.pairs
    ]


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


async def time_together(pairs, started):
    """Says whether every pair has been timed."""
    turn = asyncio.Lock()

    async def timed(pair):
        try:
            for server in pair.servers:
                started[server].result()
            await time_pair(pair, turn)
        except Exception:
            pair.say(f"failed\n{traceback.format_exc(-2)[-1500:]}")
            return False
        finally:
            for server in pair.servers:
                server.signal(signal.SIGKILL)
        return True

    for server in (server for pair in pairs for server in pair.servers):
        server.signal(signal.SIGCONT)
    await asyncio.sleep(WAKING_SECONDS)
    return all(await asyncio.gather(*map(timed, pairs)))


def run_wave(cases, device, saved):
    with ExitStack() as stack, ThreadPoolExecutor(64) as pool:
        groups = []
        for name, case in cases.items():
            model = saved[name].result()
            pairs = start(name, case, stack.enter_context(Servers(model.parent, model, device)))
            # Two cores cannot spare the ones that an idle pair keeps busy.
            groups += [pairs] if device == "cuda" else [[pair] for pair in pairs]
        started = {
            server: pool.submit(warm, server, pair.case.lengths)
            for pairs in groups
            for pair in pairs
            for server in pair.servers
        }
        await_all_but_the_stuck(started)
        return all([asyncio.run(time_together(pairs, started)) for pairs in groups])


def main(device, *names):
    cases = {name: CASES[device][name] for name in names or CASES[device]}
    print(torch.cuda.get_device_name() if device == "cuda" else "CPU", flush=True)
    waves = [{name: case for name, case in cases.items() if case.tcp == tcp} for tcp in (True, False)]
    with tempfile.TemporaryDirectory(prefix="bench-vllm-") as folder, ThreadPoolExecutor(1) as saving:
        saved = {
            name: saving.submit(case.save, Path(folder, name, "model"), device)
            for wave in waves
            for name, case in wave.items()
        }
        return all([run_wave(wave, device, saved) for wave in waves])


if __name__ == "__main__":
    sys.exit(not main(*sys.argv[1:]) if sys.argv[1:] else __doc__)
