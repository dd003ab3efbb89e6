"""One rank of the sending worker: it answers handshakes, keeps offers, and feeds the UCX route."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from transceiver.control import messages as m
from transceiver.control.sockets import Channel
from transceiver.copy.jobs import Jobs
from transceiver.errors import Cancelled, Incompatible, ProtocolError, SetupError, TransferError, integer
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.compatibility import compare, travelling
from transceiver.layouts.layout import Shard
from transceiver.layouts.mark import Mark
from transceiver.layouts.plan import Piece, plan
from transceiver.memory import sharing
from transceiver.memory.lease import LeaseTable
from transceiver.memory.memory import Memory
from transceiver.memory.placement import GivenTables, Placement
from transceiver.memory.reservation import Reservation
from transceiver.rank import Rank
from transceiver.routes.packer import Packer
from transceiver.sending.outgoing import Outgoing
from transceiver.settings import Settings

MAX_SESSIONS, MAX_WANTS = 4096, 16384


@dataclass
class Session:
    """A receiving rank that has passed the handshake."""

    spec: CacheSpec
    pieces: tuple[Piece, ...]
    wants: dict[str, tuple[bytes, float]] = field(default_factory=dict)
    """The transfers that it waits for and that are not on offer yet: each one's id, and when it was last renewed."""
    packer: Packer | None = None


