"""One try at a prompt: on a pair of workers, or on a generation worker alone."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any, NamedTuple, TypeVar

from disagg.service.errors import Failure
from disagg.service.mailbox import Mailbox
from disagg.service.router.peer import Call, Peer
from disagg.service.router.wire import Grpc
from disagg.service.rpc import worker_pb2 as pb


class Chunk(NamedTuple):
    """Part of an answer that a server has written itself."""

    data: bytes
    tokens: int
    last: bool
    whole: bool = False
    """It is not streamed, so its time says nothing of the first token's."""
    failure: str = ""
    """The cause, if it tells the client that the request has failed."""


Output = TypeVar("Output", pb.Token, Chunk)


class Attempt:
    def __init__(self, context: Peer | None, generation: Peer, overlap: bool = True) -> None:
        self.context, self.generation, self._overlap = context, generation, overlap
        self.prefilled: pb.Prefilled | None = None
        self.committed: pb.Committed | None = None
        self.failed_at: Peer | None = None
        self._prefilled_at = self._committed_at = 0.0

    @property
    def route(self) -> str:
        return "+".join(sorted({flow.route for flow in self.committed.flows})) if self.committed else ""

    @property
    def transport(self) -> str:
        return "+".join(sorted({flow.transport for flow in self.committed.flows})) if self.committed else ""

    @property
    def handover_seconds(self) -> float:
        """From the end of prefill to the commit, as the router heard of them: what overlap did not hide."""
        return max(self._committed_at - self._prefilled_at, 0.0) if self.prefilled and self.committed else 0.0

    async def first_token(self, request: pb.GenerateRequest) -> pb.Token:
        async with aclosing(self.tokens(request)) as tokens:
            return (await anext(tokens))[0]

    def tokens(self, request: pb.GenerateRequest) -> AsyncGenerator[list[pb.Token], None]:
        """On our own workers."""
        request.prefill.key, context = uuid.uuid4().hex, self.context
        request.sender = _grpc(context).sender(context.status) if context else ""
        prefill = partial(_grpc(context).call, request.prefill) if context else None
        return self.run(prefill, partial(_grpc(self.generation).call, request))

    async def run(
        self, prefill: Call[pb.Event] | None, generate: Call[pb.Event | Output]
    ) -> AsyncGenerator[list[Output], None]:
        """Yields all the outputs that are waiting.

        Both calls start at once, so that the transfer overlaps prefill. Closing this aborts both.
        """
        # Once the cache is committed the context worker no longer matters, but its figures come by another call.
        heard, reported = Mailbox[Any](), asyncio.Event()
        failures: list[Failure] = []

        def hear(peer: Peer, event: pb.Event | Output | Failure) -> None:
            if isinstance(event, Failure):
                reported.set()
                if peer is self.generation or not self.committed:
                    self.failed_at = self.failed_at or peer
                    failures.append(event)
                    heard.close()
            elif not isinstance(event, pb.Event):
                heard.put(event)
            elif event.HasField("token"):
                heard.put(event.token)
            elif event.HasField("committed"):
                self.committed, self._committed_at = event.committed, time.monotonic()
            elif event.HasField("prefilled"):
                self.prefilled, self._prefilled_at = event.prefilled, time.monotonic()
                reported.set()

        calls = [self.context.call(prefill, partial(hear, self.context))] if self.context and prefill else []
        try:
            if calls and not self._overlap:
                await reported.wait()
            if not failures:
                calls.append(self.generation.call(generate, partial(hear, self.generation)))
            while outputs := await heard.take():
                if self.context and not reported.is_set():
                    await reported.wait()
                yield outputs
                newest = outputs[-1]
                if newest.last if isinstance(newest, Chunk) else newest.finish_reason:
                    return
            raise failures[0]
        finally:
            for call in calls:
                call.cancel()


def _grpc(peer: Peer) -> Grpc:
    assert isinstance(peer.wire, Grpc)
    return peer.wire
