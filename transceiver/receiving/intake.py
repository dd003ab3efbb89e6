"""All the inflows of one transfer on one rank: whether they are offered, whether they are complete, and their time."""

from collections.abc import Callable, Sequence

from transceiver.control import messages as m
from transceiver.errors import ProtocolError, TransferError
from transceiver.receiving.source import Source
from transceiver.routes.interface import IncomingView, Inflow


class Intake:
    def __init__(self, incoming: IncomingView, clock: Callable[[], float]) -> None:
        self.sources: Sequence[Source] = ()
        """Empty until the handshake is complete."""
        self.flows: tuple[m.Flow, ...] = ()
        """This rank's lines in the receipt."""
        self.seconds = 0.0
        """How long bytes have been on the move. Waiting for the sender to release them does not count."""
        self._incoming = incoming
        self._clock = clock
        self._inflows: dict[Source, Inflow] = {}
        self._moving_since: float | None = None

    @property
    def is_offered(self) -> bool:
        return len(self._inflows) == len(self.sources)

    @property
    def note(self) -> bytes:
        """The note of the sender's rank 0."""
        for source, inflow in self._inflows.items():
            if source.rank == 0:
                return inflow.note or b""
        return b""

    def hear(self, source: Source, ready: m.Ready) -> None:
        incoming = self._incoming
        length = ready.tokens if isinstance(ready, m.Offer) else incoming.tokens
        if length != incoming.tokens or not ready.mark.fits(length):
            where = f"the sender's {incoming.key!r} is at token {max(length, ready.mark.tokens)}"
            return incoming.fail(TransferError(f"{where}, and the receiver expects {incoming.tokens}"))
        if source not in self._inflows:
            if not isinstance(ready, m.Offer):
                raise ProtocolError("a Ready came before its offer")
            if any(inflow.offer.replica != ready.replica for inflow in self._inflows.values()):
                return incoming.fail(TransferError(f"the sender's ranks disagree on the replica of {incoming.key!r}"))
            inlet = source.inlet if source.replica == ready.replica else None
            self._inflows[source] = inlet.inflow(incoming, ready) if inlet else Inflow(incoming, ready)
        elif isinstance(ready, m.Offer):
            raise ProtocolError("an offer came twice")
        self._inflows[source].hear(ready)

    def start(self, have: int, rank: int) -> None:
        """`rank` is this rank's number."""
        self._moving_since = self._clock()
        for source in self.sources:
            # An earlier source's copy may have failed at once, and stopped them all.
            inflow = self._inflows.get(source)
            if inflow and source.inlet and source.replica == inflow.offer.replica:
                inflow.start(have)
                volume = source.volume(self._incoming.tokens, have)
                self.flows += (m.Flow(source.rank, rank, source.route, source.inlet.transport, *volume),)

    def stop(self) -> None:
        while self._inflows:
            self._inflows.popitem()[1].stop()

    def check_complete(self) -> bool:
        """It also keeps the time."""
        now = self._clock()
        if self._moving_since is not None:
            self.seconds += now - self._moving_since
        self._moving_since = None
        complete = True
        for inflow in self._inflows.values():
            complete &= inflow.complete
            if inflow.landed < inflow.due:
                self._moving_since = now
        return complete

    def awaited(self) -> str:
        """The step that the transfer is waiting for, in words."""
        for source in self.sources:
            inflow, sender = self._inflows.get(source), f"the sender's rank {source.rank}"
            if not inflow:
                return f"the offer of {sender}"
            if self.is_offered and inflow.note is None and inflow.landed == inflow.due:
                return f"{sender} to release more, with `advance` or `seal`"
            if self.is_offered and source.inlet and not inflow.complete:
                return f"bytes from {sender}, by the {source.route} route over {source.inlet.transport}"
        return "the handshake"
