"""The sending end of the staged route: pack a chunk into a slot, announce it, and free the slot once it is taken."""

from dataclasses import dataclass
from functools import partial
from itertools import count

from transceiver.copy.checksum import Checksum
from transceiver.copy.jobs import Copy, Jobs, Span
from transceiver.errors import ProtocolError, TimedOut, TransferError
from transceiver.layouts.mark import Mark
from transceiver.memory.buffer import Account, Slot
from transceiver.memory.tables import NO_TABLES
from transceiver.routes.interface import OfferView, Outlet, Reader
from transceiver.routes.staged.messages import Ask, Chunk, Taken, Vouch
from transceiver.routes.staged.staging import Staging


@dataclass
class _Outflow:
    """One offer's bytes for this receiver."""

    offer: OfferView
    id: bytes
    span: Span
    """What is left to pack of the present span."""
    untaken: int
    checksum: Checksum | None
    waits_for_slot: bool = False


class StagedOutlet(Outlet):
    """An outflow asks for one slot at a time, so a receiver's transfers take turns."""

    def __init__(self, staging: Staging, jobs: Jobs, account: Account, receiver: Reader) -> None:
        self._staging = staging
        self._jobs = jobs
        self._account = account
        self._receiver = receiver
        self._outflows: dict[str, _Outflow] = {}
        self._announced: dict[tuple[bytes, int], tuple[_Outflow, Slot]] = {}
        """The chunks that wait to be taken, by their transfer's id and their serial number."""
        self._serials = count()
        self._waiting_since = 0.0

    def handle(self, message: object) -> None:
        match message:
            case Taken(id, serial):
                if (id, serial) in self._announced:
                    self._taken(*self._announced.pop((id, serial)))
            case Ask(key, id, have):
                offer = self._receiver.offer(key, id)
                if offer and key not in self._outflows:
                    self._begin(offer, id, have)
            case _:
                super().handle(message)

    def update(self, offer: OfferView) -> None:
        if offer.done:
            self._outflows.pop(offer.key, None)
        elif offer.key in self._outflows:
            self._ask_for_slot(self._outflows[offer.key])

    def tick(self) -> None:
        if self._announced and self._staging.clock() - self._waiting_since > self._staging.timeout:
            self._receiver.drop(TimedOut(f"the receiver took no bytes for {self._staging.timeout:g} s"))

    def close(self) -> None:
        """The receiver may still read these slots, but it commits nothing that has not been vouched for."""
        self._account.close()
        while self._announced:
            self._announced.popitem()[1][1].release()

    def _begin(self, offer: OfferView, id: bytes, have: int) -> None:
        if not 0 <= have <= offer.tokens or offer.tables is NO_TABLES:
            raise ProtocolError(f"a receiver that has {have} of {offer.tokens} tokens asked this rank for the rest")
        held = Mark(have)
        size = self._jobs.span(offer.tokens, held, offer.whole).stop
        checksum = Checksum() if self._jobs.checks else None
        outflow = self._outflows[offer.key] = _Outflow(offer, id, Span(offer.tokens, held, held, 0, 0), size, checksum)
        self._ask_for_slot(outflow)

    def _ask_for_slot(self, outflow: _Outflow) -> None:
        if outflow.waits_for_slot or outflow.offer.done:
            return
        span = outflow.span
        if span.start == span.stop:
            span = self._jobs.span(span.tokens, span.until, span.until.join(outflow.offer.mark))
        if span.stop:
            outflow.span = span
            outflow.waits_for_slot = True
            self._account.request(span.stop - span.start, partial(self._pack, outflow))

    def _pack(self, outflow: _Outflow, slot: Slot) -> None:
        outflow.waits_for_slot = False
        if outflow.offer.done:
            return slot.release()
        chunk, outflow.span = outflow.span.split(slot.size)
        copy = Copy(self._jobs, chunk, source=outflow.offer.tables, buffer=slot.address, checksum=outflow.checksum)
        self._staging.copier.copy(copy, partial(self._packed, outflow, chunk, slot))
        self._ask_for_slot(outflow)

    def _packed(self, outflow: _Outflow, chunk: Span, slot: Slot, error: Exception | None) -> None:
        if error:
            outflow.offer.fail(TransferError(f"packing failed: {error}"))
        if outflow.offer.done:
            # The blocks may have been reused under the copy, so these bytes go nowhere.
            return slot.release()
        if not self._announced:
            self._waiting_since = self._staging.clock()
        serial = next(self._serials)
        self._announced[outflow.id, serial] = outflow, slot
        self._receiver.send(Chunk(outflow.id, serial, slot.offset, chunk.until, chunk.start, chunk.stop))

    def _taken(self, outflow: _Outflow, slot: Slot) -> None:
        self._waiting_since = self._staging.clock()
        outflow.untaken -= slot.size
        outflow.offer.touch()
        if not outflow.untaken and not outflow.offer.done:
            self._receiver.send(Vouch(outflow.id, outflow.checksum.value if outflow.checksum else 0))
        slot.release()
