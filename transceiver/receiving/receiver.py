"""One rank of the receiving worker: it keeps the connections to senders and the transfers that it expects."""

from collections.abc import Iterable

from transceiver.control import messages as m
from transceiver.control.address import Address
from transceiver.control.sockets import Channel
from transceiver.errors import ProtocolError, TransferError, integer
from transceiver.links.ucx.worker import Arrival
from transceiver.memory.memory import Memory
from transceiver.memory.placement import Placement
from transceiver.memory.reservation import Reservation
from transceiver.rank import Rank
from transceiver.receiving.agreement import Follower, Leader
from transceiver.receiving.connection import Connection
from transceiver.receiving.incoming import Incoming
from transceiver.routes.unpacker import Unpacker
from transceiver.settings import Settings


class Receiver(Rank):
    """Every rank expects each transfer, under the same key. All of them see the same outcome."""

    def __init__(self, memory: Memory, settings: Settings | None = None, leader: str | None = None) -> None:
        self._connections: dict[str, Connection] = {}
        self._incoming: dict[str, Incoming] = {}
        super().__init__(memory, settings, leader)
        self._agreement: Leader | Follower = (
            Follower(self.leader.send, self.settings, self.keys.__contains__)
            if self.leader
            else Leader(self.shard.layout.ranks)
        )
        self.loop.start()

    def connect(self, sender: str) -> dict[int, str]:
        """Shake hands and warm the routes now, not in the first transfer. Returns each source rank's route."""
        self._birthplace.check()
        with self.loop.lock:
            connection = self._connection(sender)
        connection.settled.wait()
        if connection.error:
            raise connection.error
        return {link.rank: link.route.name for link in connection.links if link.route}

    def expect(self, sender: str, key: str, tokens: int) -> Incoming:
        """Ask the worker at `sender` for its offer of `key`, made already or not. This reserves nothing."""
        self._birthplace.check()
        tokens = integer("tokens", tokens)
        reservation = Reservation(self.memory, tokens)
        with self.loop.lock:
            connection = self._connection(sender)
            self.keys.claim(key)

            def ended(incoming: Incoming) -> None:
                connection.remove(self._incoming.pop(key))

            incoming = self._incoming[key] = Incoming(
                key,
                self.settings,
                self.loop.lock,
                tokens=tokens,
                rank=self.shard.rank,
                reservation=reservation,
                lane=self.lane,
                soon=self.loop.soon,
                report=self._agreement.report,
                ended=ended,
                broken=self._break,
            )
            connection.add(incoming)
            self._agreement.begin(incoming)
            return incoming

    def _connection(self, sender: str) -> Connection:
        self._check_open()

        def closed() -> None:
            del self._connections[sender]

        if not isinstance(sender, str) or sender not in self._connections:
            self._connections[sender] = Connection(self, Address.parse(sender), closed)
        return self._connections[sender]

    def _copies(self) -> Iterable[tuple[Placement | None, Placement | None, bool]]:
        own = self.memory.placement
        if self.settings.route != "ucx":
            yield own, own, False
        if self.ucx:
            yield from ((None, own, False), (None, own, True))

    def _transfers(self) -> Iterable[Incoming]:
        return self._incoming.values()

    def _handle(self, channel: Channel, message: m.Message) -> None:
        match message, self._agreement:
            case m.Join() as join, Leader() as leader:
                leader.join(join.rank, channel.send)
            case m.Report() as report, Leader() as leader if channel in self._members:
                leader.report(report, self._members[channel])
            case _:
                raise ProtocolError(f"a receiver was sent an unexpected {type(message).__name__}")

    def _from_leader(self, channel: Channel, message: m.Message) -> None:
        if isinstance(message, m.Begin | m.Verdict) and isinstance(self._agreement, Follower):
            self._agreement.hear(message)
        else:
            super()._from_leader(channel, message)

    def _arrived(self, arrival: Arrival) -> None:
        for connection in self._connections.values():
            for link in connection.links:
                if isinstance(link.route, Unpacker) and link.route.awaits(arrival):
                    return link.route.on_arrival(arrival)
        super()._arrived(arrival)

    def _tick(self) -> None:
        for connection in list(self._connections.values()):
            connection.tick()
        super()._tick()
        self._agreement.tick()

    def _hang_up(self, error: TransferError) -> None:
        for connection in list(self._connections.values()):
            connection.close(error)
