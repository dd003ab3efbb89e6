"""A sending rank's dealings with one receiving rank: the end of the handshake, and what that rank wants."""

from functools import partial
from typing import Protocol

from transceiver.control import messages as m
from transceiver.control.sockets import Channel
from transceiver.errors import Cancelled, Incompatible, ProtocolError, TransferError
from transceiver.layouts.compatibility import compare, travelling
from transceiver.layouts.layout import Shard
from transceiver.layouts.plan import plan
from transceiver.routes.interface import OfferView, Outlet, Pairing, Route
from transceiver.sending.outgoing import Outgoing
from transceiver.transfer import Home, UsedKeys

MAX_WANTS = 16384


class SendingRank(Home, Protocol):
    transfers: dict[str, Outgoing]
    keys: UsedKeys
    routes: dict[str, Route]
    sessions: dict[Channel, "Session"]

    def decline(self, key: str, failure: m.Failure) -> None:
        """The receiver has given this transfer up before it was offered."""


class Session:
    def __init__(self, rank: SendingRank, channel: Channel, hello: m.Hello) -> None:
        """Raises `Incompatible` unless the receiver's cache and identity fit this rank's."""
        self._spec = travelling(rank.memory.shard.spec, hello.spec)
        compare(rank.settings.identity, hello.identity, ("the sender", "the receiver"))
        if len(hello.nonce) > m.MAX_ID_BYTES:
            raise ProtocolError("a receiver's nonce is too long")
        self.send = channel.send
        self.nonce = hello.nonce
        self.route = ""
        """The name of the route that the receiver has chosen, if this rank has any bytes for it."""
        self.wants: dict[str, tuple[bytes, float]] = {}
        """The transfers that the receiver waits for and that are not on offer yet: each one's id and last renewal."""
        self._rank = rank
        self._channel = channel
        self._receiver = hello.layout, hello.rank
        self._outlet = Outlet()

    def handle(self, message: object) -> None:
        match message:
            case m.Want(key, id):
                self._want(key, id)
            case m.Close(key, id, failure):
                self._close(key, id, failure)
            case m.Renew(ids):
                self._renew(set(ids))
            case m.Choose() if message.nonce == self.nonce and not self.route and message.route in self._rank.routes:
                self.route = message.route
                self._rank.loop.offload(partial(self._make_outlet, message.terms), self._confirm)
            case _:
                self._outlet.handle(message)

    def offer(self, key: str, id: bytes) -> Outgoing | None:
        offer = self._rank.transfers.get(key)
        return offer if offer and offer.id == id and self in offer.readers else None

    def update(self, offer: OfferView) -> None:
        self._outlet.update(offer)

    def tick(self) -> None:
        settings = self._rank.settings
        lapsed = settings.clock() - max(settings.lease, settings.timeout)
        self.wants = {key: want for key, want in self.wants.items() if want[1] > lapsed}
        self._outlet.tick()

    def drop(self, error: TransferError) -> None:
        if not self._is_live():
            return
        del self._rank.sessions[self._channel]
        # The leases go before the slots, since a receiver takes a lease as proof of both.
        for offer in [offer for offer in self._rank.transfers.values() if self in offer.readers]:
            offer.fail(error)
        self._outlet.close()
        self.send(m.Refused(m.Failure.of(error)))

    def _is_live(self) -> bool:
        return self._rank.sessions.get(self._channel) is self

    def _make_outlet(self, terms: bytes) -> Outlet:
        """It runs without the lock."""
        own, receiver = self._rank.memory.shard, Shard(self._spec, *self._receiver)
        pairs = plan(self._spec, own.layout, receiver.layout)
        pieces = pairs.get((own.twin, receiver.twin))
        if not pieces:
            raise Incompatible("it has no bytes for this receiver")
        fellows = sum(source == own.twin for source, _ in pairs) * receiver.layout.attention_dp
        return self._rank.routes[self.route].outlet(Pairing(self._spec, pieces, own, fellows), terms, self)

    def _confirm(self, outlet: Outlet | Exception) -> None:
        if isinstance(outlet, TransferError):
            self.drop(outlet)
        elif isinstance(outlet, Exception):  # A kernel may fail to compile. Nobody should wait for the deadline.
            self.drop(Incompatible(f"{self._rank.name} cannot open the {self.route} route: {outlet}"))
        elif self._is_live():
            self._outlet = outlet
            self.send(m.Confirmed(self.nonce))

    def _want(self, key: str, id: bytes) -> None:
        rank = self._rank
        if len(key) > m.MAX_KEY_LENGTH or len(id) > m.MAX_ID_BYTES:
            raise ProtocolError("a receiver's key or id is too long")
        if key in rank.transfers:
            rank.transfers[key].show(id, self)
        elif key in rank.keys:
            ended = Cancelled(f"the offer of {key!r} has ended: {rank.keys.cause(key)}")
            self.send(m.Revoked(key, id, m.Failure.of(ended)))
        elif len(self.wants) >= MAX_WANTS:
            full = TransferError(f"this receiver waits for {MAX_WANTS} offers already")
            self.send(m.Revoked(key, id, m.Failure.of(full)))
            raise ProtocolError(str(full))
        else:
            self.wants[key] = id, rank.settings.clock()

    def _close(self, key: str, id: bytes, failure: m.Failure | None) -> None:
        if offer := self.offer(key, id):
            offer.finish(failure.error() if failure else None)
        elif key in self.wants and self.wants[key][0] == id:
            del self.wants[key]
            if failure:
                self._rank.decline(key, failure)

    def _renew(self, ids: set[bytes]) -> None:
        for offer in self._rank.transfers.values():
            if offer.id in ids and self in offer.readers:
                offer.touch()
        now = self._rank.settings.clock()
        self.wants |= {key: (id, now) for key, (id, _) in self.wants.items() if id in ids}
