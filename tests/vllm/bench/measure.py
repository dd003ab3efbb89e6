"""The figures of one server, or of one pair."""

import asyncio
import json
import random
import re
import statistics
import time
import uuid
from collections import defaultdict
from contextlib import asynccontextmanager
from itertools import pairwise

from tests.vllm.checks import gap, prompt_of

STREAMS, ARRIVALS, ARRIVAL_SECONDS, PAUSE_SECONDS = 4, 4, 0.25, 0.02
_TRANSFER = "(?:disagg_transfer|nixl_xfer_time)_seconds"
_METRICS = (f"{_TRANSFER}_count", f"{_TRANSFER}_sum", "disagg_moving_seconds_sum")


async def transfer(client, way, prompt):
    """Its seconds by the connector's own clock, and those of them in which our connector had bytes on the move."""

    def read():
        text = "".join(each.open("/metrics").read().decode() for each in (client.context, client.generation))
        return [sum(map(float, re.findall(rf"(?m)^vllm:{name}\S* (\S+)$", text))) for name in _METRICS]

    # A server that pushes counts it, and reports it with a later step.
    await asyncio.sleep(PAUSE_SECONDS)
    before = read()
    await client.first_token(way, prompt)
    deadline = time.monotonic() + 2
    while (after := read())[0] == before[0] and time.monotonic() < deadline:
        await asyncio.sleep(PAUSE_SECONDS)
    count, *seconds = (new - old for old, new in zip(before, after, strict=True))
    assert count, "no transfer was counted"
    return [each / count for each in seconds]


async def use_the_pools(client, way, longest):
    """Requests of many lengths that end in any order, until the free blocks lie scattered."""
    rng = random.Random(0)

    async def one_after_another(seed):
        for index in range(8):
            prompt = prompt_of(rng.randrange(20, longest // 5), 1000 + 10 * seed + index)
            await client.first_token(way, prompt, rng.randrange(2, 24))

    await asyncio.gather(*map(one_after_another, range(4)))


async def first_tokens(client, ways, tokens, count, runs):
    """Adds each call's start and its first token's arrival to `runs`, by its way. The first round only warms up."""
    computed = client.generation.computed_tokens()
    for index in range(count + 1):
        for way in ("alone", *ways):
            await asyncio.sleep(PAUSE_SECONDS)
            began, arrived, _ = await client.first_token(way, prompt_of(tokens, index))
            runs[way] += [(began, arrived)] if index else []
    computed = client.generation.computed_tokens() - computed
    assert computed <= len(ways) * (count + 1), f"the generation server has computed {computed} tokens"


async def gap_from_one_server(client, way, tokens):
    """In the first token's log-probabilities, from the context server's own. No timed request asks for them."""

    async def ask(way, prompt):
        return {"choices": [(await client.first_token(way, prompt, 1, logprobs=20))[2]]}

    return gap(await ask(way, prompt_of(tokens)), await ask("alone", prompt_of(tokens)))


@asynccontextmanager
async def running_answers(client):
    """On the generation server. Gives the times of each one's tokens."""
    times = defaultdict(list)

    async def follow(index):
        prompt = json.dumps(prompt_of(20, index))
        async for arrived, _ in client.stream(client.generation, uuid.uuid4().hex, prompt, 8000):
            times[index].append(arrived)

    streams = [asyncio.create_task(follow(index)) for index in range(STREAMS)]
    while len(times) < STREAMS and not any(each.done() for each in streams):
        await asyncio.sleep(0.05)
    yield times.values()
    assert all([each.cancel() for each in streams]), "an answer has ended before the measurement"


async def gaps_between_tokens(client, way, tokens):
    """Of answers that run while caches arrive at a steady rate."""
    prompts = [prompt_of(tokens, f"arrival {index}") for index in range(ARRIVALS)]
    async with running_answers(client) as answers:
        began = time.monotonic()
        for index, prompt in enumerate(prompts, 1):
            await client.first_token(way, prompt)
            await asyncio.sleep(began + index * ARRIVAL_SECONDS - time.monotonic())
    return [later - earlier for times in answers for earlier, later in pairwise(times) if earlier > began]


def timeline(servers, runs):
    """The median time of each step that `Timed` logs, from the start of a call."""
    noted = [(float(at), step) for each in servers for at, step in re.findall(r"TIMED (\S+) (.*)", each.log())]
    steps = defaultdict(list, {"the client has its token": [arrived - began for began, arrived in runs]})
    for began, arrived in runs:
        for at, step in noted:
            if began < at < arrived:
                steps[step].append(at - began)
    medians = sorted((statistics.median(times), step) for step, times in steps.items())
    return ", ".join(f"{step} {1e3 * seconds:.1f}" for seconds, step in medians)
