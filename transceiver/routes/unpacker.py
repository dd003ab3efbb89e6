"""The receiving end of the UCX route: take a chunk into a slot, unpack it, and give the slot back.

Bytes from the network never land in the pool, so a late or stalled message cannot touch a reused block.
"""

import secrets
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from transceiver.control.messages import Ask, Chunk, Message, Opened, OpenUcx, Ready, Welcome
from transceiver.copy.checksum import Tally
from transceiver.copy.jobs import ALIGN, Copy, Jobs, Span
from transceiver.copy.lane import Done, Lane
from transceiver.errors import Corrupted, ProtocolError, TransferError
from transceiver.links.network import TRANSPORTS
from transceiver.links.ucx.carrier import ReceivingEnd
from transceiver.links.ucx.worker import Arrival, Ucx
from transceiver.memory import sharing
from transceiver.memory.buffer import Slot, TransferBuffer
from transceiver.routes.inflow import Inflow

_MAX_AHEAD = _MAX_HEADERS = 1 << 16
"""How far a link's UCX messages may be ahead of their headers, and the reverse. UCX sends small ones unasked."""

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
        welcome: Welcome,
        checksum: bool | None,
        send: Callable[[Message], None],
        ready: Done,
    ) -> None:
        """`ready` is called once the link is warm, and again if it breaks."""
        self.jobs, self._buffer, self._ucx, self._send, self._ready = jobs, buffer, ucx, send, ready
        self._lane = lane
        self.transport = ""
        """The sender names it, once it has seen what carried the warm-up message."""
        self._warm = False
        # UCX lets anyone connect. Only a sender that has passed the handshake learns the tags that are accepted.
        self._tag = self._first_tag = secrets.randbits(62)
        self._uses: deque[Use] = deque()
        self._arrivals: dict[int, Arrival] = {}
        self._mapping: sharing.HostMapping | sharing.GpuMapping | None = None
        if welcome.buffer:
            # UCX maps the sender's buffer for each chunk, which is quick only while it is mapped already.
            with suppress(sharing.Unmappable):
                self._mapping = sharing.attach(welcome.buffer, buffer.data.device)
        # Nothing is sent through it. UCX joins it to the sender's, so closing it ends a receive that has stalled.
        self._endpoint = ucx.connect(welcome.ucx, partial(self._connected, checksum))

    def awaits(self, arrival: Arrival) -> bool:
        return 0 <= arrival.tag - self._tag < _MAX_AHEAD and arrival.tag not in self._arrivals

    def accept(self, flow: Inflow, ready: Ready) -> None:
        """The sender reads its own tables."""

    def ask(self, flow: Inflow) -> None:
        self._send(Ask(flow.landing.key, flow.offer.id, flow.taken.until.tokens))

    def advance(self, flow: Inflow) -> None:
        """The sender pushes."""

    def close(self) -> None:
        while self._arrivals:
            self._ucx.discard(self._arrivals.popitem()[1])
        self._ucx.disconnect(self._endpoint)
        if self._mapping:
            self._mapping.close()

    def on_warm(self) -> None:
        if self._tag + len(self._uses) != self._first_tag:
            raise ProtocolError("an unexpected Warm")

        def use(arrival: Arrival, slot: Slot, error: Exception | None) -> None:
            slot.release()
            self._warm = True
            if error or self.transport:
                self._ready(error)

        self._uses.append(use)
        self._pair()

    def on_opened(self, opened: Opened) -> None:
        if self.transport or opened.first_tag != self._first_tag or opened.transport not in (*TRANSPORTS, "other"):
            raise ProtocolError("an unexpected Opened")
        self.transport, self.jobs.checks = opened.transport, opened.checksum
        try:
            self._ucx.require(self.transport)
            self._lane.prepare(self.jobs)
        except Exception as error:  # A kernel may fail to compile, too. Nobody should wait for the deadline.
            return self._ready(error)
        if self._warm:
            self._ready(None)

    def on_chunk(self, flow: Inflow | None, chunk: Chunk) -> None:
        if chunk.tag < self._tag + len(self._uses):
            raise ProtocolError("a chunk's header came twice")
        if chunk.tag > self._tag + len(self._uses) or len(self._uses) >= _MAX_HEADERS:
            return self._ready(TransferError("its headers and its messages are out of step"))
        span = self._follow(flow, chunk) if flow else None
        self._uses.append(partial(self._unpack, flow, span, chunk.checksum) if flow and span else drop)
        self._pair()

    def on_arrival(self, arrival: Arrival) -> None:
        self._arrivals[arrival.tag] = arrival
        self._pair()

    def _connected(self, checksum: bool | None, error: Exception | None) -> None:
        if error:
            return self._ready(error)
        end = ReceivingEnd(self._buffer.data.is_cuda, self._endpoint.lanes, self._mapping is not None)
        self._send(OpenUcx(self._ucx.address, self._tag, self._buffer.chunk_bytes, checksum, end))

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
        follows = chunk.until.fits(step.tokens) and step.until.within(chunk.until) and chunk.until.within(flow.ready)
        if step.start == step.stop and follows:
            step = self.jobs.span(step.tokens, step.until, chunk.until)
        continues = (chunk.until, chunk.start) == (step.until, step.start) and step.start < chunk.stop <= step.stop
        if not flow.expected or not continues or chunk.start % ALIGN:
            flow.landing.fail(TransferError("the sender sent a chunk that does not continue the transfer"))
            return None
        flow.taken = step._replace(start=chunk.stop)
        return step._replace(stop=chunk.stop)

    def _unpack(
        self, flow: Inflow, span: Span, checksum: int, arrival: Arrival, slot: Slot, error: Exception | None
    ) -> None:
        tally = Tally() if self.jobs.checks else None

        def done(written: bool) -> None:
            if written and tally and tally.value != checksum:
                flow.landing.fail(Corrupted(f"a chunk of {flow.landing.key!r} does not have the sender's checksum"))
            flow.landed += arrival.size * written
            slot.release()

        if error or arrival.size != span.stop - span.start:
            flow.landing.fail(TransferError(f"UCX could not receive: {error or 'a chunk has the wrong size'}"))
        flow.landing.write(Copy(self.jobs, span, (), flow.landing.tables, slot.address, tally), done)
