"""A receiving rank's connection to one sending worker: the handshake, and the messages that follow it."""

import threading
from functools import partial
from itertools import product
from typing import NamedTuple, Protocol

from transceiver.control import messages as m
from transceiver.control.address import Address
from transceiver.control.sockets import Channel, Control
from transceiver.errors import Incompatible, ProtocolError, SetupError, TimedOut, TransferError, Unreachable
from transceiver.layouts.compatibility import check_dtypes, travelling
from transceiver.layouts.layout import Shard
from transceiver.layouts.plan import Volume, plan
from transceiver.receiving.incoming import Incoming
from transceiver.receiving.source import Source
from transceiver.routes.interface import Inlet, Pairing, Route
from transceiver.transfer import Home

_RENEW_SECONDS, _RENEW_IDS = 1.0, 8192


class ReceivingRank(Home, Protocol):
    control: Control
    routes: dict[str, Route]
    connections: dict[str, "Connection"]


class _Findings(NamedTuple):
    """What follows from one sending rank's `Welcome`."""

    groups: tuple[str, ...]
    others: dict[int, Address]
    """The further sending ranks that this rank must dial. Only the sender's rank 0 names any."""
    inlet: Inlet | None


class Connection:
    """Rank 0 dials every sending rank, so that each learns the outcome. Other ranks dial only their own sources."""

    def __init__(self, rank: ReceivingRank, sender: str) -> None:
        self.error: TransferError | None = None
        self.settled = threading.Event()
        """Set once the handshake is complete or has failed."""
        self.sources: list[Source] = []
        self._rank = rank
        self._sender = sender
        self._address = Address.parse(sender)
        self._name = f"the sender at {self._address.endpoint}"
        self._transfers: dict[str, Incoming] = {}
        self._unready: set[Source] = set()
        self._concerned: list[Source] = []
        """The sources that hear of each transfer, once the handshake is complete."""
        self._groups: tuple[str, ...] = ()
        self._early_endings: list[m.Want | m.Close] = []
        self._next_renewal = 0.0
        self._deadline = rank.settings.clock() + rank.settings.timeout
        self._dial(0, self._address)

    def add(self, incoming: Incoming) -> None:
        self._transfers[incoming.key] = incoming
        if self.settled.is_set():
            incoming.connected(self._concerned, self._groups)

    def remove(self, key: str) -> None:
        incoming = self._transfers.pop(key)
        if incoming.error and incoming.id and not self.settled.is_set() and self._rank.memory.shard.rank == 0:
            # The sender must still hear of it, or its offer would wait for the lease to lapse.
            self._early_endings += [m.Want(key, incoming.id), m.Close(key, incoming.id, m.Failure.of(incoming.error))]

    def tick(self) -> None:
        settings = self._rank.settings
        now = settings.clock()
        if not self.settled.is_set() and now > self._deadline:
            is_unread = any(source.inlet and not source.inlet.transport for source in self.sources)
            cause = (
                ": it answers, but UCX cannot read its buffer; check UCX_NET_DEVICES and its ports" if is_unread else ""
            )
            return self.close(TimedOut(f"no handshake with {self._name} in {settings.timeout:g} s{cause}"))
        for source in self._concerned:
            if source.inlet:
                source.inlet.tick()
        if now >= self._next_renewal:
            self._next_renewal = now + _RENEW_SECONDS
            ids = tuple(each.id for each in self._transfers.values() if each.id and not each.error)
            for source, first in product(self._concerned, range(0, len(ids), _RENEW_IDS)):
                source.send(m.Renew(ids[first : first + _RENEW_IDS]))

    def close(self, error: TransferError) -> None:
        if self.error:
            return
        self.error = error
        del self._rank.connections[self._sender]
        for incoming in list(self._transfers.values()):
            incoming.fail(error)
        self._rank.loop.flush()
        for source in self.sources:
            source.send(m.Refused(m.Failure.of(error)))
            self._rank.control.hang_up(source.channel)
            if source.inlet:
                source.inlet.close()
        self.settled.set()

    def _dial(self, number: int, address: Address) -> None:
        rank, shard, source = self._rank, self._rank.memory.shard, Source(number, self.close)
        source.channel = rank.control.dial(address, partial(self._handle, source))
        self.sources.append(source)
        self._unready.add(source)
        source.send(m.Hello(shard.spec, rank.settings.identity, shard.layout, shard.rank, source.nonce))

    def _handle(self, source: Source, channel: Channel, message: object) -> None:
        match message:
            case _ if self.error:
                pass
            case m.Ready() | m.Revoked():
                incoming = self._transfers.get(message.key)
                if incoming and incoming.id == message.id and source in self._concerned:
                    incoming.hear(source, message)
            case m.Refused():
                self.close(message.failure.error())
            case m.Welcome() if message.nonce == source.nonce and not source.welcome:
                source.welcome = message
                self._rank.loop.offload(partial(self._study, source, message), partial(self._studied, source))
            case m.Confirmed() if message.nonce == source.nonce and source.inlet and source in self._unready:
                self._ready(source)
            case _ if source.inlet:
                source.inlet.handle(message)
            case _:
                raise ProtocolError(f"a sender sent an unexpected {type(message).__name__}")

    def _study(self, source: Source, welcome: m.Welcome) -> _Findings:
        """Plan, map and compile. This can take seconds, so it runs without the lock."""
        own, first = self._rank.memory.shard, self.sources[0].welcome or welcome
        layout = first.layout
        if (welcome.rank, welcome.layout, len(first.addresses)) != (source.rank, layout, layout.ranks):
            raise SetupError(
                f"rank {welcome.rank} of {welcome.layout} answered; give the address of the sender's rank 0"
            )
        spec, shard = travelling(welcome.spec, own.spec), Shard(welcome.spec, layout, source.rank)
        check_dtypes(spec, own.spec, self._rank.settings.lossy)
        pairs = plan(spec, layout, own.layout)
        others = {}
        if source.rank == 0:
            needed = [each.rank for each in layout.shards(spec)[1:] if own.rank == 0 or (each.twin, own.twin) in pairs]
            others = {number: Address.parse(first.addresses[number]).via(self._address.host) for number in needed}
        source.replica = shard.replica
        inlet = None
        if pieces := pairs.get((shard.twin, own.twin)):
            source.volume = Volume(spec, pieces)
            fellows = sum(destination == own.twin for _, destination in pairs) * layout.attention_dp
            source.route, inlet = self._choose(Pairing(spec, pieces, shard, fellows), welcome.invitations, source)
        return _Findings(tuple(group.name for group in spec.groups), others, inlet)

    def _choose(self, pairing: Pairing, invitations: dict[str, bytes], source: Source) -> tuple[str, Inlet]:
        """The first route that both ranks allow and that can join them."""
        obstacle = f"the sender is held to the {' and '.join(invitations)[:40]} route"
        for name, route in self._rank.routes.items():
            try:
                if name in invitations:
                    return name, route.inlet(pairing, invitations[name], source)
            except Unreachable as error:
                obstacle = str(error)
        raise Unreachable(f"{obstacle}; allow the UCX route on both sides")

    def _studied(self, source: Source, findings: _Findings | Exception) -> None:
        try:
            if isinstance(findings, Exception):
                raise findings
            source.inlet = findings.inlet
            if self.error:
                return source.inlet.close() if source.inlet else None
            for number, address in findings.others.items():
                self._dial(number, address)
        except Incompatible as error:
            return self.close(error)
        except Exception as error:  # A kernel may fail to compile, too. Nobody should wait for the deadline.
            return self.close(Incompatible(f"no route to rank {source.rank} of {self._name}: {error}"))
        self._groups = findings.groups
        if source.inlet:
            source.inlet.open(lambda terms: source.send(m.Choose(source.nonce, source.route, terms)))
        else:
            self._ready(source)

    def _ready(self, source: Source) -> None:
        self._unready.remove(source)
        if self._unready:
            return
        # A rank with no bytes to take still needs an offer, to know that the request is there.
        self._concerned = [each for each in self.sources if each.inlet or self._rank.memory.shard.rank == 0]
        self._concerned = self._concerned or self.sources[:1]
        self.settled.set()
        for each, message in product(self.sources, self._early_endings):
            each.send(message)
        self._early_endings.clear()
        for incoming in list(self._transfers.values()):
            incoming.connected(self._concerned, self._groups)
