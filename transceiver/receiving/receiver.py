"""One rank of the receiving worker: it keeps the connections to senders and the transfers that it expects."""

from transceiver.control import messages as m
from transceiver.control.sockets import Channel
from transceiver.errors import ProtocolError, TransferError, integer
from transceiver.memory.memory import Memory
from transceiver.memory.reservation import Reservation
from transceiver.parts import Parts
from transceiver.rank import Rank
from transceiver.receiving.agreement import Follower, Leader
from transceiver.receiving.connection import Connection
from transceiver.receiving.incoming import Incoming
from transceiver.settings import Settings
from transceiver.transfer import Transfer


class Receiver(Rank[Incoming]):
    """Every rank expects each transfer, under the same key. All of them see the same outcome."""

    _side = "receiver"

    def __init__(
        self, memory: Memory, settings: Settings | None = None, leader: str | None = None, *, parts: Parts | None = None
    ) -> None:
        self.connections: dict[str, Connection] = {}
        self._connection_of: dict[str, Connection] = {}
        """Each open transfer's connection, by the transfer's key."""
        super().__init__(memory, settings, leader, parts)
        self._agreement: Leader | Follower = (
            Follower(self._leader.send, self.settings, self.keys) if self._leader else Leader(self.shard.layout.ranks)
        )
        self.loop.start()

    def connect(self, sender: str) -> dict[int, str]:
        """Shake hands and warm the routes now, not in the first transfer. Returns each source rank's route."""
        self.birthplace.check()
        with self.loop.lock:
            connection = self._connection(sender)
        connection.settled.wait()
        if connection.error:
            raise connection.error
        return {source.rank: source.route for source in connection.sources if source.inlet}

    def expect(self, sender: str, key: str, tokens: int, timeout: float | None = None) -> Incoming:
        """Ask the worker at `sender` for its offer of `key`, made already or not. This reserves nothing."""
        self.birthplace.check()
        reservation, timeout = Reservation(self.memory, integer("tokens", tokens)), self._timeout(timeout)
        with self.loop.lock:
            connection = self._connection(sender)
            self.keys.claim(key)
            incoming = self.transfers[key] = Incoming(self, key, reservation, timeout, self._agreement.report)
            self._connection_of[key] = connection
            connection.add(incoming)
            self._agreement.begin(incoming)
            return incoming

    # The rest is for the transceiver itself, under the lock.

    def forget(self, transfer: Transfer) -> None:
        if not transfer.error:
            for flow in self.transfers[transfer.key].intake.flows:
                self._counts["received_bytes"] += flow.kv_bytes + flow.state_bytes
        self._connection_of.pop(transfer.key).remove(transfer.key)
        super().forget(transfer)

    def _connection(self, sender: str) -> Connection:
        self._check_open()
        if not isinstance(sender, str) or sender not in self.connections:
            self.connections[sender] = Connection(self, sender)
        return self.connections[sender]

    def _handle(self, channel: Channel, message: object) -> None:
        match message, self._agreement:
            case m.Report() as report, Leader() as leader if channel in self._members:
                leader.report(report, self._members[channel])
            case m.Join() as join, Leader() as leader:
                leader.join(join.rank, channel.send)
            case _:
                raise ProtocolError(f"a receiver was sent an unexpected {type(message).__name__}")

    def _from_leader(self, channel: Channel, message: object) -> None:
        if isinstance(message, m.Begin | m.Verdict) and isinstance(self._agreement, Follower):
            self._agreement.hear(message)
        else:
            super()._from_leader(channel, message)

    def _tick(self) -> None:
        for connection in list(self.connections.values()):
            connection.tick()
        super()._tick()
        self._agreement.tick()

    def _peers(self) -> int:
        return sum(len(connection.sources) for connection in self.connections.values())

    def _hang_up(self, error: TransferError) -> None:
        for connection in list(self.connections.values()):
            connection.close(error)
