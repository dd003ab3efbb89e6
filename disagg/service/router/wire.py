"""How the router talks to one worker, and the way for our own: gRPC."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import grpc

from disagg.service import tls
from disagg.service.errors import Failure
from disagg.service.router.multiplex import Multiplex, Request
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs
from transceiver import Address, Secret

LIVENESS_SECONDS = 4.5
SILENT = "it gives no status: it is loading, frozen or out of reach"


class Unreachable(Exception):
    """Its text is the same each time, so that the log has one line for one outage."""


class Wire(Protocol):
    async def status(self, secrets: Sequence[Secret]) -> pb.StatusReply:
        """Raises `Unreachable`."""

    async def close(self) -> None:
        """A later `status` connects again."""


class Grpc:
    def __init__(self, address: Address) -> None:
        self._address = address
        self._secret: Secret | None = None
        self._running = 0
        self._channels: dict[Secret | None, grpc.aio.Channel] = {}
        self._multiplexes = False
        self._streams: dict[Secret | None, Multiplex] = {}

    async def status(self, secrets: Sequence[Secret]) -> pb.StatusReply:
        if not secrets and not self._address.is_loopback:
            raise Unreachable("it is not on loopback, and the router has no secret")
        valid: Sequence[Secret | None] = secrets or (None,)
        for secret in sorted(valid, key=lambda each: each is not self._secret):
            if secret not in self._channels:
                self._channels[secret] = tls.dial(self._address.endpoint, secret)
            try:
                status = await _status(stubs.WorkerStub(self._channels[secret]))
            except grpc.aio.AioRpcError as error:
                if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                    raise Unreachable(SILENT) from error
                if "Connection refused" in (error.details() or ""):
                    raise Unreachable("nothing listens there") from error
            else:
                self._secret, self._multiplexes = secret, status.multiplexes
                # The channel of a secret that has been withdrawn stays until its requests have finished.
                await self._hang_up([each for each in self._channels if each is not secret and not self._running])
                return status
        raise Unreachable("the connection failed: it has stopped, is out of reach, or shares no secret with the router")

    def sender(self, status: pb.StatusReply) -> str:
        """Where a generation worker collects this context worker's offers."""
        return str(Address.parse(status.sender).via(self._address.host))

    async def call(self, request: Request, hear: Callable[[pb.Event], None]) -> None:
        """`hear` gets each event. It raises `Failure`, and cancelling it aborts the request."""
        if self._secret not in self._channels:
            raise Failure.connection_broke()
        self._running += 1
        try:
            if self._multiplexes:
                await self._stream().call(request, hear)
            else:
                await _call_alone(self._channels[self._secret], request, hear)
        finally:
            self._running -= 1

    async def close(self) -> None:
        await self._hang_up(list(self._channels))

    def _stream(self) -> Multiplex:
        stream = self._streams.get(self._secret)
        if not stream or not stream.open:
            stream = self._streams[self._secret] = Multiplex(self._channels[self._secret])
        return stream

    async def _hang_up(self, secrets: list[Secret | None]) -> None:
        for secret in secrets:
            self._streams.pop(secret, None)
        await asyncio.gather(*(self._channels.pop(secret).close() for secret in secrets))


async def _call_alone(channel: grpc.aio.Channel, request: Request, hear: Callable[[pb.Event], None]) -> None:
    """For a worker of an earlier release."""
    stub = stubs.WorkerStub(channel)
    call = stub.Prefill(request) if isinstance(request, pb.PrefillRequest) else stub.Generate(request)
    try:
        async for event in call:
            hear(event)
    except grpc.aio.AioRpcError as error:
        raise Failure.of(error) from error
    finally:
        call.cancel()


async def _status(stub: Any) -> pb.StatusReply:
    """It asks twice, since a stall of our own loop can cost one answer."""
    try:
        return await stub.Status(pb.StatusRequest(), timeout=LIVENESS_SECONDS / 2)
    except grpc.aio.AioRpcError as error:
        if error.code() != grpc.StatusCode.DEADLINE_EXCEEDED:
            raise
    return await stub.Status(pb.StatusRequest(), timeout=LIVENESS_SECONDS / 2)
