"""All the calls to one worker in one gRPC stream, so that a step's tokens cost one message."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import grpc

from disagg.service.errors import Failure
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.rpc import worker_pb2_grpc as stubs

Request = pb.PrefillRequest | pb.GenerateRequest


class _Caller(NamedTuple):
    hear: Callable[[pb.Event], None]
    ended: asyncio.Future[Failure | None]


class Multiplex:
    """It lasts until its channel closes or breaks, or the worker stops."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._stream = stubs.MultiplexerStub(channel).Multiplex()
        self._callers: dict[str, _Caller] = {}
        self._outbox = asyncio.Queue[pb.Call]()
        self._writing = asyncio.create_task(self._write())
        self._reading = asyncio.create_task(self._read())

    @property
    def open(self) -> bool:
        return not self._reading.done()

    async def call(self, request: Request, hear: Callable[[pb.Event], None]) -> None:
        """Raises `Failure`. Cancelling it aborts the request."""
        if not self.open:
            raise Failure.connection_broke()
        call = pb.Call()
        # A constructor would take four times as long to copy the prompt.
        if isinstance(request, pb.PrefillRequest):
            key = request.key
            call.prefill.CopyFrom(request)
        else:
            key = request.prefill.key
            call.generate.CopyFrom(request)
        caller = self._callers[key] = _Caller(hear, asyncio.get_running_loop().create_future())
        self._outbox.put_nowait(call)
        try:
            if failure := await caller.ended:
                raise failure
        finally:
            if self._callers.pop(key, None):
                self._outbox.put_nowait(pb.Call(abort={"key": key}))

    async def _write(self) -> None:
        # The reader learns of a broken stream too, and tells the callers.
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                await self._stream.write(await self._outbox.get())

    async def _read(self) -> None:
        try:
            with suppress(grpc.aio.AioRpcError):
                async for message in self._stream:
                    for event in message.events:
                        self._deliver(event)
        finally:
            self._writing.cancel()
            self._stream.cancel()
            for key in list(self._callers):
                self._end(key, Failure.connection_broke())

    def _deliver(self, event: pb.Event) -> None:
        if not (caller := self._callers.get(event.key)):
            return
        if not event.HasField("ended"):
            caller.hear(event)
        else:
            self._end(event.key, Failure(event.ended.cause, event.ended.error) if event.ended.error else None)

    def _end(self, key: str, failure: Failure | None) -> None:
        ended = self._callers.pop(key).ended
        if not ended.cancelled():
            ended.set_result(failure)
