"""The staged route's handshake: which link reads the sender's buffer, and whether the bytes have a checksum."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from transceiver.control.codec import Codec
from transceiver.control.messages import VERSION
from transceiver.copy.copier import Copier
from transceiver.copy.jobs import Jobs
from transceiver.errors import Unreachable
from transceiver.links import network
from transceiver.links.interface import Link, Linker
from transceiver.memory import sharing
from transceiver.memory.buffer import Account, TransferBuffer
from transceiver.memory.lease import LeaseReader, LeaseTable
from transceiver.memory.memory import Memory
from transceiver.routes.interface import CopyKind, Inlet, Outlet, Pairing, Peer, Reader
from transceiver.routes.staged.inlet import StagedInlet
from transceiver.routes.staged.outlet import StagedOutlet
from transceiver.runtime.loop import Loop


class Policy(NamedTuple):
    """The rank's settings of these names."""

    checksum: bool | None
    transport: str | None
    timeout: float
    clock: Callable[[], float]


@dataclass(frozen=True)
class _Invitation:
    buffer_bytes: int
    cards: dict[str, bytes]
    """For each kind of link that can read the sender's buffer."""
    checksum: bool | None
    leases: sharing.Handle


@dataclass(frozen=True)
class _Terms:
    transport: str
    checksum: bool


_INVITATION, _TERMS = Codec(VERSION, _Invitation), Codec(VERSION, _Terms)


class StagedRoute:
    name = "ucx"

    def __init__(
        self,
        memory: Memory,
        copier: Copier,
        loop: Loop,
        leases: LeaseTable,
        buffer: TransferBuffer,
        linkers: Sequence[Linker],
        policy: Policy,
    ) -> None:
        """The `linkers` are tried in order."""
        self._memory = memory
        self._copier = copier
        self._loop = loop
        self._leases = leases
        self._buffer = buffer
        self._linkers = linkers
        self._policy = policy

    def invitation(self) -> bytes:
        cards = {linker.name: linker.card for linker in self._linkers}
        return _INVITATION.encode(_Invitation(self._buffer.size, cards, self._policy.checksum, self._leases.handle))

    def inlet(self, pairing: Pairing, invitation: bytes, sender: Peer) -> Inlet:
        theirs = _INVITATION.decode(invitation)
        link = self._link(theirs)
        # Only a mapping proves that the bytes stay on this host.
        wishes = {self._policy.checksum, theirs.checksum}
        checks = True in wishes or (None in wishes and not link.window)
        jobs = self._jobs(pairing, CopyKind(None, self._memory.placement, checks))
        leases = None
        with suppress(Unreachable):
            leases = None if checks else LeaseReader(theirs.leases)
        return StagedInlet(
            jobs,
            link,
            theirs.buffer_bytes,
            leases,
            Account(self._buffer),
            sender,
            terms=partial(self._terms, checks),
            close_link=partial(self._copier.after_copies, partial(self._loop.offload, link.close)),
        )

    def outlet(self, pairing: Pairing, terms: bytes, receiver: Reader) -> Outlet:
        agreed, policy = _TERMS.decode(terms), self._policy
        network.require(policy.transport, agreed.transport[:20], self._memory.device.type)
        jobs = self._jobs(pairing, CopyKind(self._memory.placement, None, agreed.checksum))
        return StagedOutlet(jobs, self._copier, Account(self._buffer), receiver, policy.timeout, policy.clock)

    def copies(self, sending: bool) -> list[CopyKind]:
        own = self._memory.placement
        return [CopyKind(own, None, checks) if sending else CopyKind(None, own, checks) for checks in (False, True)]

    def _link(self, invitation: _Invitation) -> Link:
        obstacle = Unreachable("the two ranks have no kind of link in common")
        for linker in self._linkers:
            try:
                if linker.name in invitation.cards:
                    return linker.open(invitation.cards[linker.name], invitation.buffer_bytes)
            except Unreachable as error:
                obstacle = error
        raise obstacle

    def _terms(self, checks: bool, transport: str) -> bytes:
        network.require(self._policy.transport, transport, self._memory.device.type)
        return _TERMS.encode(_Terms(transport, checks))

    def _jobs(self, pairing: Pairing, kind: CopyKind) -> Jobs:
        jobs = Jobs(pairing.spec, pairing.pieces, kind.source, kind.destination, self._memory.device, kind.checks)
        self._copier.prepare(jobs)
        return jobs
