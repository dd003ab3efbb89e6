"""The receiver's end of one transfer, on one rank: the state machine that both routes drive.

expected -> offered -> receiving -> landed -> committed
    any of the first four -> failing (until its copies have drained) -> failed
"""

from collections.abc import Callable, Sequence
from threading import RLock
from typing import NamedTuple, Protocol

from transceiver.control import messages as m
from transceiver.copy.jobs import Copy, Span
from transceiver.copy.lane import Lane
from transceiver.errors import PeerLost, ProtocolError, SetupError, TransferError, integer
from transceiver.layouts.mark import Mark
from transceiver.memory.placement import GivenTables, Tables
from transceiver.memory.reservation import Reservation
from transceiver.routes.inflow import Inflow, Route
from transceiver.settings import Settings
from transceiver.transfer import Transfer


class Source(Protocol):
    """A sending rank. One with no route has no bytes for this rank."""

    rank: int
    replica: int
    route: Route | None
    volume: Callable[[int, int], tuple[int, int]]

    def send(self, message: m.Message) -> None: ...


class Receipt(NamedTuple):
    """Of the whole worker. `seconds` is the longest that any rank had bytes on the move."""

    flows: tuple[m.Flow, ...]
    seconds: float


class Incoming(Transfer):
    def __init__(
        self,
        key: str,
        settings: Settings,
        lock: RLock,
        *,
        tokens: int,
        rank: int,
        reservation: Reservation,
        lane: Lane,
        soon: Callable[[Callable[[], None]], None],
        report: Callable[[m.Report], None],
        ended: Callable[["Incoming"], None],
        broken: Callable[[TransferError], None],
    ) -> None:
        super().__init__(key, settings, lock, reservation)
        self.tokens = tokens
        self.tables: Tables = ()
        self.id: bytes | None = None
        self.note = b""
        """On rank 0, once committed: what the sender sealed the offer with."""
        self.receipt = Receipt((), 0.0)
        """On rank 0, once committed."""
        self.groups: tuple[str, ...] = ()
        """Once offered: the names of those that travel. An optional group is missing if the sender lacks it."""
        self.flows: dict[Source, Inflow | None] = {}
        self._rank, self._lane, self._report, self._on_end = rank, lane, report, ended
        self._soon, self._broken, self._replica = soon, broken, 0
        self._sources: Sequence[Source] | None = None
        self._have: int | None = None
        self._wanted = self._landed = self._appealed = self._decided = False
        self._copies = 0
        self._moving_since: float | None = None
        self._moving_seconds = 0.0

    @property
    def offered(self) -> bool:
        """The sender holds this request's blocks. Reserve only then, so that two pools never wait for each other."""
        self._birthplace.check()
        return self._wanted and None not in self.flows.values() and not self.failing

    def receive(self, tables: GivenTables, have: int = 0, replica: int = 0) -> None:
        """Fill these blocks, but for the KV of the first `have` tokens. This does not wait."""
        self._birthplace.check()
        have, replica = integer("have", have), integer("replica", replica)
        if not 0 <= have <= self.tokens:
            raise SetupError(f"transfer {self.key!r} has {self.tokens} tokens, so the receiver cannot have {have}")
        held = self._reservation.check(tables, replica)
        with self._lock:
            if self._have is not None:
                raise SetupError(f"transfer {self.key!r} is already receiving")
            if self._decided:
                return
            self._reservation.claim_to_write(held, have)
            self.tables, self._have, self._replica = held.tables if held else (), have, replica
            # Work that the caller has queued on these blocks, such as clearing them, must not overtake the copies.
            self._lane.follow_caller()
            for source, flow in self.flows.items():
                if flow:
                    self._start(source, flow)
            self.update()

    # The rest is for the transceiver itself, under the lock.

    @property
    def failing(self) -> bool:
        return self.error is not None

    def begin(self, id: bytes) -> None:
        self.id = id
        self._want()

    def connected(self, sources: Sequence[Source], groups: tuple[str, ...]) -> None:
        self._sources, self.groups = sources, groups
        self._want()

    def handle(self, source: Source, message: m.Ready | m.Sent | m.Revoked) -> None:
        flow = self.flows[source]
        match message:
            case m.Revoked():
                # Once every byte is here and vouched for, the sender's blocks no longer matter.
                if not self._landed:
                    self.fail(message.failure.error())
            case m.Ready() if not message.mark.fits(self.tokens):
                self.fail(self._wrong_length(getattr(message, "tokens", message.mark.tokens)))
            case m.Offer() if not flow:
                self._accept(source, message)
            case m.Ready() if flow:
                flow.ready, flow.note = (
                    flow.ready.join(message.mark),
                    flow.note if message.note is None else message.note,
                )
                self._hear_tables(source, flow, message)
                if source.route and flow.expected and not self._decided:
                    source.route.advance(flow)
            case m.Sent() if flow:
                flow.vouched = True
            case _:
                raise ProtocolError(f"{type(message).__name__} came before its offer")
        self.update()

    def write(self, copy: Copy, done: Callable[[bool], None]) -> None:
        def copied(error: Exception | None) -> None:
            if error:
                self.fail(TransferError(f"copying failed: {error}"))
            done(not self.failing)
            self._copies -= 1
            self.update()

        if self._decided:
            return done(False)
        self._copies += 1
        self._lane.copy(copy, copied)

    def update(self) -> None:
        """Take whichever step is due."""
        self.touch()
        if self._decided:
            if not self._copies and not self.done:
                self._announce_end()
                self._on_end(self)
        elif self._have is not None and not self._landed and self._wanted:
            flows = [(source, flow) for source, flow in self.flows.items() if flow]
            if len(flows) < len(self.flows):
                return
            if all(flow.complete for _, flow in flows):
                self._clock_moving(False)
                self._land(flows)
            else:
                self._clock_moving(any(self._behind(source, flow) for source, flow in flows))

    def decide(self, error: TransferError | None, receipt: Receipt | None = None) -> None:
        """Follow the worker's verdict."""
        if self._decided:
            return
        if not error and not self._landed:
            raise ProtocolError("rank 0 committed a transfer that has not landed here")
        self._decided, self.error, self.receipt = True, error, receipt or self.receipt
        self.update()
        self._soon(self._tell_sources)

    def fail(self, error: TransferError) -> None:
        if not self._landed or self._rank == 0:
            self.abandon(error)
        elif not self._decided and not self._appealed:
            # Rank 0 may already have committed on this rank's word, so ask it to abort and follow what it says.
            self._appealed = True
            self.touch()
            self._report(m.Report(self.key, self.id or b"", m.Failure.of(error)))

    def time_out(self, error: TransferError) -> None:
        if self._appealed and not self._decided:
            # Rank 0 may have committed, so failing this transfer alone could leave the ranks at odds.
            return self._broken(PeerLost(f"rank {self._rank} has had no verdict from rank 0"))
        self.fail(error)

    def abandon(self, error: TransferError) -> None:
        if not self._decided:
            self.decide(error)
            self._report(m.Report(self.key, self.id or b"", m.Failure.of(error)))

    def _assist(self) -> None:
        self._lane.assist(lambda: not self._copies)

    def _tell_sources(self) -> None:
        for source in self.flows:
            source.send(m.Close(self.key, self.id or b"", m.Failure.of(self.error) if self.error else None))

    def _want(self) -> None:
        if self.id is not None and self._sources is not None and not self._decided and not self._wanted:
            self._wanted, self.flows = True, dict.fromkeys(self._sources)
            for source in self._sources:
                source.send(m.Want(self.key, self.id))
            self.update()

    def _accept(self, source: Source, offer: m.Offer) -> None:
        if offer.tokens != self.tokens:
            return self.fail(self._wrong_length(offer.tokens))
        if any(flow and flow.offer.replica != offer.replica for flow in self.flows.values()):
            return self.fail(TransferError(f"the sender's ranks disagree on the replica that holds {self.key!r}"))
        flow = self.flows[source] = Inflow(self, offer, (), offer.mark, offer.note)
        self._hear_tables(source, flow, offer)
        self._start(source, flow)
        self._settings.changed()

    def _hear_tables(self, source: Source, flow: Inflow, ready: m.Ready) -> None:
        if source.route and source.replica == flow.offer.replica:
            source.route.accept(flow, ready)

    def _wrong_length(self, tokens: int) -> TransferError:
        return TransferError(f"the sender's {self.key!r} is at token {tokens}, and the receiver expects {self.tokens}")

    def _start(self, source: Source, flow: Inflow) -> None:
        route, both_hold_the_request = source.route, self.tables and source.replica == flow.offer.replica
        if not route or not both_hold_the_request or self._have is None or self._decided:
            return
        if self._moving_since is None and (flow.ready.tokens or flow.ready.layers):
            self._moving_since = self._settings.clock()
        held = Mark(self._have)
        flow.taken, flow.ready = Span(self.tokens, held, held, 0, 0), flow.ready.join(held)
        route.advance(flow)
        # The bookkeeping comes second, so that it runs beside the copy.
        volume = source.volume(self.tokens, self._have)
        flow.entry = m.Flow(source.rank, self._rank, route.name, route.transport, *volume)
        flow.expected = sum(volume)
        if flow.expected:
            route.ask(flow)

    def _behind(self, source: Source, flow: Inflow) -> bool:
        since = Mark(self._have or 0)
        route = source.route if flow.expected else None
        return route is not None and flow.landed < route.jobs.span(self.tokens, since, flow.ready).stop

    def _clock_moving(self, moving: bool) -> None:
        now = self._settings.clock()
        if self._moving_since is not None:
            self._moving_seconds += now - self._moving_since
        self._moving_since = now if moving else None

    def _land(self, flows: list[tuple[Source, Inflow]]) -> None:
        self._landed = True
        self.note = next((flow.note or b"" for source, flow in flows if source.rank == 0), b"")
        moved = tuple([flow.entry for _, flow in flows if flow.entry])
        self._report(m.Report(self.key, self.id or b"", None, moved, self._moving_seconds, self._replica))
