"""The router's view of one worker: a wire to it, its last status, its load, and the prompts that it has seen."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from disagg.engine.roles import Role
from disagg.service import log
from disagg.service.errors import Failure
from disagg.service.router.prefixes import Prefixes
from disagg.service.router.wire import Grpc, Unreachable, Wire
from disagg.service.rpc import worker_pb2 as pb
from transceiver import Address, Secret

POLL_SECONDS = 0.5

Event = TypeVar("Event")
Call = Callable[[Callable[[Event], None]], Awaitable[None]]
"""One call to one worker, which gives each event to its argument. It raises `Failure`, and cancelling it aborts it."""


def own_fault() -> Failure:
    """Logs the exception that is being handled, and gives what a client is told of it."""
    log.fault()
    return Failure("internal_error", "the router has a fault; its log says where")


class Peer:
    def __init__(self, role: Role, address: Address, vocabulary: str, wire: Wire | None = None) -> None:
        self.wire = wire or Grpc(address)
        self.role, self.address, self.name = role, address, address.endpoint
        self.status = pb.StatusReply()
        self.problem: str | None = "it has not answered yet"
        """Why it gets no requests."""
        self.listed = True
        """A flag or DNS still names it."""
        self.usable_since = self.chosen_at = 0.0
        self._vocabulary = vocabulary
        self._calls: dict[asyncio.Task[None], Callable[[Failure], None]] = {}
        self._others = 0
        self._prefixes = Prefixes()
        self._poll: asyncio.Task[None] | None = None

    @property
    def usable(self) -> bool:
        return self.listed and not self.problem

    @property
    def busy(self) -> bool:
        return bool(self._calls)

    @property
    def load(self) -> int:
        """Our requests now, and other routers' at the last status."""
        return len(self._calls) + self._others

    def cached_share(self, hashes: Sequence[int]) -> float:
        return self._prefixes.share(hashes)

    def chosen_for(self, hashes: Sequence[int]) -> None:
        self.chosen_at = time.monotonic()
        self._prefixes.add(hashes)

    def call(self, call: Call[Event], hear: Callable[[Event | Failure], None]) -> asyncio.Task[None]:
        """`hear` gets each event, and a failure if there is one. Cancelling the task aborts the request."""

        async def listen() -> None:
            try:
                await call(hear)
            except Failure as failure:
                if failure.cause == "worker_lost" and not self.problem:
                    self._note("a call to it has failed")  # Until its next status.
                hear(failure)
            except Exception:
                hear(own_fault())

        task = asyncio.create_task(listen())
        task.add_done_callback(self._calls.pop)
        self._calls[task] = hear
        return task

    def refresh(self, secrets: Sequence[Secret]) -> asyncio.Task[None]:
        """Ask for its status, unless that is under way."""
        if not self._poll or self._poll.done():
            self._poll = asyncio.create_task(self._ask(secrets))
        return self._poll

    async def close(self) -> None:
        if self._poll:
            self._poll.cancel()
        await self._lose("the router has let it go")

    async def _ask(self, secrets: Sequence[Secret]) -> None:
        try:
            self._accept(await self.wire.status(secrets))
        except Unreachable as error:
            self._note(str(error))
            await self._lose(str(error))

    def _accept(self, status: pb.StatusReply) -> None:
        if status.instance != self.status.instance:
            self._prefixes = Prefixes()
        self.status, self._others = status, max(status.requests - len(self._calls), 0)
        if status.role != pb.Role.Value(self.role.upper()):
            self._note(f"it is not a {self.role} worker")
        elif self._vocabulary and status.vocabulary not in ("", self._vocabulary):
            self._note("its model's vocabulary is not that of the router's --model")
        else:
            self._note("it is draining" if status.draining else None)

    def _note(self, problem: str | None) -> None:
        if self.problem and not problem:
            self.usable_since = time.monotonic()
        if problem != self.problem:
            log.event("worker down" if problem else "worker up", role=self.role, address=self.name, problem=problem)
        self.problem = problem

    async def _lose(self, why: str) -> None:
        for task, hear in self._calls.items():
            hear(Failure("worker_lost", why))
            task.cancel()
        await self.wire.close()
