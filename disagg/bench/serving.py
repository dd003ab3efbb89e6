"""What a client sees at a given request rate: from a pair of workers, and from one worker that does both phases."""

import asyncio
import json
import random
import time
from dataclasses import dataclass
from itertools import accumulate, pairwise

import aiohttp
import numpy as np

from disagg.engine.options import Options
from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.models.decoder import Model
from disagg.service.host import Front, Start, run_together
from disagg.service.router import completion
from disagg.service.router.server import Router
from disagg.service.worker.server import Limits
from transceiver.address import Address
from transceiver.layout import Layout

_SUMS = ("time_to_first_token_seconds_sum", "transfer_handover_seconds_sum", "transfer_moving_seconds_sum")
_WARM_UP_REQUESTS = 4


@dataclass(frozen=True)
class Load:
    rate: float
    requests: int
    prompt_tokens: int
    answer_tokens: int


@dataclass(frozen=True)
class Result:
    """The shares are of the time to the first token: what came after prefill, and all that had bytes on the move."""

    setup: str
    first_token_seconds: float
    first_token_p99_seconds: float
    between_tokens_seconds: float
    between_tokens_p99_seconds: float
    requests_per_second: float
    tokens_per_second: float
    transfer_share: float
    moving_share: float
    transfers: int


def measure(model: Model, layouts: dict[Role, Layout], options: Options, load: Load, start: Start) -> Result:
    """Every setup gets the same prompts at the same moments."""
    most = load.requests + _WARM_UP_REQUESTS
    limits = completion.Limits(max_requests=most, max_output_tokens=load.answer_tokens, drain_timeout=0)
    front = Front(str(model.folder), "bench", Address("127.0.0.1", 0), limits)
    setup = "disaggregated" if "context" in layouts else "one worker"

    async def client(router: Router) -> Result:
        while not router.ready:
            await asyncio.sleep(0.05)
        return await _drive(router, setup, load, model.config.vocab_size)

    if not (result := run_together(model, layouts, options, Limits(2 * most, 0), front, start, client)):
        raise KeyboardInterrupt
    if result.transfers != (load.requests if "context" in layouts else 0):
        raise DisaggError(f"only {result.transfers} of {load.requests} caches were transferred; run `disagg doctor`")
    return result


async def _drive(router: Router, setup: str, load: Load, words: int) -> Result:
    rng = random.Random(0)

    async def ask(prompt: list[int], delay: float) -> list[float]:
        """When it was due, and when each token came."""
        body = {"model": "bench", "prompt": prompt, "max_tokens": load.answer_tokens, "temperature": 0}
        times = [time.monotonic() + delay]
        await asyncio.sleep(delay)
        async with session.post("/v1/completions", json=body | {"ignore_eos": True, "stream": True}) as response:
            async for line in response.content:
                if line.strip() not in (b"", b"data: [DONE]"):
                    times.append(time.monotonic())
                    if error := json.loads(line.removeprefix(b"data: ")).get("error"):
                        raise DisaggError(f"a request failed: {error['message']}")
        return times

    async def run(delays: list[float]) -> list[list[float]]:
        return await asyncio.gather(*(ask(rng.choices(range(words), k=load.prompt_tokens), d) for d in delays))

    def totals() -> np.ndarray:
        return np.array([router.metrics.value(name) for name in (*_SUMS, "transfers_total")])

    connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(router.url, connector=connector, timeout=timeout) as session:
        await run([0.0] * _WARM_UP_REQUESTS)
        before = totals()
        answers = await run([0.0, *accumulate(rng.expovariate(load.rate) for _ in range(load.requests - 1))])
    first, handover, moving, transfers = (totals() - before).tolist()
    seconds = max(times[-1] for times in answers) - answers[0][0]
    firsts = np.quantile([times[1] - times[0] for times in answers], [0.5, 0.99])
    gaps = np.quantile([b - a for times in answers for a, b in pairwise(times[1:])], [0.5, 0.99])
    rates = load.requests / seconds, sum(len(times) - 1 for times in answers) / seconds
    return Result(
        setup, firsts[0], firsts[1], gaps[0], gaps[1], *rates, handover / first, moving / first, int(transfers)
    )
