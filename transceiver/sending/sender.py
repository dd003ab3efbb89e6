"""One rank of the sending worker: it keeps the offers, and a session for each receiving rank."""

from transceiver.control import messages as m
from transceiver.control.sockets import Channel
from transceiver.errors import Cancelled, Incompatible, ProtocolError, SetupError, TransferError, integer
from transceiver.memory.memory import Memory
from transceiver.memory.reservation import Reservation
from transceiver.memory.tables import NO_TABLES, GivenTables
from transceiver.parts import Parts
from transceiver.rank import Rank
from transceiver.sending.outgoing import Outgoing
from transceiver.sending.session import MAX_WANTS, Session
from transceiver.settings import Settings
from transceiver.transfer import Transfer

MAX_SESSIONS = 4096
_MAX_ENTRIES = m.MAX_TABLE_BYTES // 4


class Sender(Rank[Outgoing]):
    """A receiver needs only rank 0's `address`. Every rank makes each offer, under the same key."""

    _side = "sender"

    def __init__(
        self, memory: Memory, settings: Settings | None = None, leader: str | None = None, *, parts: Parts | None = None
    ) -> None:
        self.sessions: dict[Channel, Session] = {}
        self._unwelcomed: list[Session] = []
        self._declined: dict[str, m.Failure] = {}
        super().__init__(memory, settings, leader, parts)
        self._addresses = {self.shard.rank: self.address}
        try:
            self._invitations = {name: route.invitation() for name, route in self.routes.items()}
            m.check_size(self._welcome(bytes(m.MAX_ID_BYTES)), "the cache's description and its views")
        except SetupError:
            self._stop()
            raise
        self.loop.start()

    @property
    def uses_ucx(self) -> bool:
        """Whether any receiver that is connected now takes this rank's bytes by the UCX route."""
        with self.loop.lock:
            return any(session.route == "ucx" for session in self.sessions.values())

    def offer(
        self, key: str, tokens: int, tables: GivenTables | None = None, replica: int = 0, timeout: float | None = None
    ) -> Outgoing:
        """Nothing is read before `advance` or `seal` releases it. With no `tables`, `extend` gives them bit by bit."""
        self.birthplace.check()
        tokens, replica, timeout = integer("tokens", tokens), integer("replica", replica), self._timeout(timeout)
        reservation = Reservation(self.memory, tokens)
        if reservation.rules.entries > _MAX_ENTRIES:
            raise SetupError(
                f"the tables of {tokens} tokens have {reservation.rules.entries} entries on this rank, and an offer "
                f"takes at most {_MAX_ENTRIES}; use larger blocks"
            )
        self.memory.check_in_place()
        checked = NO_TABLES
        if reservation.is_held_by(replica):
            checked = reservation.rules.empty() if tables is None else reservation.rules.whole(tables)
            reservation.check_distinct(checked)
        with self.loop.lock:
            self._check_open()
            self.keys.claim(key)
            offer = Outgoing(self, key, reservation, timeout, checked, replica, self._leases.grant())
            self.transfers[key] = offer
            for session in self.sessions.values():
                if key in session.wants:
                    offer.show(session.wants.pop(key)[0], session)
            if (declined := self._declined.pop(key, None)) and not offer.readers:
                offer.finish(declined.error())
            return offer

    # The rest is for the transceiver itself, under the lock.

    def forget(self, transfer: Transfer) -> None:
        self._leases.revoke(self.transfers[transfer.key].lease)
        self.keys.record(transfer.key, str(transfer.error or "it has been collected"))
        super().forget(transfer)

    def decline(self, key: str, failure: m.Failure) -> None:
        """An offer that is made after its receiver has cancelled ends at once, and does not wait for its lease."""
        if failure.kind == Cancelled.__name__:
            self._declined[key] = m.Failure.of(failure.error())
            if len(self._declined) > MAX_WANTS:
                del self._declined[next(iter(self._declined))]

    def _handle(self, channel: Channel, message: object) -> None:
        session = self.sessions.get(channel)
        match message:
            case m.Refused():
                if session:
                    session.drop(message.failure.error())
            case m.Join():
                self._addresses[message.rank] = message.address
                self._welcome_callers()
            case m.Hello():
                self._greet(channel, message)
            case _ if session:
                session.handle(message)
            case _:
                raise Incompatible("the sender does not know this receiver: one of them has restarted")

    def _greet(self, channel: Channel, hello: m.Hello) -> None:
        session = Session(self, channel, hello)
        if channel in self.sessions:
            raise ProtocolError("an unexpected Hello")
        if len(self.sessions) >= MAX_SESSIONS:
            raise Incompatible(f"the sender serves {MAX_SESSIONS} ranks already, and takes no more")
        if self.closed or self.error:
            raise Incompatible("the sender has stopped")
        self.sessions[channel] = session
        self._unwelcomed.append(session)
        self._welcome_callers()

    def _welcome_callers(self) -> None:
        """Rank 0 answers only once it can name every rank."""
        if self._leader or len(self._addresses) == self.shard.layout.ranks:
            while self._unwelcomed:
                session = self._unwelcomed.pop()
                session.send(self._welcome(session.nonce))

    def _welcome(self, nonce: bytes) -> m.Welcome:
        addresses = () if self._leader else tuple(address for _, address in sorted(self._addresses.items()))
        return m.Welcome(nonce, self.shard.spec, self.shard.layout, self.shard.rank, addresses, self._invitations)

    def _tick(self) -> None:
        super()._tick()
        try:
            self.memory.check_in_place()
        except SetupError as error:
            # On the direct route a receiver would go on reading the old memory.
            for offer in list(self.transfers.values()):
                offer.fail(TransferError(str(error)))
        for session in list(self.sessions.values()):
            session.tick()

    def _peers(self) -> int:
        return len(self.sessions)

    def _hang_up(self, error: TransferError) -> None:
        for session in list(self.sessions.values()):
            session.drop(error)
