"""Times a real transfer between two running workers."""

import asyncio
import time
import uuid
from collections.abc import Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass

from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.service.errors import Failure
from disagg.service.router.attempt import Attempt
from disagg.service.router.pairs import mismatch
from disagg.service.router.peer import POLL_SECONDS, Peer
from disagg.service.rpc import worker_pb2 as pb
from transceiver import Address, Secret

_TOKENS, _RUNS, _ENOUGH_SECONDS = 2048, 3, 10


@dataclass(frozen=True)
class Link:
    """Of the median run."""

    route: str
    transport: str
    tokens: int
    bytes: int
    seconds: float
    bytes_per_second: float
    runs: int


async def measure(source: Address, destination: Address, secrets: Sequence[Secret], tokens: int | None) -> Link:
    async with AsyncExitStack() as stack:
        context = await _reach("context", source, secrets, stack)
        generation = await _reach("generation", destination, secrets, stack)
        if problem := mismatch(context, generation):
            raise DisaggError(f"these workers cannot pair: {problem}; start both with the same model and secret")
        tokens = tokens or min(_TOKENS, context.status.max_tokens - 1, generation.status.max_tokens - 1)
        await _transfer(context, generation, 1)
        runs, started = list[Attempt](), time.monotonic()
        while len(runs) < _RUNS and time.monotonic() < started + _ENOUGH_SECONDS:
            runs.append(await _transfer(context, generation, tokens))
    commits = sorted((run.committed for run in runs if run.committed), key=lambda each: each.moving_seconds)
    committed = commits[len(commits) // 2]
    seconds = committed.moving_seconds
    size = sum(flow.kv_bytes + flow.state_bytes for flow in committed.flows)
    return Link(runs[0].route, runs[0].transport, tokens, size, seconds, size / seconds, len(runs))


async def _reach(role: Role, address: Address, secrets: Sequence[Secret], stack: AsyncExitStack) -> Peer:
    peer = Peer(role, address.resolved(), "")
    stack.push_async_callback(peer.close)
    await peer.refresh(secrets)
    if peer.problem:
        raise DisaggError(f"cannot use {address.endpoint} as the {role} worker: {peer.problem}")

    async def watch() -> None:
        """A status that does not come ends its calls."""
        while True:
            await asyncio.sleep(POLL_SECONDS)
            await peer.refresh(secrets)

    stack.callback(asyncio.create_task(watch()).cancel)
    return peer


async def _transfer(context: Peer, generation: Peer, tokens: int) -> Attempt:
    """A new salt makes the whole cache travel. With no overlap it does so at once, so only the link sets its pace."""
    attempt = Attempt(context, generation, overlap=False)
    request = pb.GenerateRequest(prefill={"prompt": [0] * tokens, "salt": uuid.uuid4().hex}, max_tokens=1)
    try:
        await attempt.first_token(request)
    except Failure as failure:
        raise DisaggError(str(failure)) from failure
    return attempt
