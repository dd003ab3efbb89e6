"""Which workers can pair, and how their bytes really travel."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from disagg.service import log
from disagg.service.errors import Failure
from disagg.service.router.attempt import Attempt
from disagg.service.router.peer import Peer
from disagg.service.rpc import worker_pb2 as pb

_RETRY_SECONDS = 5.0
# A worker that is merely full or leaving says nothing about the link.
_NOT_THE_LINK = ("overloaded", "draining", "not_a_number")

Probe = Callable[[Attempt], Awaitable[None]]


async def probe_workers(attempt: Attempt) -> None:
    await attempt.first_token(pb.GenerateRequest(prefill={"prompt": [0, 0]}, max_tokens=1))


def mismatch(context: Peer, generation: Peer) -> str | None:
    ours, theirs = context.status, generation.status
    if ours.identity != theirs.identity:
        return "they differ in weights, config, dtype or protocol version"
    if (ours.secret_names or theirs.secret_names) and not set(ours.secret_names) & set(theirs.secret_names):
        return "they share no secret"
    return None


@dataclass
class Pair:
    """Of one start of each worker."""

    context: Peer
    generation: Peer
    problem: str | None = None
    flows: tuple[pb.Flow, ...] = ()
    route: str = ""
    transport: str = ""
    probed_at: float | None = None
    probe: asyncio.Task[None] | None = None

    def tend(self, probe: Probe) -> None:
        """A very short prompt connects and warms the pair before any user's does, and shows its route."""
        due = self.probed_at is None or (self.problem and time.monotonic() > self.probed_at + _RETRY_SECONDS)
        if due and not self.probe and self.context.usable and self.generation.usable:
            self.probe = asyncio.create_task(self._probe(probe))

    def saw(self, attempt: Attempt) -> None:
        if attempt.committed and attempt.committed.flows:
            self.flows, self.route, self.transport = tuple(attempt.committed.flows), attempt.route, attempt.transport

    async def _probe(self, probe: Probe) -> None:
        attempt, problem = Attempt(self.context, self.generation), mismatch(self.context, self.generation)
        try:
            if not problem and self.context.usable and self.generation.usable:
                await probe(attempt)
        except Failure as failure:
            problem = self.problem if failure.cause in _NOT_THE_LINK else str(failure)
        self.saw(attempt)
        if self.probed_at is None or bool(problem) != bool(self.problem):
            names = {"context": self.context.name, "generation": self.generation.name}
            how = {"problem": problem} if problem else {"route": self.route, "transport": self.transport}
            log.event("pair down" if problem else "pair up", **names, **how)
        self.problem, self.probed_at, self.probe = problem, time.monotonic(), None
