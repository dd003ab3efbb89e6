"""The receiving end of the UCX route: take a chunk into a slot, unpack it, and give the slot back.

Bytes from the network never land in the pool, so a late or stalled message cannot touch a reused block.
"""

import secrets
from collections import deque
from collections.abc import Callable
from functools import partial

from transceiver.buffer import Slot, TransferBuffer
from transceiver.copy.jobs import ALIGN, Copy, Jobs, Span
from transceiver.copy.lane import Done, Lane
from transceiver.errors import TransferError
from transceiver.messages import Ask, Chunk, Message, OpenUcx
from transceiver.routes.inflow import Inflow
from transceiver.ucx import Arrival, Ucx

_MAX_AHEAD = 1 << 12
"""A sender's buffer has fewer slots than this, so no message is further ahead of its header."""

Use = Callable[[Arrival, Slot, Exception | None], None]


def drop(arrival: Arrival, slot: Slot, error: Exception | None) -> None:
    slot.release()


class Unpacker:
    """Pairs the n-th header from zmq with the n-th message from UCX, whichever comes first."""

    name = "ucx"

    def __init__(
        self,
        jobs: Jobs,
        lane: Lane,
        buffer: TransferBuffer,
        ucx: Ucx,
        sender: bytes,
        send: Callable[[Message], None],
        ready: Done,
    ) -> None:
        self.jobs, self._buffer, self._ucx, self._send, self._ready = jobs, buffer, ucx, send, ready
        # UCX lets anyone connect. Only a sender that has passed the handshake learns the tags that are accepted.
        self._tag = secrets.randbits(63)
        self._uses: deque[Use] = deque()
        self._arrivals: dict[int, Arrival] = {}
        lane.prepare(jobs)
        # Nothing is sent through it. UCX joins it to the sender's, so closing it ends a receive that has stalled.
        self._endpoint = ucx.connect(sender, lambda error: ready(error) if error else None)
        send(OpenUcx(ucx.address, self._tag, buffer.chunk_bytes))

    @property
    def transport(self) -> str:
        return self._endpoint.transport

    def awaits(self, arrival: Arrival) -> bool:
        return 0 <= arrival.tag - self._tag < _MAX_AHEAD and arrival.tag not in self._arrivals

    def accept(self, flow: Inflow) -> None:
        """The sender reads its own tables."""

    def start(self, flow: Inflow) -> None:
        self._send(Ask(flow.landing.key, flow.offer.id, flow.taken.until.tokens))

    def advance(self, flow: Inflow) -> None:
        """The sender pushes."""

    def close(self) -> None:
        while self._arrivals:
            self._ucx.discard(self._arrivals.popitem()[1])
        self._ucx.disconnect(self._endpoint)

    def on_warm(self) -> None:
        def use(arrival: Arrival, slot: Slot, error: Exception | None) -> None:
            slot.release()
            self._ready(error)

        self._uses.append(use)
        self._pair()

    def on_chunk(self, flow: Inflow | None, chunk: Chunk) -> None:
        span = self._follow(flow, chunk) if flow else None
        self._uses.append(partial(self._unpack, flow, span) if flow and span else drop)
        self._pair()

    def on_arrival(self, arrival: Arrival) -> None:
        self._arrivals[arrival.tag] = arrival
        self._pair()

    def _pair(self) -> None:
        while self._uses and self._tag in self._arrivals:
            self._tag += 1
            self._fetch(self._arrivals.pop(self._tag - 1), self._uses.popleft())

    def _fetch(self, arrival: Arrival, use: Use) -> None:
        """Even a message that nobody wants is fetched, since its sender's slot is held until then."""

        def receive(slot: Slot) -> None:
            self._ucx.receive(self._endpoint, arrival, slot, partial(use, arrival, slot))

        self._buffer.request(arrival.size, receive)

    def _follow(self, flow: Inflow, chunk: Chunk) -> Span | None:
        """Place a chunk by our own plan. It must continue the stream exactly, so each byte lands once."""
        step = flow.taken
        if step.start == step.stop and step.until.within(chunk.until) and chunk.until.within(flow.ready):
            step = self.jobs.span(step.tokens, step.until, chunk.until)
        continues = (chunk.until, chunk.start) == (step.until, step.start) and step.start < chunk.stop <= step.stop
        if not flow.expected or not continues or chunk.start % ALIGN:
            flow.landing.fail(TransferError("the sender sent a chunk that does not continue the transfer"))
            return None
        flow.taken = step._replace(start=chunk.stop)
        return step._replace(stop=chunk.stop)

    def _unpack(self, flow: Inflow, span: Span, arrival: Arrival, slot: Slot, error: Exception | None) -> None:
        def done(written: bool) -> None:
            flow.landed += arrival.size * written
            slot.release()

        if error or arrival.size != span.stop - span.start:
            flow.landing.fail(TransferError(f"UCX could not receive: {error or 'a chunk has the wrong size'}"))
        flow.landing.write(Copy(self.jobs, span, destination=flow.landing.tables, buffer=slot.address), done)
