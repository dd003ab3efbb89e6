"""One try at a prompt: on a pair of workers, or on a generation worker alone."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial

from disagg.service.errors import Failure
from disagg.service.router.peer import Peer
from disagg.service.rpc import worker_pb2 as pb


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
            return await anext(tokens)

    async def tokens(self, request: pb.GenerateRequest) -> AsyncGenerator[pb.Token, None]:
        """Both sides start at once where they can, so that the transfer overlaps prefill. Closing this aborts both."""
        request.prefill.key, request.sender, context = uuid.uuid4().hex, "", self.context
        # Once the cache is committed the context worker no longer matters, but its figures come by another call.
        heard: asyncio.Queue[pb.Token | Failure] = asyncio.Queue()
        reported = asyncio.Event()

        def hear(peer: Peer, event: pb.Event | Failure) -> None:
            if isinstance(event, Failure):
                reported.set()
                if peer is self.generation or not self.committed:
                    self.failed_at = self.failed_at or peer
                    heard.put_nowait(event)
            elif event.HasField("token"):
                heard.put_nowait(event.token)
            elif event.HasField("committed"):
                self.committed, self._committed_at = event.committed, time.monotonic()
            elif event.HasField("prefilled"):
                self.prefilled, self._prefilled_at = event.prefilled, time.monotonic()
                reported.set()

        calls = [context.call(request.prefill, partial(hear, context))] if context else []
        try:
            if context:
                if not (self._overlap and context.wire.overlaps):
                    await reported.wait()
                request.sender = context.wire.sender(context.status, request.prefill.key)
            if heard.empty():
                calls.append(self.generation.call(request, partial(hear, self.generation)))
            while isinstance(token := await heard.get(), pb.Token):
                await reported.wait()
                yield token
                if token.finish_reason:
                    return
            raise token
        finally:
            for call in calls:
                call.cancel()
