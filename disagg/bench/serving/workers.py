"""Starts our own workers for a load: a pair of them, or one that does both phases."""

import asyncio
from dataclasses import dataclass

import numpy as np

from disagg.bench.serving.client import Client
from disagg.bench.serving.figures import Figures, summarize
from disagg.bench.serving.load import WARM_UP_REQUESTS, Load
from disagg.engine.options import Options
from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.models.decoder import Model
from disagg.service.host import Front, Start, run_together
from disagg.service.router import completion
from disagg.service.router.server import Router
from disagg.service.worker.server import Limits
from transceiver import Address, Layout

_SUMS = ("time_to_first_token_seconds_sum", "transfer_handover_seconds_sum", "transfer_moving_seconds_sum")
_NAME = "bench"


@dataclass(frozen=True)
class Result:
    """The shares are of the time to the first token: what came after prefill, and all that had bytes on the move."""

    setup: str
    figures: Figures
    transfer_share: float
    moving_share: float
    transfers: int


def measure(model: Model, layouts: dict[Role, Layout], options: Options, load: Load, start: Start) -> Result:
    most = load.requests + WARM_UP_REQUESTS
    limits = completion.Limits(max_requests=most, max_output_tokens=load.answer_tokens, drain_timeout=0)
    front = Front(str(model.folder), _NAME, Address("127.0.0.1", 0), limits)
    setup = "disaggregated" if "context" in layouts else "one worker"

    async def client(router: Router) -> Result:
        while not router.ready:
            await asyncio.sleep(0.05)
        return await _drive(router, Client(router.url, model.config.vocab_size), setup, load)

    if not (result := run_together(model, layouts, options, Limits(2 * most, 0), front, start, client)):
        raise KeyboardInterrupt
    if result.transfers != (load.requests if "context" in layouts else 0):
        raise DisaggError(f"only {result.transfers} of {load.requests} caches were transferred; run `disagg doctor`")
    return result


async def _drive(router: Router, client: Client, setup: str, load: Load) -> Result:
    def totals() -> np.ndarray:
        return np.array([router.metrics.value(name) for name in (*_SUMS, "transfers_total")])

    await client.run(_NAME, load.warm_up())
    before = totals()
    answers = await client.run(_NAME, load)
    first, handover, moving, transfers = (totals() - before).tolist()
    return Result(setup, summarize(answers), handover / first, moving / first, int(transfers))
