"""The receiving end of the staged route: read each chunk that is announced, unpack it, and say that it is taken.

Bytes from the network land in a slot and never in the pool, so a late or stalled read cannot touch a reused block.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from transceiver.control.messages import Offer, Ready
from transceiver.copy.checksum import Checksum
from transceiver.copy.jobs import Copy, Jobs, Span
from transceiver.errors import Corrupted, Incompatible, PeerLost, TimedOut, TransferError, Unreachable
from transceiver.layouts.mark import Mark
from transceiver.links.interface import Link
from transceiver.memory.buffer import Account, Slot
from transceiver.memory.lease import LeaseReader
from transceiver.memory.placement import ALIGN
from transceiver.routes.interface import IncomingView, Inflow, Inlet, Peer
from transceiver.routes.staged.messages import TERMS, Ask, Chunk, Invitation, Taken, Terms, Vouch
from transceiver.routes.staged.staging import Staging

_TRIAL_BYTES = 1 << 20


class StagedInflow(Inflow):
    def __init__(self, incoming: IncomingView, offer: Offer, inlet: "StagedInlet") -> None:
        super().__init__(incoming, offer)
        self._inlet = inlet
        self._jobs = inlet.jobs
        self._have: Mark | None = None
        """What the receiver had before. It is None while no blocks are reserved."""
        self._span = Span(incoming.tokens, Mark(), Mark(), 0, 0)
        """What is left to be announced of the present span."""
        self._checksum = Checksum() if self._jobs.checks else None
        self._vouch: Vouch | None = None

    @property
    def is_wanted(self) -> bool:
        return self._have is not None

    def hear(self, ready: Ready) -> None:
        super().hear(ready)
        self._count_due()

    def start(self, have: int) -> None:
        self._have = Mark(have)
        self._span = self._span._replace(until=self._have)
        self._inlet.inflows[self.offer.id] = self
        self._inlet.sender.send(Ask(self.incoming.key, self.offer.id, have))
        self._count_due()

    def stop(self) -> None:
        self._have = None
        self._inlet.inflows.pop(self.offer.id, None)

    def place(self, chunk: Chunk) -> Span | None:
        """Place a chunk by this rank's own plan. It must continue the stream exactly, so that each byte lands once."""
        span = self._span
        is_next_span = (
            chunk.until.fits(span.tokens) and span.until.within(chunk.until) and chunk.until.within(self.ready)
        )
        if span.start == span.stop and is_next_span:
            span = self._jobs.span(span.tokens, span.until, chunk.until)
        if (chunk.until, chunk.start) != (span.until, span.start) or not span.start < chunk.stop <= span.stop:
            return None
        placed, self._span = span.split(chunk.stop - chunk.start)
        return placed

    def unpack(self, span: Span, address: int, done: Callable[[], None]) -> None:
        def copied(wanted: bool) -> None:
            done()
            if wanted:
                self.landed += span.stop - span.start
                self._verify()

        copy = Copy(self._jobs, span, destination=self.incoming.tables, buffer=address, checksum=self._checksum)
        self.incoming.write(copy, copied)

    def hear_vouch(self, vouch: Vouch) -> None:
        self._vouch = vouch
        self._verify()
        self.incoming.progress()

    def _count_due(self) -> None:
        if self._have is not None:
            self.ready = self.ready.join(self._have)
            self.due = self._jobs.span(self.incoming.tokens, self._have, self.ready).stop
            self._verify()

    def _verify(self) -> None:
        if self.note is None or self.landed < self.due:
            return
        # The sender revokes a lease before it takes that offer's slots back, so the lease can save a round trip.
        if self._inlet.leases and self._inlet.leases.holds(self.offer.lease):
            self.vouched = True
        elif self._vouch:
            self.vouched = not self._checksum or self._checksum.value == self._vouch.checksum
            if not self.vouched:
                self.incoming.fail(Corrupted(f"the bytes of {self.incoming.key!r} do not have the sender's checksum"))


@dataclass
class _Fetch:
    """A chunk that is read into this rank's buffer, in as many parts as the slots make it."""

    inflow: StagedInflow
    chunk: Chunk
    unasked: Span
    reads: int = 0


