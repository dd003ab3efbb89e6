"""A receiving rank's links to one sending worker: the handshake, and the choice of a route for each sending rank."""

import secrets
import threading
from collections.abc import Callable
from functools import partial
from itertools import product

from transceiver.control import messages as m
from transceiver.control.address import Address
from transceiver.control.sockets import Channel
from transceiver.copy.jobs import Jobs
from transceiver.errors import Incompatible, ProtocolError, SetupError, TimedOut, TransferError
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.compatibility import check_dtypes, travelling
from transceiver.layouts.layout import Shard
from transceiver.layouts.plan import Piece, Volume, plan
from transceiver.memory.sharing import Unmappable
from transceiver.rank import Rank
from transceiver.receiving.incoming import Incoming
from transceiver.routes.direct import Direct
from transceiver.routes.inflow import Route
from transceiver.routes.unpacker import Unpacker

_RENEW_SECONDS, _RENEW_IDS = 1.0, 8192


class Link:
    """To one sending rank."""

    def __init__(self, rank: int, dial: Callable[["Link"], Channel]) -> None:
        self.rank, self.replica, self.nonce = rank, 0, secrets.token_bytes(8)
        self.route: Route | None = None
        self.welcomed = self.ready = False
        self.volume: Callable[[int, int], tuple[int, int]] = lambda tokens, have: (0, 0)
        self.channel = dial(self)

    def send(self, message: m.Message) -> None:
        self.channel.send(message)


