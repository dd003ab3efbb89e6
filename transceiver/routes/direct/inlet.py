"""The receiving end of the direct route: copy whatever the sender has released, and then check its lease."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from transceiver.control.messages import Offer, Ready
from transceiver.copy.copier import Copier
from transceiver.copy.jobs import Copy, Jobs, Span
from transceiver.errors import LeaseLost, SetupError, TransferError
from transceiver.layouts.mark import Mark
from transceiver.memory.lease import LeaseReader
from transceiver.memory.placement import Placement
from transceiver.memory.tables import TableRules
from transceiver.routes.interface import IncomingView, Inflow, Inlet
from transceiver.runtime.loop import Loop


class MappedPool(NamedTuple):
    """A sender's pool and leases as this rank has mapped them, and the jobs that copy out of that pool."""

    placement: Placement
    leases: LeaseReader
    jobs: Jobs
    unmap: Callable[[], None]


class DirectInlet(Inlet):
    def __init__(self, pool: MappedPool, transport: str, copier: Copier, loop: Loop) -> None:
        self.transport = transport
        self._pool = pool
        self._copier = copier
        self._loop = loop

    def open(self, opened: Callable[[bytes], None]) -> None:
        opened(b"")

    def inflow(self, incoming: IncomingView, offer: Offer) -> Inflow:
        return DirectInflow(incoming, offer, self._pool)

    def close(self) -> None:
        self._copier.after_copies(lambda _: self._loop.offload(self._pool.unmap))


class DirectInflow(Inflow):
    """It has one copy under way at most. All that the sender releases meanwhile goes into the next."""

    def __init__(self, incoming: IncomingView, offer: Offer, pool: MappedPool) -> None:
        super().__init__(incoming, offer)
        self._pool = pool
        self._rules = TableRules(pool.placement, offer.tokens)
        self._source = self._rules.empty()
        self._is_started = False
        self._taken = Mark()
        """How far this rank has the request, or is copying it."""
        self._next: Span | None = None
        """What lies between `_taken` and `ready`. It is worked out as the offer comes, so `receive` need not."""

    def hear(self, ready: Ready) -> None:
        # The kernel will trust the sender's tables, so they are checked as soon as they come.
        try:
            if ready.tables:
                more = [np.frombuffer(table, np.int32, len(table) // 4) for table in ready.tables]
                self._source = self._rules.extend(self._source, more)
            self._rules.check_covered(self._source, ready.mark)
        except SetupError as error:
            return self.incoming.fail(TransferError(f"the sender's offer is invalid: {error}"))
        super().hear(ready)
        self._next = self._pool.jobs.span(self.incoming.tokens, self._taken, self.ready)
        self._take()

    def start(self, have: int) -> None:
        if have:
            self._taken = Mark(have)
            self.ready = self.ready.join(self._taken)
            self._next = self._pool.jobs.span(self.incoming.tokens, self._taken, self.ready)
        self._is_started = True
        self._take()

    def _take(self) -> None:
        span = self._next
        if self._is_started and self.landed == self.due and span and span.stop:
            self._taken = span.until
            self._next = None
            self.due += span.stop
            self.incoming.write(Copy(self._pool.jobs, span, self._source, self.incoming.tables), self._copied)

    def _copied(self, wanted: bool) -> None:
        if not wanted:
            return
        self.landed = self.due
        self.vouched = self._pool.leases.holds(self.offer.lease)
        if not self.vouched:
            self.incoming.fail(LeaseLost(f"the sender took back the blocks of {self.incoming.key!r} during the copy"))
        else:
            self._take()