class StagedInlet(Inlet):
    def __init__(
        self, staging: Staging, jobs: Jobs, account: Account, sender: Peer, link: Link, invitation: Invitation
    ) -> None:
        self.jobs = jobs
        self.sender = sender
        self.inflows: dict[bytes, StagedInflow] = {}
        self.leases: LeaseReader | None = None
        """The sender's leases, if this rank can read them and needs no checksum from the sender."""
        with suppress(Unreachable):
            self.leases = None if jobs.checks else LeaseReader(invitation.leases)
        self._staging = staging
        self._account = account
        self._link = link
        self._buffer_bytes = invitation.buffer_bytes
        self._reads = 0
        self._waiting_since = 0.0

    def open(self, opened: Callable[[bytes], None]) -> None:
        """A first read, of bytes that mean nothing, sets the link up and shows what carries it."""

        def agree() -> None:
            self.transport = self._link.transport
            try:
                self._staging.check_transport(self.transport)
            except Incompatible as error:
                return self.sender.drop(error)
            opened(TERMS.encode(Terms(self.transport, self.jobs.checks)))

        def tried(slot: Slot) -> None:
            slot.release()
            agree()

        if self._link.mapped_address:
            return agree()
        size = min(_TRIAL_BYTES, self._buffer_bytes)
        self._account.request(size, lambda slot: self._read(0, slot, partial(tried, slot)))

    def inflow(self, incoming: IncomingView, offer: Offer) -> Inflow:
        return StagedInflow(incoming, offer, self)

    def handle(self, message: object) -> None:
        match message:
            case Chunk():
                self._take(message)
            case Vouch():
                if message.id in self.inflows:
                    self.inflows[message.id].hear_vouch(message)
            case _:
                super().handle(message)

    def tick(self) -> None:
        if self._reads and self._staging.clock() - self._waiting_since > self._staging.timeout:
            self.sender.drop(TimedOut(f"no read of the sender's buffer has ended for {self._staging.timeout:g} s"))

    def close(self) -> None:
        self.leases = None
        self._account.close()
        self._staging.copier.after_copies(lambda _: self._staging.loop.offload(self._link.close))

    def _take(self, chunk: Chunk) -> None:
        inflow = self.inflows.get(chunk.id)
        if not inflow:
            return self._answer(chunk)
        is_in_buffer = 0 <= chunk.offset <= self._buffer_bytes - (chunk.stop - chunk.start)
        span = inflow.place(chunk) if is_in_buffer and chunk.offset % ALIGN == chunk.start % ALIGN == 0 else None
        if not span:
            inflow.incoming.fail(TransferError("the sender sent a chunk that does not continue the transfer"))
            self._answer(chunk)
        elif self._link.mapped_address:
            inflow.unpack(span, self._link.mapped_address + chunk.offset, partial(self._answer, chunk))
        else:
            self._account.request(span.stop - span.start, partial(self._fetch, _Fetch(inflow, chunk, span)))

    def _fetch(self, fetch: _Fetch, slot: Slot) -> None:
        if not fetch.inflow.is_wanted:
            slot.release()
            return self._answer(fetch.chunk)
        part, rest = fetch.unasked.split(slot.size)
        fetch.unasked = rest
        fetch.reads += 1
        offset = fetch.chunk.offset + part.start - fetch.chunk.start
        self._read(offset, slot, partial(self._arrived, fetch, part, slot))
        if rest.start < rest.stop:
            self._account.request(rest.stop - rest.start, partial(self._fetch, fetch))

    def _arrived(self, fetch: _Fetch, part: Span, slot: Slot) -> None:
        fetch.reads -= 1
        if not fetch.reads and fetch.unasked.start == fetch.unasked.stop:
            self._answer(fetch.chunk)
        fetch.inflow.unpack(part, slot.address, slot.release)

    def _answer(self, chunk: Chunk) -> None:
        self.sender.send(Taken(chunk.id, chunk.serial))

    def _read(self, offset: int, slot: Slot, arrived: Callable[[], None]) -> None:
        def done(error: Exception | None) -> None:
            self._reads -= 1
            self._waiting_since = self._staging.clock()
            if not error:
                return arrived()
            # A link that has failed once is never used again. The next transfer opens a new one.
            self.sender.drop(PeerLost(f"reading the sender's buffer failed: {error}"))
            slot.release()

        if not self._reads:
            self._waiting_since = self._staging.clock()
        self._reads += 1
        self._link.read(offset, slot, done)