class Sender(Rank):
    """A receiver needs only rank 0's `address`. Every rank makes each offer, under the same key."""

    def __init__(self, memory: Memory, settings: Settings | None = None, leader: str | None = None) -> None:
        self._offers: dict[str, Outgoing] = {}
        self._sessions: dict[Channel, Session] = {}
        self._unwelcomed: dict[Channel, bytes] = {}
        self._declined: dict[str, m.Failure] = {}
        self._leases = LeaseTable()
        super().__init__(memory, settings, leader)
        self._addresses = {self.shard.rank: self.address}
        self._export, self._unmappable = None, "the sender is held to the UCX route"
        if self.settings.route != "ucx":
            try:
                arenas = tuple(sharing.export(arena) for arena in memory.arenas)
                self._export = m.Export(arenas, memory.placement.regions, self._leases.handle)
            except sharing.Unmappable as error:
                self._unmappable = str(error)
        self._buffer_handle: sharing.Handle | None = None
        with suppress(sharing.Unmappable):
            self._buffer_handle = sharing.export(self.buffer.data) if self.buffer else None
        try:
            m.check_size(self._welcome_to(bytes(m.MAX_ID_BYTES)), "the cache's description and its views")
        except SetupError:
            self._stop()
            raise
        self.loop.start()

    @property
    def uses_ucx(self) -> bool:
        """Whether any receiver that is connected now takes this rank's bytes by the UCX route."""
        with self.loop.lock:
            return any(session.packer for session in self._sessions.values())

    def offer(self, key: str, tokens: int, tables: GivenTables | None = None, replica: int = 0) -> Outgoing:
        """Nothing is read before `advance` or `seal` lets it go. With no `tables`, `extend` gives them bit by bit."""
        self._birthplace.check()
        tokens, replica = integer("tokens", tokens), integer("replica", replica)
        reservation = Reservation(self.memory, tokens)
        if reservation.entries > m.MAX_TABLE_BYTES // 4:
            raise SetupError(
                f"the tables of {tokens} tokens have {reservation.entries} entries on this rank, and an offer takes "
                f"at most {m.MAX_TABLE_BYTES // 4}; use larger blocks"
            )
        held = reservation.no_pages(replica) if tables is None else reservation.check(tables, replica)
        reservation.check_distinct(held)
        with self.loop.lock:
            self._check_open()
            self.keys.claim(key)
            offer = self._offers[key] = Outgoing(
                key,
                self.settings,
                self.loop.lock,
                whole=Mark(tokens, self.shard.spec.layers + 1),
                replica=replica,
                reservation=reservation,
                held=held,
                lease=self._leases.grant(),
                when_written=self.lane.after_caller,
                ended=self._ended,
            )
            for channel, session in self._sessions.items():
                if key in session.wants:
                    offer.show(session.wants.pop(key)[0], channel, channel.send)
            if (declined := self._declined.pop(key, None)) and not offer.readers:
                offer.finish(declined.error())
            return offer

    def _copies(self) -> Iterable[tuple[Placement | None, Placement | None, bool]]:
        if self.ucx:
            yield from ((self.memory.placement, None, False), (self.memory.placement, None, True))

    def _transfers(self) -> Iterable[Outgoing]:
        return self._offers.values()

    def _ended(self, offer: Outgoing) -> None:
        self._leases.revoke(offer.lease)
        del self._offers[offer.key]
        self.keys.record(offer.key, str(offer.error or "it has been collected"))

    def _handle(self, channel: Channel, message: m.Message) -> None:
        match message:
            case m.Join():
                self._addresses[message.rank] = message.address
                self._welcome()
            case m.Hello():
                self._greet(channel, message)
            case m.Refused():
                self._drop(channel, message.failure.error())
            case _ if channel not in self._sessions:
                raise Incompatible("the sender does not know this receiver: one of them has restarted")
            case _:
                self._serve(channel, self._sessions[channel], message)

    def _greet(self, channel: Channel, hello: m.Hello) -> None:
        spec = travelling(self.shard.spec, hello.spec)
        compare(self.settings.identity, hello.identity, ("the sender", "the receiver"))
        if channel in self._sessions:
            raise ProtocolError("an unexpected Hello")
        if len(hello.nonce) > m.MAX_ID_BYTES:
            raise ProtocolError("a receiver's nonce is too long")
        if len(self._sessions) >= MAX_SESSIONS:
            raise Incompatible(f"the sender serves {MAX_SESSIONS} ranks already, and takes no more")
        if self.closed or self.error:
            raise Incompatible("the sender has stopped")
        try:
            pair = self.shard.twin, Shard(spec, hello.layout, hello.rank).twin
            self._sessions[channel] = Session(spec, plan(spec, self.shard.layout, hello.layout).get(pair, ()))
        except SetupError as error:
            raise Incompatible(str(error)) from error
        self._unwelcomed[channel] = hello.nonce
        self._welcome()

    def _welcome(self) -> None:
        """Rank 0 answers only once it can name every rank."""
        if self.leader or len(self._addresses) == self.shard.layout.ranks:
            while self._unwelcomed:
                channel, nonce = self._unwelcomed.popitem()
                channel.send(self._welcome_to(nonce))

    def _welcome_to(self, nonce: bytes) -> m.Welcome:
        addresses = () if self.leader else tuple(address for _, address in sorted(self._addresses.items()))
        ours = self.shard.spec, self.shard.layout, self.shard.rank, addresses
        ucx = self.ucx.address if self.ucx else b""
        return m.Welcome(*ours, self._export, self._unmappable, ucx, nonce, self._buffer_handle)

    def _serve(self, channel: Channel, session: Session, message: m.Message) -> None:
        match message:
            case m.OpenUcx() if session.pieces and not session.packer:
                if not self.ucx or not self.buffer:
                    raise Incompatible("the receiver needs the UCX route, and the sender is held to the direct one")
                jobs = Jobs(session.spec, session.pieces, self.memory.placement, None, self.memory.device)
                broken = partial(self._drop, channel)
                session.packer = Packer(
                    jobs, self.lane, self.buffer, self.ucx, message, channel.send, broken, self.settings
                )
            case m.Want(key, id) if len(key) > m.MAX_KEY_LENGTH or len(id) > m.MAX_ID_BYTES:
                raise ProtocolError("a receiver's key or id is too long")
            case m.Want(key, id) if key in self._offers:
                self._offers[key].show(id, channel, channel.send)
            case m.Want(key, id) if key in self.keys:
                ended = Cancelled(f"the offer of {key!r} has ended: {self.keys.cause(key)}")
                channel.send(m.Revoked(key, id, m.Failure.of(ended)))
            case m.Want(key, id) if len(session.wants) >= MAX_WANTS:
                full = TransferError(f"this receiver waits for {MAX_WANTS} offers already")
                channel.send(m.Revoked(key, id, m.Failure.of(full)))
                raise ProtocolError(str(full))
            case m.Want(key, id):
                session.wants[key] = id, self.settings.clock()
            case m.Ask(key, id, have) if session.packer:
                if (offer := self._shown(channel, key, id)) and offer.tables and not offer.readers[channel].advanced:
                    offer.readers[channel].advanced = session.packer.start(offer, have)
            case m.Renew(ids):
                wanted = set(ids)
                for each in self._offers.values():
                    if each.id in wanted and channel in each.readers:
                        each.touch()
                session.wants |= {
                    k: (id, self.settings.clock()) for k, (id, _) in session.wants.items() if id in wanted
                }
            case m.Close(key, id, failure):
                if session.wants.get(key, (b"",))[0] == id:
                    del session.wants[key]
                    self._decline(key, failure)
                if offer := self._shown(channel, key, id):
                    offer.finish(failure.error() if failure else None)
            case _:
                raise ProtocolError(f"a receiver sent an unexpected {type(message).__name__}")

    def _decline(self, key: str, failure: m.Failure | None) -> None:
        """An offer that is made after its receiver has left ends at once, and does not wait for its lease to lapse."""
        if failure and failure.kind == Cancelled.__name__ and key not in self.keys:
            self._declined[key] = m.Failure.of(failure.error())
            if len(self._declined) > MAX_WANTS:
                del self._declined[next(iter(self._declined))]

    def _shown(self, channel: Channel, key: str, id: bytes) -> Outgoing | None:
        offer = self._offers.get(key)
        return offer if offer and offer.id == id and channel in offer.readers else None

    def _drop(self, channel: Channel, error: TransferError) -> None:
        if session := self._sessions.pop(channel, None):
            for offer in [offer for offer in self._offers.values() if channel in offer.readers]:
                offer.fail(error)
            if session.packer:
                session.packer.close()
            self._unwelcomed.pop(channel, None)
            channel.send(m.Refused(m.Failure.of(error)))

    def _tick(self) -> None:
        super()._tick()
        try:
            self.memory.check_in_place()
        except SetupError as error:
            # On the direct route a receiver would go on reading the old memory.
            for offer in list(self._offers.values()):
                offer.fail(TransferError(str(error)))
        lapsed = self.settings.clock() - max(self.settings.lease, self.settings.timeout)
        for channel, session in list(self._sessions.items()):
            session.wants = {key: want for key, want in session.wants.items() if want[1] > lapsed}
            if session.packer and session.packer.stalled(self.settings.timeout):
                self._drop(channel, TransferError(f"the receiver took no bytes for {self.settings.timeout:g} s"))

    def _hang_up(self, error: TransferError) -> None:
        for channel in list(self._sessions):
            self._drop(channel, error)
