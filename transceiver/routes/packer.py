"""The sending end of the UCX route: pack a chunk into a slot, send it, and give the slot back."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from transceiver.control.messages import Chunk, Message, Opened, OpenUcx, Sent, Warm
from transceiver.copy.checksum import Tally
from transceiver.copy.jobs import ALIGN, Copy, Jobs, Span
from transceiver.copy.lane import Lane
from transceiver.errors import Incompatible, ProtocolError, TransferError
from transceiver.layouts.mark import Mark
from transceiver.links.ucx import carrier
from transceiver.links.ucx.worker import Ucx
from transceiver.memory.buffer import Slot, TransferBuffer
from transceiver.sending.outgoing import Outgoing
from transceiver.settings import Settings


@dataclass
class _Stream:
    offer: Outgoing
    id: bytes
    step: Span
    """What is left to pack of the current step."""
    unsent: int
    queued: bool = False


class Packer:
    """Serves one receiving rank. A failure of UCX ends the link, through `broken`."""

    def __init__(
        self,
        jobs: Jobs,
        lane: Lane,
        buffer: TransferBuffer,
        ucx: Ucx,
        request: OpenUcx,
        send: Callable[[Message], None],
        broken: Callable[[TransferError], None],
        settings: Settings,
    ) -> None:
        self._jobs, self._lane, self._buffer, self._ucx = jobs, lane, buffer, ucx
        self._send, self._broken, self._clock = send, broken, settings.clock
        self._tag = request.first_tag
        self._chunk_bytes = min(buffer.chunk_bytes, request.chunk_bytes) // ALIGN * ALIGN
        if self._chunk_bytes <= 0 or not 0 <= self._tag < 1 << 63:
            raise ProtocolError(f"a receiver asked for chunks of {request.chunk_bytes} bytes from the tag {self._tag}")
        self._sending = 0
        self._moved = self._clock()
        self._open = False
        self._endpoint = ucx.connect(request.address, self._check)
        self._post(Warm(), buffer.scrap(self._chunk_bytes), partial(self._warmed, request, settings.checksum))

    def start(self, offer: Outgoing, have: int) -> Callable[[], None]:
        """Send what the receiver lacks. Call the result whenever the offer advances."""
        if not self._open:
            raise ProtocolError("a receiver asked for bytes before its link was open")
        if not 0 <= have <= offer.whole.tokens:
            raise ProtocolError(f"a receiver claims {have} of {offer.whole.tokens} tokens")
        tokens, held = offer.whole.tokens, Mark(have)
        unsent = self._jobs.span(tokens, held, offer.whole).stop
        stream = _Stream(offer, offer.id or b"", Span(tokens, held, held, 0, 0), unsent)
        self._queue(stream)
        return partial(self._queue, stream)

    def stalled(self, seconds: float) -> bool:
        return self._sending > 0 and self._clock() - self._moved > seconds

    def close(self) -> None:
        self._ucx.disconnect(self._endpoint)

    def _warmed(self, request: OpenUcx, checksum: bool | None) -> None:
        lanes, wishes = self._endpoint.lanes, {checksum, request.checksum}
        transport = carrier.transport(self._endpoint.protocol, lanes, request.end)
        self._jobs.checks = True in wishes or (None in wishes and carrier.needs_checksum(transport, lanes, request.end))
        try:
            self._ucx.require(transport)
            self._lane.prepare(self._jobs)
        except Incompatible as error:
            return self._broken(error)
        except Exception as error:  # A kernel may fail to compile. Nobody should wait for the deadline.
            return self._broken(TransferError(f"the sender cannot open the UCX route: {error}"))
        self._open = True
        self._send(Opened(request.first_tag, transport, self._jobs.checks))

    def _next(self, stream: _Stream) -> Span:
        """The rest of this step, or else all that has become ready since."""
        step = stream.step
        if step.start < step.stop:
            return step
        return self._jobs.span(step.tokens, step.until, step.until.join(stream.offer.mark))

    def _queue(self, stream: _Stream) -> None:
        if not stream.queued and not stream.offer.done and (step := self._next(stream)).stop:
            stream.queued = True
            stream.step = step
            self._buffer.request(min(step.stop - step.start, self._chunk_bytes), partial(self._pack, stream))

    def _pack(self, stream: _Stream, slot: Slot) -> None:
        stream.queued = False
        if stream.offer.done:
            return slot.release()
        chunk = stream.step._replace(stop=stream.step.start + slot.size)
        stream.step = stream.step._replace(start=chunk.stop)
        tally = Tally() if self._jobs.checks else None
        copy = Copy(self._jobs, chunk, source=stream.offer.tables, buffer=slot.address, tally=tally)
        self._lane.copy(copy, partial(self._packed, stream, copy, slot))
        self._queue(stream)

    def _packed(self, stream: _Stream, copy: Copy, slot: Slot, error: Exception | None) -> None:
        if error:
            stream.offer.fail(TransferError(f"packing failed: {error}"))
        if stream.offer.done:
            # The blocks may have been reused under the copy, so these bytes go nowhere.
            return slot.release()
        span, checksum = copy.span, copy.tally.value if copy.tally else 0
        header = Chunk(stream.offer.key, stream.id, span.until, span.start, span.stop, self._tag, checksum)
        self._post(header, slot, partial(self._sent, stream, slot.size))

    def _sent(self, stream: _Stream, size: int) -> None:
        stream.unsent -= size
        stream.offer.touch()
        if not stream.unsent and not stream.offer.done:
            self._send(Sent(stream.offer.key, stream.id))

    def _post(self, header: Message, slot: Slot, sent: Callable[[], None]) -> None:
        def done(error: Exception | None) -> None:
            self._sending -= 1
            self._moved = self._clock()
            self._check(error)
            if not error:
                sent()
            slot.release()

        if not self._sending:
            self._moved = self._clock()
        self._sending += 1
        self._ucx.send(self._endpoint, slot, self._tag, done)
        self._tag += 1
        self._send(header)

    def _check(self, error: Exception | None) -> None:
        if isinstance(error, TransferError):
            self._broken(error)
        elif error:
            self._broken(TransferError(f"UCX could not send ({error}); check UCX_TLS and UCX_NET_DEVICES"))
