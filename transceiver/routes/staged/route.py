"""The staged route's handshake: which link reads the sender's buffer, and whether the bytes have a checksum."""

from collections.abc import Sequence

from transceiver.copy.jobs import Jobs
from transceiver.errors import Unreachable
from transceiver.links.interface import Link, Linker
from transceiver.memory.buffer import Account
from transceiver.memory.lease import LeaseTable
from transceiver.routes.interface import CopyKind, Inlet, Outlet, Pairing, Peer, Reader
from transceiver.routes.staged.inlet import StagedInlet
from transceiver.routes.staged.messages import INVITATION, TERMS, Invitation
from transceiver.routes.staged.outlet import StagedOutlet
from transceiver.routes.staged.staging import Staging


class StagedRoute:
    name = "ucx"

    def __init__(self, staging: Staging, leases: LeaseTable, linkers: Sequence[Linker]) -> None:
        """The `linkers` are tried in order."""
        self._staging = staging
        self._leases = leases
        self._linkers = linkers

    def invitation(self) -> bytes:
        cards = {linker.name: linker.card for linker in self._linkers}
        return INVITATION.encode(
            Invitation(self._staging.buffer.size, cards, self._staging.checksum, self._leases.handle)
        )

    def inlet(self, pairing: Pairing, invitation: bytes, sender: Peer) -> Inlet:
        staging, theirs = self._staging, INVITATION.decode(invitation)
        link = self._link(theirs)
        # Only a mapping proves that the bytes stay on this host.
        wishes = {staging.checksum, theirs.checksum}
        checks = True in wishes or (None in wishes and not link.mapped_address)
        jobs = self._jobs(pairing, CopyKind(None, staging.memory.placement, checks))
        return StagedInlet(staging, jobs, Account(staging.buffer, pairing.fellows), sender, link, theirs)

    def outlet(self, pairing: Pairing, terms: bytes, receiver: Reader) -> Outlet:
        staging, agreed = self._staging, TERMS.decode(terms)
        staging.check_transport(agreed.transport[:20])
        jobs = self._jobs(pairing, CopyKind(staging.memory.placement, None, agreed.checksum))
        return StagedOutlet(staging, jobs, Account(staging.buffer, pairing.fellows), receiver)

    def copies(self, sending: bool) -> list[CopyKind]:
        own = self._staging.memory.placement
        return [CopyKind(own, None, checks) if sending else CopyKind(None, own, checks) for checks in (False, True)]

    def _link(self, invitation: Invitation) -> Link:
        obstacle = Unreachable("the two ranks have no kind of link in common")
        for linker in self._linkers:
            try:
                if linker.name in invitation.cards:
                    return linker.open(invitation.cards[linker.name], invitation.buffer_bytes)
            except Unreachable as error:
                obstacle = error
        raise obstacle

    def _jobs(self, pairing: Pairing, kind: CopyKind) -> Jobs:
        jobs = Jobs(
            pairing.spec, pairing.pieces, kind.source, kind.destination, self._staging.memory.device, kind.checks
        )
        self._staging.copier.prepare(jobs)
        return jobs
