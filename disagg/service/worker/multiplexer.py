"""The service `Multiplexer` of `proto/worker.proto`: all of a router's calls in one stream."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Any

from disagg.engine import messages as m
from disagg.service import log
from disagg.service.errors import Failure
from disagg.service.mailbox import Mailbox
from disagg.service.rpc import worker_pb2 as pb
from disagg.service.worker.api import Api
from disagg.service.worker.events import fill
from disagg.service.worker.ranks import Event, Ranks

MAX_EVENTS = 1024
"""In one message, so that it stays under the 4 MiB that a client takes by default."""


class Multiplexer:
    def __init__(self, api: Api, ranks: Ranks) -> None:
        self._api, self._ranks = api, ranks
        self._streams: set[_Stream] = set()

    async def Multiplex(self, calls: AsyncIterator[pb.Call], context: Any) -> None:
        stream = _Stream(self._api, self._ranks)
        self._streams.add(stream)
        reading = asyncio.create_task(stream.read(calls))
        try:
            await stream.write(context)
        finally:
            self._streams.remove(stream)
            reading.cancel()
            stream.abort()

    def finish(self) -> None:
        """A router keeps its stream open, and the server would wait for that as it stops."""
        for stream in self._streams:
            stream.finish()


class _Stream:
    def __init__(self, api: Api, ranks: Ranks) -> None:
        self._api, self._ranks = api, ranks
        self._running: dict[str, float] = {}
        """When each call arrived, by its key."""
        self._outbox = Mailbox[tuple[Event, float]]()
        self._finishing = False

    async def read(self, calls: AsyncIterator[pb.Call]) -> None:
        try:
            async for call in calls:
                if call.HasField("prefill"):
                    self._start(call.prefill.key, call.prefill)
                elif call.HasField("generate"):
                    self._start(call.generate.prefill.key, call.generate)
                elif call.HasField("abort") and call.abort.key in self._running:
                    self._ranks.abort(call.abort.key)
        finally:
            self.finish()

    async def write(self, context: Any) -> None:
        while waiting := await self._outbox.take():
            for start in range(0, len(waiting), MAX_EVENTS):
                message = pb.Events()
                add = message.events.add
                for event, arrived in waiting[start : start + MAX_EVENTS]:
                    fill(add(key=event.key), event, arrived)
                await context.write(message)

    def finish(self) -> None:
        """End the stream after its last call."""
        self._finishing = True
        if not self._running:
            self._outbox.close()

    def abort(self) -> None:
        self._outbox.close()
        for key in self._running:
            self._ranks.abort(key)

    def _start(self, key: str, request: pb.PrefillRequest | pb.GenerateRequest) -> None:
        arrived = time.monotonic()
        try:
            self._api.submit(request, self._hear)
        except Failure as failure:
            self._outbox.put((m.Ended(key, str(failure), 0, failure.cause), arrived))
        except Exception:  # The stream's other calls go on.
            log.fault()
            self._outbox.put((m.Ended(key, "the worker has a fault; its log says where", 0, "worker_lost"), arrived))
        else:
            self._running[key] = arrived

    def _hear(self, event: Event) -> None:
        self._outbox.put((event, self._running[event.key]))
        if isinstance(event, m.Ended):
            del self._running[event.key]
            if self._finishing:
                self.finish()
