"""Times one pair, and prints its figures.

A host's speed drifts by more than the connectors differ, so the pairs of a case take turns, and each hand-over is
counted from the pair's own context server doing both phases just before.
"""

import signal
import statistics
from collections import defaultdict
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass

import aiohttp

from tests.vllm.bench import measure
from tests.vllm.bench.calls import Client
from tests.vllm.bench.cases import DISAGG, Case, Method, Tuning
from tests.vllm.checks import prompt_of
from tests.vllm.servers import Server, Servers

TURNS, LARGEST_GAP = 3, 0.1


@dataclass
class Pair:
    name: str
    case: Case
    cluster: Servers
    method: Method
    tuning: Tuning
    context: Server
    generation: Server

    @property
    def servers(self):
        return self.context, self.generation

    def say(self, text):
        print(f"{self.name}, {self.method.name}, {self.tuning.name}: {text}", flush=True)


async def time_pair(pair, turn):
    """`turn` is a lock that the case's pairs share."""
    ways, (longest, *shorter) = pair.method.ways, pair.case.lengths
    async with AsyncExitStack() as stack:
        async with turn:
            client = await stack.enter_async_context(client_of(pair))
            await time_first_transfer(pair, client, longest)
            await measure.use_the_pools(client, ways[0], longest)
            gap = max([await measure.gap_from_one_server(client, way, longest) for way in ways])
            pair.say(f"largest gap from one server {gap:.2g}")
            assert gap < LARGEST_GAP
        await time_idle(pair, client, turn, ways, longest)
        if pair.cluster.gpu and not pair.case.tcp:
            await time_beside_answers(pair, client, turn, ways[0], longest)
        for tokens in shorter:
            await time_idle(pair, client, turn, ways[:1], tokens)


@asynccontextmanager
async def client_of(pair):
    router = pair.cluster.front([pair.context], [pair.generation]) if pair.method is DISAGG else None
    options = {"headers": {"Content-Type": "application/json"}, "timeout": aiohttp.ClientTimeout(30)}
    try:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(keepalive_timeout=2), **options) as session:
            yield Client(session, pair.generation, pair.context, router)
    finally:
        if router:
            router.service.signal_all(signal.SIGKILL)


async def time_first_transfer(pair, client, tokens):
    probe = pair.generation.metric("vllm:disagg_transfer_seconds_sum")
    first, _ = await measure.transfer(client, pair.method.ways[-1], prompt_of(tokens))
    pair.say(f"first transfer {1e3 * first:.2f} ms" + (f", after a probe of {1e3 * probe:.2f}" if probe else ""))


async def time_idle(pair, client, turn, ways, tokens):
    transfers, runs = [], defaultdict(list)
    for _ in range(TURNS):
        async with turn:
            await measure.first_tokens(client, ways, tokens, pair.case.runs, runs)
            for index in range(pair.case.runs // 2):
                transfers.append(await measure.transfer(client, pair.method.ways[-1], prompt_of(tokens, index)))
    whole, moving = zip(*transfers, strict=True)
    pair.say(f"{tokens} tokens, transfer {spread(whole)}" + (f", moving {spread(moving)}" if any(moving) else ""))
    say_hand_overs(pair, f"{tokens} tokens, idle", runs)


async def time_beside_answers(pair, client, turn, way, tokens):
    gaps, runs = [], defaultdict(list)
    for _ in range(TURNS):
        async with turn:
            gaps += await measure.gaps_between_tokens(client, way, tokens)
    median, p99 = (1e3 * statistics.quantiles(gaps, n=100)[at] for at in (49, 98))
    pair.say(f"between tokens {median:.2f} ms, p99 {p99:.2f} ms, of {len(gaps)}")
    for _ in range(TURNS):
        async with turn, measure.running_answers(client):
            await measure.first_tokens(client, [way], tokens, pair.case.runs, runs)
    say_hand_overs(pair, f"{tokens} tokens, beside answers", runs)


def say_hand_overs(pair, setting, runs):
    alone = [end - start for start, end in runs.pop("alone")]
    for way, each in runs.items():
        extra = [end - start - own for (start, end), own in zip(each, alone, strict=True)]
        pair.say(f"{setting}, {way}, hand-over {spread(extra)} beyond {1e3 * statistics.median(alone):.1f}")
    if "router" in runs:
        pair.say(f"in ms: {measure.timeline(pair.servers, runs['router'])}")


def spread(seconds):
    low, median, high = (1e3 * each for each in statistics.quantiles(seconds))
    return f"{median:.2f} ms ({low:.2f} to {high:.2f})"
