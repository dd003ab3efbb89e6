"""The direct route: map the sender's pool and reshard straight out of it, with no buffer and no message."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from transceiver.control.messages import Export, Ready
from transceiver.copy.jobs import Copy, Jobs, Span
from transceiver.copy.lane import Lane
from transceiver.errors import LeaseLost, SetupError, TransferError
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.layout import Shard
from transceiver.layouts.plan import Piece
from transceiver.memory import sharing
from transceiver.memory.lease import LeaseReader
from transceiver.memory.memory import Memory
from transceiver.memory.placement import Placement
from transceiver.routes.inflow import Inflow


class Direct:
    name = "direct"

    def __init__(
        self, export: Export, source: Shard, spec: CacheSpec, pieces: Sequence[Piece], memory: Memory, lane: Lane
    ) -> None:
        """Raises `Unmappable` where the two ranks cannot share memory."""
        self._lane = lane
        self.transport = "cuda_ipc" if memory.device.type == "cuda" else "shm"
        self._leases = LeaseReader(export.leases)
        self._mappings = [sharing.attach(handle, memory.device) for handle in export.arenas]
        addresses = tuple(mapping.address for mapping in self._mappings)
        self._source = Placement(source, export.regions, addresses, tuple(handle.size for handle in export.arenas))
        self.jobs = Jobs(spec, pieces, self._source, memory.placement, memory.device)
        lane.prepare(self.jobs)

    def accept(self, flow: Inflow, ready: Ready) -> None:
        """Check the sender's tables as soon as they come, since the kernel will trust them."""
        source, tokens = self._source, flow.offer.tokens
        try:
            if ready.tables:
                more = [np.frombuffer(table, np.int32, len(table) // 4) for table in ready.tables]
                flow.source = source.extend(flow.source, more, tokens)
            source.check_covered(flow.source, tokens, ready.mark)
        except SetupError as error:
            flow.landing.fail(TransferError(f"the sender's offer is invalid: {error}"))

    def ask(self, flow: Inflow) -> None:
        """The receiver pulls."""

    def advance(self, flow: Inflow) -> None:
        # `ready` only grows, so it includes all that has been taken.
        step = self.jobs.span(flow.landing.tokens, flow.taken.until, flow.ready)
        if step.stop and not flow.copying:
            flow.copying = True
            copy = Copy(self.jobs, step, flow.source, flow.landing.tables)
            flow.landing.write(copy, partial(self._copied, flow, step))

    def close(self) -> None:
        for close in (self._leases.close, *(mapping.close for mapping in self._mappings)):
            self._lane.after_copies(close)

    def _copied(self, flow: Inflow, step: Span, written: bool) -> None:
        flow.copying, flow.taken = False, step
        if not written:
            return
        flow.landed += step.stop
        flow.vouched = self._leases.holds(flow.offer.lease)
        if not flow.vouched:
            flow.landing.fail(LeaseLost(f"the sender took back the blocks of {flow.landing.key!r} during the copy"))
        elif flow.landed < flow.expected:
            self.advance(flow)
