"""What a route and the receiver's state machine share: one sending rank's part of one transfer."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from transceiver.control.messages import Flow, Offer, Ready
from transceiver.copy.jobs import Copy, Jobs, Span
from transceiver.errors import TransferError
from transceiver.layouts.mark import Mark
from transceiver.memory.placement import Tables


class Landing(Protocol):
    """The transfer, as a route sees it."""

    key: str
    tokens: int
    tables: Tables

    @property
    def failing(self) -> bool: ...

    def write(self, copy: Copy, done: Callable[[bool], None]) -> None:
        """Copy into the pool, which stays pinned meanwhile. `done` learns whether the bytes are there."""

    def update(self) -> None: ...

    def fail(self, error: TransferError) -> None: ...


@dataclass
class Inflow:
    landing: Landing
    offer: Offer
    source: Tables
    ready: Mark
    """How far the sender says that it is."""
    note: bytes | None
    taken: Span = field(default=Span(0, Mark(), Mark(), 0, 0))
    """The last step that the route has taken. If it comes in chunks, `start` says how far."""
    entry: Flow | None = None
    """Its line in the receipt, once the receiver has said what it lacks. Its bytes are those `expected`."""
    expected: int = 0
    landed: int = 0
    vouched: bool = False
    """The lease is known to have held for every byte."""
    copying: bool = False

    @property
    def complete(self) -> bool:
        return self.note is not None and self.landed == self.expected and (self.vouched or not self.expected)


class Route(Protocol):
    name: str
    transport: str
    jobs: Jobs

    def accept(self, flow: Inflow, ready: Ready) -> None:
        """The offer has come, or the sender has let more go. Either message may add to the sender's tables."""

    def advance(self, flow: Inflow) -> None:
        """The receiver has reserved its blocks, or the sender has let more go. A route that pulls takes what it can."""

    def ask(self, flow: Inflow) -> None:
        """The receiver has reserved its blocks, and lacks some bytes. A route that pushes tells the sender."""

    def close(self) -> None: ...