class Connection:
    """Rank 0 links to every sending rank, so that each learns the outcome. Other ranks link to their own sources."""

    def __init__(self, owner: Rank, address: Address, closed: Callable[[], None]) -> None:
        self.error: TransferError | None = None
        self.settled = threading.Event()
        """Set once it is ready or has failed."""
        self.transfers: dict[str, Incoming] = {}
        self.links: list[Link] = []
        self._owner, self._address, self._on_close = owner, address, closed
        self._name = f"the sender at {address.endpoint}"
        self._next_renewal = 0.0
        self._deadline = owner.settings.clock() + owner.settings.timeout
        self._sender: m.Welcome | None = None
        self._groups: tuple[str, ...] = ()
        self._unsaid: list[m.Message] = []
        self._dial(0, address)

    def add(self, incoming: Incoming) -> None:
        self.transfers[incoming.key] = incoming
        if self.settled.is_set():
            incoming.connected(self._sources(), self._groups)

    def remove(self, incoming: Incoming) -> None:
        del self.transfers[incoming.key]
        if not self.settled.is_set() and incoming.error and incoming.id and self._owner.shard.rank == 0:
            # The sender must still hear of it, or its offer would wait for the lease to lapse.
            ending = m.Close(incoming.key, incoming.id, m.Failure.of(incoming.error))
            self._unsaid += [m.Want(incoming.key, incoming.id), ending]

    def tick(self) -> None:
        now = self._owner.settings.clock()
        if not self.settled.is_set() and now > self._deadline:
            self.close(TimedOut(f"no handshake with {self._name} in {self._owner.settings.timeout:g} s"))
        elif self.settled.is_set() and now >= self._next_renewal:
            self._next_renewal = now + _RENEW_SECONDS
            ids = tuple(each.id for each in self.transfers.values() if each.id and not each.failing)
            for link, first in product(self._sources(), range(0, len(ids), _RENEW_IDS)):
                link.send(m.Renew(ids[first : first + _RENEW_IDS]))

    def close(self, error: TransferError) -> None:
        if self.error:
            return
        self.error = error
        self._on_close()
        for incoming in list(self.transfers.values()):
            incoming.fail(error)
        self._owner.loop.flush()
        for link in self.links:
            link.send(m.Refused(m.Failure.of(error)))
            self._owner.control.hang_up(link.channel)
            if link.route:
                link.route.close()
        self.settled.set()

    def _sources(self) -> list[Link]:
        return [link for link in self.links if link.route or self._owner.shard.rank == 0]

    def _dial(self, rank: int, address: Address) -> None:
        owner = self._owner
        link = Link(rank, lambda link: owner.control.dial(address, partial(self._handle, link)))
        self.links.append(link)
        link.send(m.Hello(owner.shard.spec, owner.settings.identity, owner.shard.layout, owner.shard.rank, link.nonce))

    def _handle(self, link: Link, channel: Channel, message: m.Message) -> None:
        match message:
            case _ if self.error:
                pass
            case m.Refused():
                self.close(message.failure.error())
            case m.Welcome() if not link.welcomed and message.nonce == link.nonce:
                try:
                    self._welcomed(link, message)
                except Incompatible as error:
                    self.close(error)
                except Exception as error:  # A kernel may fail to compile, too. Nobody should wait for the deadline.
                    self.close(Incompatible(f"no route to rank {link.rank} of {self._name}: {error}"))
            case m.Warm() if isinstance(link.route, Unpacker):
                link.route.on_warm()
            case m.Opened() if isinstance(link.route, Unpacker):
                link.route.on_opened(message)
            case m.Chunk() if isinstance(link.route, Unpacker):
                incoming = self._find(link, message.key, message.id)
                link.route.on_chunk(incoming.flows[link] if incoming else None, message)
            case m.Ready() | m.Sent() | m.Revoked():
                if incoming := self._find(link, message.key, message.id):
                    incoming.handle(link, message)
            case _:
                raise ProtocolError(f"a sender sent an unexpected {type(message).__name__}")

    def _find(self, link: Link, key: str, id: bytes) -> Incoming | None:
        incoming = self.transfers.get(key)
        return incoming if incoming and incoming.id == id and link in incoming.flows and not incoming.failing else None

    def _welcomed(self, link: Link, welcome: m.Welcome) -> None:
        shard = self._owner.shard
        self._sender = self._sender or welcome
        layout, addresses = self._sender.layout, self._sender.addresses
        if (welcome.rank, welcome.layout, len(addresses)) != (link.rank, layout, layout.ranks):
            raise SetupError(
                f"rank {welcome.rank} of {welcome.layout} answered; give the address of the sender's rank 0"
            )
        link.welcomed = True
        spec, source = travelling(welcome.spec, shard.spec), Shard(welcome.spec, layout, link.rank)
        check_dtypes(spec, shard.spec, self._owner.settings.lossy)
        self._groups, link.replica = tuple(group.name for group in spec.groups), source.replica
        pairs = plan(spec, layout, shard.layout)
        if link.rank == 0:
            for other in layout.shards(spec)[1:]:
                if shard.rank == 0 or (other.twin, shard.twin) in pairs:
                    self._dial(other.rank, Address.parse(addresses[other.rank]).via(self._address.host))
        if pieces := pairs.get((source.twin, shard.twin)):
            link.volume = Volume(spec, pieces)
            link.route = self._choose(link, welcome, spec, pieces)
        if not isinstance(link.route, Unpacker):
            self._warmed(link, None)

    def _choose(self, link: Link, welcome: m.Welcome, spec: CacheSpec, pieces: tuple[Piece, ...]) -> Route:
        """Try the mapping, and fall back to UCX."""
        owner = self._owner
        unmappable = Unmappable(welcome.unmappable)
        if welcome.export and owner.settings.route != "ucx":
            try:
                source = Shard(welcome.spec, welcome.layout, link.rank)
                return Direct(welcome.export, source, spec, pieces, owner.memory, owner.lane)
            except Unmappable as error:
                unmappable = error
        if not owner.ucx or not owner.buffer or not welcome.ucx:
            raise Unmappable(f"{unmappable}; allow the UCX route")
        jobs, ready = Jobs(spec, pieces, None, owner.memory.placement, owner.memory.device), partial(self._warmed, link)
        return Unpacker(jobs, owner.lane, owner.buffer, owner.ucx, welcome, owner.settings.checksum, link.send, ready)

    def _warmed(self, link: Link, error: Exception | None) -> None:
        if error:
            kind = type(error) if isinstance(error, TransferError) else TransferError
            return self.close(kind(f"the UCX link to {self._name} failed: {error}"))
        link.ready = True
        if not self.settled.is_set() and all(each.ready for each in self.links):
            self.settled.set()
            for each, message in product(self.links, self._unsaid):
                each.send(message)
            self._unsaid.clear()
            for incoming in list(self.transfers.values()):
                incoming.connected(self._sources(), self._groups)
