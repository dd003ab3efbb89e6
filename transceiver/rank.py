"""What a sending rank and a receiving rank both own: memory, a loop, sockets, a lane, a buffer and a UCX worker."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Self

from transceiver.control.address import Address
from transceiver.control.messages import Join, Message, Refused, check_size
from transceiver.control.sockets import Channel, Control
from transceiver.copy.jobs import ALIGN, Jobs
from transceiver.copy.lane import open_lane
from transceiver.counters import Counters
from transceiver.errors import Cancelled, Incompatible, PeerLost, ProtocolError, SetupError, TransferError, require_type
from transceiver.layouts.compatibility import compare
from transceiver.layouts.plan import plan
from transceiver.links.ucx.worker import Arrival, Ucx
from transceiver.memory.buffer import TransferBuffer
from transceiver.memory.memory import Memory
from transceiver.memory.placement import Placement
from transceiver.runtime import cuda
from transceiver.runtime.forks import Birthplace
from transceiver.runtime.loop import Loop, log
from transceiver.settings import Settings
from transceiver.transfer import Transfer, UsedKeys

# How long the loop spins after an event. On the CPU it would take a core from the copies.
LINGER_SECONDS = {"cpu": 0.0, "cuda": 0.002}


class Rank(ABC):
    """Every rank but rank 0 is given `leader`, the `address` of its worker's rank 0."""

    def __init__(self, memory: Memory, settings: Settings | None, leader: str | None) -> None:
        require_type("memory", memory, Memory, "what `register` returns")
        memory.check_in_place()
        settings = Settings() if settings is None else require_type("settings", settings, Settings, "a Settings")
        self.memory, self.shard = memory, memory.shard
        self._birthplace = Birthplace()
        if (leader is None) != (self.shard.rank == 0):
            raise SetupError("give `leader`, the address of rank 0, to every rank but rank 0")
        if settings.transport == "cuda_ipc" and memory.device.type != "cuda":
            raise SetupError("cuda_ipc is required, and the memory is not on a GPU; require another transport")
        self.facts = self.shard.spec.fields() | settings.identity
        check_size(Join(self.facts, self.shard.layout, self.shard.rank, ""), "the cache's description and `identity`")
        self.keys = UsedKeys()
        self.closed = False
        self.error: TransferError | None = None
        """Set once this rank has failed, or another rank of its worker is lost."""
        self._members: dict[Channel, int] = {}
        self.loop = Loop(self._tick, self._crash, LINGER_SECONDS[memory.device.type], cuda.context(memory.device))
        self.settings = replace(settings, changed=partial(self.loop.serial, settings.changed))
        self._resources = ExitStack()
        self.buffer: TransferBuffer | None = None
        self.ucx: Ucx | None = None
        try:
            self.control = Control(settings, self._from_caller, self.loop)
            self._resources.callback(self.control.close)
            self.loop.sources.append(self.control)
            self.address = str(self.control.address._replace(host=settings.advertise or self.control.host))
            if settings.advertise and not Address.readable(self.address):
                raise SetupError(f"cannot advertise {settings.advertise[:80]!r}; give a host alone, with no port")
            self.lane = open_lane(memory.device, self.loop, memory.check_in_place)
            self._resources.callback(self.lane.close)
            if settings.route != "direct":
                self.buffer = TransferBuffer(memory.device, settings.buffer_bytes)
                self.ucx = Ucx(self.buffer.data, self.control.host, settings, self.loop, self._arrived, self._break)
                self._resources.callback(self.ucx.close)
                self.loop.sources.append(self.ucx)
            self.leader = self.control.dial(Address.parse(leader), self._from_leader) if leader else None
        except BaseException:
            self._stop()
            raise
        if self.leader:
            self.leader.send(Join(self.facts, self.shard.layout, self.shard.rank, self.address))

    @property
    def local_address(self) -> str:
        """As `address`, but with the host on which this rank listens in place of the one that it advertises."""
        return str(self.control.address)

    @property
    def counters(self) -> Counters:
        buffer = self.buffer
        buffered = (buffer.data.nbytes, buffer.used_bytes, buffer.peak_bytes) if buffer else (0, 0, 0)
        return Counters(0, 0, len(list(self._transfers())), 0, 0, self.control.rejected, *buffered)

    def warm(self) -> None:
        """Compile and load the copy kernels now, so that no peer's first transfer waits for them."""
        self._birthplace.check()
        spec, layout, rank = self.shard.spec, self.shard.layout, self.shard.twin
        if not (pieces := plan(spec, layout, layout).get((rank, rank))):
            return
        # A peer may hold a state the other way round, and its elements then move one by one.
        states = [part.item_bytes for group in spec.groups if not group.per_token for part in group.components]
        for source, destination, checks in self._copies():
            jobs = Jobs(spec, pieces, source, destination, self.memory.device)
            jobs.checks = checks
            jobs.widths |= {min(states, default=ALIGN), ALIGN}
            with self.loop.lock:
                self._check_open()
                self.lane.prepare(jobs)
        loaded = threading.Event()
        self.loop.serial(self.lane.after_copies, loaded.set)
        loaded.wait(self.settings.timeout)

    def close(self) -> None:
        """Cancel every transfer and give everything back."""
        self._birthplace.check()
        with self.loop.lock:
            if self.closed:
                return
            self.closed = True
            self._give_up(lambda transfer: Cancelled(f"transfer {transfer.key!r} was cancelled: its rank is closing"))
        self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if self.closed:
            raise SetupError(f"this {type(self).__name__} is closed")
        if self.error:
            raise self.error

    def _break(self, error: TransferError) -> None:
        """Messages between this worker's ranks may have been lost, so they could no longer agree."""
        if not self.error and not self.closed:
            self.error = error
            self._give_up(lambda transfer: error)
            self.loop.serial(self.settings.broken, error)

    def _crash(self, cause: BaseException) -> None:
        """The loop has stopped. Closing the sockets tells every peer, and closing the lane sees the copies out."""
        error = TransferError(f"this {type(self).__name__} has failed: {type(cause).__name__}: {cause}")
        self.loop.serial(self._break, error)
        self.loop.flush()
        try:
            self._resources.close()
        except Exception:
            log.exception("the transceiver could not give back all that it held")
        with self.loop.lock:
            for transfer in list(self._transfers()):
                transfer.force_end(error)

    def _give_up(self, why: Callable[[Transfer], TransferError]) -> None:
        for transfer in list(self._transfers()):
            self.loop.serial(transfer.abandon, why(transfer))
        self.loop.serial(self._hang_up, self.error or Cancelled(f"the {type(self).__name__.lower()} has closed"))

    def _from_caller(self, channel: Channel, message: Message) -> None:
        if isinstance(message, Refused) and channel in self._members:
            return self._break(PeerLost(f"rank {self._members[channel]} of this worker is dead or frozen"))
        if isinstance(message, Join):
            self._check_join(message)
            self._members[channel] = message.rank
        self._handle(channel, message)

    def _check_join(self, join: Join) -> None:
        compare(self.facts, join.facts, ("rank 0", f"rank {join.rank}"))
        vacant = 0 < join.rank < join.layout.ranks and join.rank not in self._members.values()
        if self.leader or join.layout != self.shard.layout or not vacant:
            raise Incompatible(
                f"rank {join.rank} of {join.layout} cannot join rank {self.shard.rank} of {self.shard.layout}"
            )

    def _stop(self) -> None:
        self.loop.close()
        self._resources.close()

    def _tick(self) -> None:
        self.control.tick()
        for transfer in list(self._transfers()):
            transfer.expire()

    def _from_leader(self, channel: Channel, message: Message) -> None:
        if not isinstance(message, Refused):
            raise ProtocolError(f"rank 0 sent {type(message).__name__}")
        self._break(PeerLost(f"rank {self.shard.rank} has lost rank 0: {message.failure.reason}"))

    def _arrived(self, arrival: Arrival) -> None:
        if self.ucx:
            self.ucx.discard(arrival)

    @abstractmethod
    def _handle(self, channel: Channel, message: Message) -> None:
        """A message from someone who dialled this rank."""

    @abstractmethod
    def _copies(self) -> Iterable[tuple[Placement | None, Placement | None, bool]]:
        """Each kind that its routes make: the source, the destination, and whether it has a checksum."""

    @abstractmethod
    def _transfers(self) -> Iterable[Transfer]: ...

    @abstractmethod
    def _hang_up(self, error: TransferError) -> None: ...
