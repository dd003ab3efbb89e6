"""What a sending rank and a receiving rank both own: memory, a loop, sockets, a copier and the routes."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from typing import Generic, Self, TypeVar

from transceiver.control.address import Address
from transceiver.control.messages import Join, Refused, check_size
from transceiver.control.sockets import Channel
from transceiver.copy.jobs import Jobs
from transceiver.counters import Counters
from transceiver.errors import Cancelled, Incompatible, PeerLost, ProtocolError, SetupError, TransferError, require_type
from transceiver.layouts.compatibility import compare
from transceiver.layouts.plan import plan
from transceiver.memory.buffer import TransferBuffer
from transceiver.memory.lease import LeaseTable
from transceiver.memory.memory import Memory
from transceiver.memory.placement import ALIGN
from transceiver.parts import Parts
from transceiver.routes.direct.route import DirectRoute
from transceiver.routes.interface import Route
from transceiver.routes.staged.route import StagedRoute
from transceiver.routes.staged.staging import Staging
from transceiver.runtime.forks import Birthplace
from transceiver.runtime.loop import log
from transceiver.settings import Settings, seconds
from transceiver.transfer import Transfer, UsedKeys

End = TypeVar("End", bound=Transfer)


class Rank(ABC, Generic[End]):
    """Every rank but rank 0 is given `leader`, the `address` of its worker's rank 0."""

    _side: str
    """Either "sender" or "receiver"."""

    def __init__(self, memory: Memory, settings: Settings | None, leader: str | None, parts: Parts | None) -> None:
        require_type("memory", memory, Memory, "what `register` returns")
        memory.check_in_place()
        settings = Settings() if settings is None else require_type("settings", settings, Settings, "a Settings")
        self.memory = memory
        self.shard = memory.shard
        self.settings = settings
        self.name = f"the {self._side}'s rank {self.shard.rank}"
        self.birthplace = Birthplace()
        if (leader is None) != (self.shard.rank == 0):
            raise SetupError("give `leader`, the address of rank 0, to every rank but rank 0")
        if settings.transport == "cuda_ipc" and memory.device.type != "cuda":
            raise SetupError("cuda_ipc is required, and the memory is not on a GPU; require another transport")
        self._facts = self.shard.spec.fields() | settings.identity
        check_size(Join(self._facts, self.shard.layout, self.shard.rank, ""), "the cache's description and `identity`")
        self.keys = UsedKeys()
        self.transfers: dict[str, End] = {}
        self.closed = False
        self.error: TransferError | None = None
        """Set once this rank has failed, or another rank of its worker is lost."""
        self._counts = Counter[str]()
        self._unheard_news = 0
        self._members: dict[Channel, int] = {}
        self._leases = LeaseTable()
        self._buffer: TransferBuffer | None = None
        self._resources = ExitStack()
        parts = parts or Parts()
        self.loop = parts.loop(memory.device, self._tick, self._crash)
        try:
            self._open(parts)
            self._leader = self.control.dial(Address.parse(leader), self._from_leader) if leader else None
        except BaseException:
            self._stop()
            raise
        if self._leader:
            self._leader.send(Join(self._facts, self.shard.layout, self.shard.rank, self.address))

    @property
    def local_address(self) -> str:
        """As `address`, but with the host on which this rank listens in place of the one that it advertises."""
        return str(self.control.address)

    @property
    def counters(self) -> Counters:
        self.birthplace.check()
        with self.loop.lock:
            buffer = self._buffer
            return Counters(
                committed=self._counts["committed"],
                failed=self._counts["failed"],
                open=len(self.transfers),
                peers=self._peers(),
                received_bytes=self._counts["received_bytes"],
                rejected_messages=self.control.rejected,
                buffer_bytes=buffer.size if buffer else 0,
                buffer_used_bytes=buffer.used_bytes if buffer else 0,
                buffer_peak_bytes=buffer.peak_bytes if buffer else 0,
            )

    def warm(self) -> None:
        """Compile and load the copy kernels now, so that no peer's first transfer waits for them."""
        self.birthplace.check()
        self._check_open()
        spec, layout, rank = self.shard.spec, self.shard.layout, self.shard.twin
        if not (pieces := plan(spec, layout, layout).get((rank, rank))):
            return
        # A peer may hold a state the other way round, and its elements then move one by one.
        states = [part.item_bytes for group in spec.groups if not group.per_token for part in group.components]
        for route in self.routes.values():
            for source, destination, checks in route.copies(sending=self._side == "sender"):
                jobs = Jobs(spec, pieces, source, destination, self.memory.device, checks)
                jobs.widths |= {min(states, default=ALIGN), ALIGN}
                self.copier.prepare(jobs)

    def close(self) -> None:
        """Cancel every transfer and give everything back."""
        self.birthplace.check()
        with self.loop.lock:
            if self.closed:
                return
            self.closed = True
            self._end_all(lambda key: Cancelled(f"transfer {key!r} was cancelled, since {self.name} has closed"))
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    # The rest is for the transceiver itself, under the lock.

    def forget(self, transfer: Transfer) -> None:
        del self.transfers[transfer.key]
        self._counts["failed" if transfer.error else "committed"] += 1

    def notify(self) -> None:
        # `changed` may start a transfer that ends at once. It is then called again afterwards, not from within itself.
        self._unheard_news += 1
        if self._unheard_news == 1:
            try:
                while self._unheard_news:
                    self._unheard_news = 1
                    self.loop.serial(self.settings.changed)
                    self._unheard_news -= 1
            finally:
                self._unheard_news = 0

    def give_up(self, error: TransferError) -> None:
        """Serve no more. Messages between this worker's ranks may have been lost, so they could no longer agree."""
        if not self.error and not self.closed:
            self.error = error
            self._end_all(lambda key: error)
            self.loop.serial(self.settings.broken, error)

    def _open(self, parts: Parts) -> None:
        """Make all that must be given back. It is closed in the reverse order."""
        memory, settings, loop, on_close = self.memory, self.settings, self.loop, self._resources.callback
        self.control = parts.control(settings, loop, self._from_caller)
        on_close(self.control.close)
        host = self.control.address.host
        self.address = str(self.control.address._replace(host=settings.advertise or host))
        if settings.advertise and not Address.readable(self.address):
            raise SetupError(f"cannot advertise {settings.advertise[:80]!r}; give a host alone, with no port")
        linkers = []
        if settings.route != "direct":
            self._buffer = TransferBuffer(memory.device, settings.buffer_bytes)
            on_close(self._buffer.memory.close)
            linkers = parts.linkers(settings, loop, self._buffer, host)
            for linker in linkers:
                on_close(linker.close)
        # A handshake that is under way needs the copier, and the copier's last callbacks close links off the lock.
        on_close(loop.finish_offloaded)
        self.copier = parts.copier(memory, loop)
        on_close(self.copier.close)
        on_close(loop.finish_offloaded)
        routes: list[Route] = []
        if settings.route != "ucx":
            routes.append(DirectRoute(memory, self.copier, loop, self._leases))
        if self._buffer:
            policy = settings.checksum, settings.transport, settings.timeout, settings.clock
            routes.append(StagedRoute(Staging(memory, self.copier, loop, self._buffer, *policy), self._leases, linkers))
        self.routes = {route.name: route for route in routes}
        """The best first."""

    def _stop(self) -> None:
        self.loop.close()
        self._resources.close()

    def _check_open(self) -> None:
        if self.closed:
            raise SetupError(f"this {type(self).__name__} is closed")
        if self.error:
            raise self.error

    def _timeout(self, given: float | None) -> float:
        return self.settings.timeout if given is None else seconds("timeout", given)

    def _crash(self, cause: BaseException) -> None:
        """The loop has stopped. Closing the sockets tells every peer, and closing the copier sees the copies out."""
        error = TransferError(f"this {type(self).__name__} has failed: {type(cause).__name__}: {cause}")
        self.loop.serial(self.give_up, error)
        self.loop.flush()
        try:
            self._resources.close()
        except Exception:
            log.exception("the transceiver could not give back all that it held")
        with self.loop.lock:
            for transfer in list(self.transfers.values()):
                transfer.force_end(error)

    def _end_all(self, why: Callable[[str], TransferError]) -> None:
        for key, transfer in list(self.transfers.items()):
            self.loop.serial(transfer.abandon, why(key))
        self.loop.serial(self._hang_up, self.error or Cancelled(f"{self.name} has closed"))

    def _tick(self) -> None:
        self.control.tick()
        for transfer in list(self.transfers.values()):
            transfer.expire()

    def _from_caller(self, channel: Channel, message: object) -> None:
        if isinstance(message, Refused) and channel in self._members:
            return self.give_up(PeerLost(f"rank {self._members[channel]} of this worker is dead or frozen"))
        if isinstance(message, Join):
            self._check_join(message)
            self._members[channel] = message.rank
        self._handle(channel, message)

    def _check_join(self, join: Join) -> None:
        compare(self._facts, join.facts, ("rank 0", f"rank {join.rank}"))
        vacant = 0 < join.rank < join.layout.ranks and join.rank not in self._members.values()
        if self._leader or join.layout != self.shard.layout or not vacant:
            raise Incompatible(
                f"rank {join.rank} of {join.layout} cannot join rank {self.shard.rank} of {self.shard.layout}"
            )

    def _from_leader(self, channel: Channel, message: object) -> None:
        if not isinstance(message, Refused):
            raise ProtocolError(f"rank 0 sent {type(message).__name__}")
        self.give_up(PeerLost(f"rank {self.shard.rank} has lost rank 0: {message.failure.reason}"))

    @abstractmethod
    def _handle(self, channel: Channel, message: object) -> None:
        """Take a message from someone who dialled this rank."""

    @abstractmethod
    def _peers(self) -> int:
        """How many ranks of other workers are connected to this one."""

    @abstractmethod
    def _hang_up(self, error: TransferError) -> None:
        """Drop every peer."""
