"""The router's view of one worker: a channel to it, its last status, its load, and the prompts that it has seen."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import grpc

from disagg.engine.roles import Role
from disagg.service import log, tls
from disagg.service.errors import Failure
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from transceiver.address import Address, is_loopback
from transceiver.secret import Secret

POLL_SECONDS, LIVENESS_SECONDS = 0.5, 4.5
_BLOCK_TOKENS, _REMEMBERED_BLOCKS = 16, 1 << 16

Hear = Callable[[pb.Event | Failure], None]


def prefix_hashes(prompt: Sequence[int], salt: str) -> list[int]:
    """One for each whole block. They only steer: a worker compares the tokens themselves."""
    hashes = [hash(salt)]
    for start in range(0, len(prompt) - _BLOCK_TOKENS + 1, _BLOCK_TOKENS):
        hashes.append(hash((hashes[-1], *prompt[start : start + _BLOCK_TOKENS])))
    return hashes[1:]


class Peer:
    def __init__(self, role: Role, address: Address, vocabulary: str) -> None:
        self.role, self.address, self.name = role, address, address.endpoint
        self.status = pb.StatusReply()
        self.problem: str | None = "it has not answered yet"
        """Why it gets no requests."""
        self.listed = True
        """A flag or DNS still names it."""
        self.usable_since = self.chosen_at = 0.0
        self._vocabulary = vocabulary
        self._calls: dict[asyncio.Task[None], Hear] = {}
        self._others = 0
        self._prefixes: OrderedDict[int, None] = OrderedDict()
        self._secret: Secret | None = None
        self._channels: dict[Secret | None, grpc.aio.Channel] = {}
        self._stub: Any = None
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

    @property
    def sender(self) -> str:
        return str(Address.parse(self.status.sender).via(self.address.host))

    def cached_share(self, hashes: Sequence[int]) -> float:
        hits = next((index for index, each in enumerate(hashes) if each not in self._prefixes), len(hashes))
        return hits / max(len(hashes), 1)

    def chosen_for(self, hashes: Sequence[int]) -> None:
        self.chosen_at = time.monotonic()
        for each in reversed(hashes):  # A prompt's end is forgotten before its start.
            self._prefixes[each] = None
            self._prefixes.move_to_end(each)
        while len(self._prefixes) > _REMEMBERED_BLOCKS:
            self._prefixes.popitem(last=False)

    def call(self, request: pb.PrefillRequest | pb.GenerateRequest, hear: Hear) -> asyncio.Task[None]:
        """`hear` gets each event, and a failure if there is one. Cancelling the task aborts the request."""
        if self._secret not in self._channels:
            raise Failure("worker_lost", self.problem or "")
        call = self._stub.Prefill(request) if self.role == "context" else self._stub.Generate(request)

        async def listen() -> None:
            try:
                async for event in call:
                    hear(event)
            except grpc.aio.AioRpcError as error:
                failure = Failure.of(error)
                if failure.cause == "worker_lost" and not self.problem:
                    self._note("a call to it has failed")  # Until its next status.
                hear(failure)

        def ended(task: asyncio.Task[None]) -> None:
            call.cancel()
            del self._calls[task]

        task = asyncio.create_task(listen())
        task.add_done_callback(ended)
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
        if not secrets and not is_loopback(self.address.host):
            self._note(problem := "it is not on loopback, and the router has no secret")
            return await self._lose(problem)
        valid: Sequence[Secret | None] = secrets or (None,)
        problem = ""
        for secret in sorted(valid, key=lambda each: each is not self._secret):
            if secret not in self._channels:
                self._channels[secret] = tls.dial(self.name, secret)
            stub = stubs.WorkerStub(self._channels[secret])
            try:
                status = await _status(stub)
            except grpc.aio.AioRpcError as error:
                problem = _explain(error)
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    break
            else:
                self._secret, self._stub = secret, stub
                self._accept(status)
                # The channel of a secret that has been withdrawn stays until its requests have finished.
                return await self._hang_up([] if self.busy else [each for each in self._channels if each is not secret])
        self._note(problem)
        await self._lose(problem)

    def _accept(self, status: pb.StatusReply) -> None:
        if status.instance != self.status.instance:
            self._prefixes.clear()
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
        await self._hang_up(list(self._channels))

    async def _hang_up(self, secrets: list[Secret | None]) -> None:
        await asyncio.gather(*(self._channels.pop(secret).close() for secret in secrets))


async def _status(stub: Any) -> pb.StatusReply:
    """It asks twice, since a stall of our own loop can cost one answer."""
    try:
        return await stub.Status(pb.StatusRequest(), timeout=LIVENESS_SECONDS / 2)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
    return await stub.Status(pb.StatusRequest(), timeout=LIVENESS_SECONDS / 2)


def _explain(error: grpc.aio.AioRpcError) -> str:
    """The same words each time, so that the log has one line for one outage."""
    if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
        return f"it gave no status in {LIVENESS_SECONDS:g} s: it is loading, frozen or out of reach"
    if "Connection refused" in (error.details() or ""):
        return "nothing listens there"
    return "the connection failed: it has stopped, is out of reach, or shares no secret with the router"
