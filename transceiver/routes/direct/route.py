"""The direct route's handshake: the sender says where its pool and its leases lie, and the receiver maps them."""

from contextlib import ExitStack
from dataclasses import dataclass

from transceiver.control import messages as m
from transceiver.control.codec import Codec
from transceiver.copy.copier import Copier
from transceiver.copy.jobs import Jobs
from transceiver.errors import Unreachable
from transceiver.memory import sharing
from transceiver.memory.lease import LeaseReader, LeaseTable
from transceiver.memory.memory import Memory
from transceiver.memory.placement import Placement, Region
from transceiver.routes.direct.inlet import DirectInlet, MappedPool
from transceiver.routes.interface import CopyKind, Inlet, Outlet, Pairing, Peer, Reader
from transceiver.runtime.loop import Loop


@dataclass(frozen=True)
class _Invitation:
    arenas: tuple[sharing.Handle, ...]
    regions: tuple[Region, ...]
    leases: sharing.Handle
    obstacle: str = ""
    """Why the sender's pool cannot be mapped, if it cannot."""


_CODEC = Codec(m.VERSION, _Invitation, m.MAX_MESSAGE_ITEMS)


class DirectRoute:
    name = "direct"

    def __init__(self, memory: Memory, copier: Copier, loop: Loop, leases: LeaseTable) -> None:
        self._memory = memory
        self._copier = copier
        self._loop = loop
        self._leases = leases

    def invitation(self) -> bytes:
        try:
            arenas = tuple(sharing.export(arena) for arena in self._memory.arenas)
            invitation = _Invitation(arenas, self._memory.placement.regions, self._leases.handle)
        except Unreachable as error:
            invitation = _Invitation((), (), self._leases.handle, str(error))
        m.check_size(invitation, "the cache's description and its views")
        return _CODEC.encode(invitation)

    def inlet(self, pairing: Pairing, invitation: bytes, sender: Peer) -> Inlet:
        theirs, device = _CODEC.decode(invitation), self._memory.device
        if theirs.obstacle:
            raise Unreachable(theirs.obstacle)
        with ExitStack() as unmap:
            leases = LeaseReader(theirs.leases)
            unmap.callback(leases.close)
            mappings = []
            for arena in theirs.arenas:
                mappings.append(sharing.attach(arena, device))
                unmap.callback(mappings[-1].close)
            addresses = tuple(mapping.address for mapping in mappings)
            source = Placement(pairing.source, theirs.regions, addresses, tuple(arena.size for arena in theirs.arenas))
            jobs = Jobs(pairing.spec, pairing.pieces, source, self._memory.placement, device)
            self._copier.prepare(jobs)
            pool = MappedPool(source, leases, jobs, unmap.pop_all().close)
        return DirectInlet(pool, mappings[0].transport, self._copier, self._loop)

    def outlet(self, pairing: Pairing, terms: bytes, receiver: Reader) -> Outlet:
        return Outlet()

    def copies(self, sending: bool) -> list[CopyKind]:
        own = self._memory.placement
        return [] if sending else [CopyKind(own, own, checks=False)]
