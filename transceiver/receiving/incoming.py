"""The receiver's end of one transfer, on one rank: the caller's calls, and the actions of its state machine."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import NamedTuple

from transceiver.control import messages as m
from transceiver.copy.jobs import Copy
from transceiver.errors import PeerLost, ProtocolError, SetupError, TransferError, integer
from transceiver.memory.reservation import Reservation
from transceiver.memory.tables import NO_TABLES, GivenTables
from transceiver.receiving.intake import Intake
from transceiver.receiving.source import Source
from transceiver.receiving.states import ON_OFFER, UNDECIDED, Action, Event, State, step
from transceiver.transfer import Home, Transfer, wake


class Receipt(NamedTuple):
    """What the whole worker received. `seconds` is the longest that any rank had bytes on the move."""

    flows: tuple[m.Flow, ...]
    seconds: float


_NO_RECEIPT = Receipt((), 0.0)


class Incoming(Transfer):
    def __init__(
        self, home: Home, key: str, reservation: Reservation, timeout: float, report: Callable[[m.Report], None]
    ) -> None:
        """`report` tells rank 0 this rank's own outcome."""
        super().__init__(home, key, reservation, timeout)
        self.state = State.EXPECTED
        self.id: bytes | None = None
        self.tables = NO_TABLES
        self.note = b""
        """On rank 0, once committed: what the sender sealed the offer with."""
        self.receipt = _NO_RECEIPT
        """On rank 0, once committed."""
        self.groups: tuple[str, ...] = ()
        """Once offered: the names of the groups that travel. An optional group is missing if the sender lacks it."""
        self.intake = Intake(self, self._clock)
        self._report = report
        self._have: int | None = None
        self._replica = 0
        self._copies = 0
        self._offer_waiters: list[Future[None]] = []

    @property
    def offered(self) -> bool:
        """Whether the sender holds this request. Reserve only then, so that two pools never wait for each other."""
        self._check_process()
        return self.state in ON_OFFER

    def wait_offered(self) -> None:
        """Return once it is `offered`, or raise why it never will be."""
        self._offering().result()
        if self.error:
            self.wait()

    async def until_offered(self) -> None:
        """As `wait_offered`. Cancelling this `await` leaves the transfer as it is."""
        await asyncio.wrap_future(self._offering())
        if self.error:
            await self

    def receive(self, tables: GivenTables, have: int = 0, replica: int = 0) -> None:
        """Fill these blocks, but for the KV of the first `have` tokens. This does not wait."""
        self._check_process()
        have, replica = integer("have", have), integer("replica", replica)
        if not 0 <= have <= self.tokens:
            raise SetupError(f"transfer {self.key!r} has {self.tokens} tokens, so the receiver cannot have {have}")
        self._home.memory.check_in_place()
        reservation = self._reservation
        checked = reservation.rules.whole(tables) if reservation.is_held_by(replica) else NO_TABLES
        with self._lock:
            if self._have is not None:
                raise SetupError(f"transfer {self.key!r} is already receiving")
            if self.state not in UNDECIDED:
                return
            if checked is not NO_TABLES:
                reservation.claim_to_write(checked, have)
            self.tables = checked
            self._have = have
            self._replica = replica
            # Work that the caller has queued on these blocks, such as clearing them, must not overtake the copies.
            self._home.copier.follow_caller()
            self._step(Event.RESERVE)

    # The rest is for the transceiver itself, under the lock.

    def begin(self, id: bytes) -> None:
        """Rank 0 has named the transfer."""
        self.id = id
        self._want()

    def connected(self, sources: list[Source], groups: tuple[str, ...]) -> None:
        """The handshake with the sender is complete."""
        self.groups = groups
        self.intake.sources = sources
        self._want()

    def hear(self, source: Source, message: m.Ready | m.Revoked) -> None:
        if self.state not in UNDECIDED:
            return
        if isinstance(message, m.Revoked):
            return self._step(Event.REVOKE, message.failure.error())
        self.intake.hear(source, message)
        if isinstance(message, m.Offer) and self.intake.is_offered:
            self._step(Event.OFFER)
        self.progress()

    def write(self, copy: Copy, done: Callable[[bool], None]) -> None:
        def copied(error: Exception | None) -> None:
            if error:
                self.fail(TransferError(f"copying failed: {error}"))
            done(self.state is State.RECEIVING)
            self._copies -= 1
            self.progress()

        if self.state is not State.RECEIVING:
            return done(False)
        self._copies += 1
        self._home.copier.copy(copy, copied)

    def progress(self) -> None:
        """Something has moved, so take whichever step is due."""
        self.touch()
        if self.state is State.RECEIVING:
            if self.intake.check_complete() and not self._copies:
                self._step(Event.LAND)
        elif not self._copies:
            self._step(Event.DRAIN)

    def decide(self, error: TransferError | None, receipt: Receipt = _NO_RECEIPT) -> None:
        """Follow the worker's verdict."""
        if error:
            return self._step(Event.ABORT, error)
        self.receipt = receipt
        self._step(Event.COMMIT)
        if self.state in UNDECIDED:
            raise ProtocolError("rank 0 committed a transfer that has not landed here")

    def fail(self, error: TransferError) -> None:
        self._step(Event.FAIL, error)

    def abandon(self, error: TransferError) -> None:
        self._step(Event.ABANDON, error)

    def _time_out(self, error: TransferError) -> None:
        self._step(Event.TIME_OUT, error)

    def _step(self, event: Event, error: TransferError | None = None) -> None:
        self.state, actions = step(self.state, event)
        for action in actions:
            _PERFORMERS[action](self, error)
        if self.state is State.DRAINING and not self._copies:
            self._step(Event.DRAIN)

    def _notify(self, _: None) -> None:
        wake(self._offer_waiters)
        self._home.notify()

    def _start(self, _: None) -> None:
        # A small copy may be done at once. Counting one more keeps the transfer open until every source has started.
        self._copies += 1
        if self.tables is not NO_TABLES and self.state is State.RECEIVING:
            self.intake.start(self._have or 0, self._home.memory.shard.rank)
        self._copies -= 1
        self.progress()

    def _report_landing(self, _: None) -> None:
        intake = self.intake
        self.note = intake.note
        self._report(m.Report(self.key, self.id or b"", None, intake.flows, intake.seconds, self._replica))

    def _report_failure(self, error: TransferError) -> None:
        self.touch()
        self._report(m.Report(self.key, self.id or b"", m.Failure.of(error)))

    def _settle(self, error: TransferError | None) -> None:
        self.error = error
        self.intake.stop()

    def _close(self, _: object) -> None:
        # Sending takes as long as a small copy, and the caller need not wait for it.
        if self.id is not None:
            self._home.loop.soon(self._tell_sources)

    def _end(self, _: None = None) -> None:
        super()._end()
        wake(self._offer_waiters)

    def _give_up(self, _: TransferError) -> None:
        self._home.give_up(PeerLost(f"{self._home.name} has had no verdict from rank 0"))

    def _want(self) -> None:
        if self.id is not None and self.state in UNDECIDED:
            self.touch()
            for source in self.intake.sources:
                source.send(m.Want(self.key, self.id))

    def _tell_sources(self) -> None:
        close = m.Close(self.key, self.id or b"", m.Failure.of(self.error) if self.error else None)
        for source in self.intake.sources:
            source.send(close)

    def _offering(self) -> Future[None]:
        """A new future that is set once the transfer is offered or has ended."""
        waiter = Future[None]()
        self._check_process()
        with self._lock:
            self._offer_waiters.append(waiter)
            if self.offered or self._ended:
                wake(self._offer_waiters)
        return waiter

    def _assist(self) -> None:
        self._home.copier.assist(lambda: not self._copies)

    def _awaited(self) -> str:
        if self.state in (State.LANDED, State.APPEALED):
            return "its worker's other ranks to have their bytes"
        if self.state is State.OFFERED:
            return "the caller's `receive`"
        return "rank 0 to expect it" if self.id is None else self.intake.awaited()


_PERFORMERS: dict[Action, Callable[..., None]] = {
    Action.NOTIFY: Incoming._notify,
    Action.START: Incoming._start,
    Action.REPORT_LANDING: Incoming._report_landing,
    Action.REPORT_FAILURE: Incoming._report_failure,
    Action.SETTLE: Incoming._settle,
    Action.CLOSE: Incoming._close,
    Action.END: Incoming._end,
    Action.GIVE_UP: Incoming._give_up,
}
