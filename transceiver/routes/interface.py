"""What a route is: a part of the handshake, an outlet at the sender, and an inlet at the receiver."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple, Protocol

from transceiver.control.messages import Offer, Ready
from transceiver.copy.jobs import Copy
from transceiver.errors import ProtocolError, TransferError
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.layout import Shard
from transceiver.layouts.mark import Mark
from transceiver.layouts.plan import Piece
from transceiver.memory.placement import Placement
from transceiver.memory.tables import FlatTables


class Pairing(NamedTuple):
    """What one sending rank has for one receiving rank. `spec` is the part of the cache that travels."""

    spec: CacheSpec
    pieces: tuple[Piece, ...]
    source: Shard
    fellows: int
    """How many ranks of the peer's worker this rank is paired with. They are likely to stall together."""


class CopyKind(NamedTuple):
    """A kind of copy that needs a kernel of its own. A side that is None is the transfer buffer."""

    source: Placement | None
    destination: Placement | None
    checks: bool


class Peer(Protocol):
    """The rank at the other end of an inlet or an outlet."""

    def send(self, message: object) -> None: ...

    def drop(self, error: TransferError) -> None:
        """Give this peer up, with its transfers and no others."""


class OfferView(Protocol):
    """An offer, as an outlet sees it."""

    key: str
    id: bytes | None
    tokens: int
    tables: FlatTables
    mark: Mark
    whole: Mark

    @property
    def done(self) -> bool: ...

    def touch(self) -> None:
        """Note that the transfer has made progress."""

    def fail(self, error: TransferError) -> None: ...


class Reader(Peer, Protocol):
    """A receiving rank, as an offer and an outlet see it."""

    def update(self, offer: OfferView) -> None:
        """An offer that this rank has been sent has released more, or has ended."""

    def offer(self, key: str, id: bytes) -> OfferView | None:
        """The live offer that this rank has been sent under that key and id."""


class IncomingView(Protocol):
    """An incoming transfer, as an inlet sees it."""

    key: str
    tokens: int
    tables: FlatTables

    def write(self, copy: Copy, done: Callable[[bool], None]) -> None:
        """Copy into the pool, whose blocks stay claimed meanwhile. `done` learns whether the bytes are still wanted."""

    def progress(self) -> None:
        """One of its inflows has changed."""

    def fail(self, error: TransferError) -> None: ...


class Inflow:
    """One sending rank's part of one incoming transfer. This base is all that a part with no bytes needs."""

    def __init__(self, incoming: IncomingView, offer: Offer) -> None:
        self.incoming = incoming
        self.offer = offer
        self.ready = Mark()
        """How much the sender has released."""
        self.note: bytes | None = None
        """Set once the sender has sealed its offer."""
        self.due = 0
        """The bytes that this rank lacks of what the sender has released."""
        self.landed = 0
        self.vouched = False
        """Whether the bytes that have landed are proven to be the offered ones."""

    @property
    def complete(self) -> bool:
        return self.note is not None and self.landed == self.due and (self.vouched or not self.due)

    def hear(self, ready: Ready) -> None:
        """The offer has come, or the sender has released more."""
        self.ready = self.ready.join(ready.mark)
        if ready.note is not None:
            self.note = ready.note

    def start(self, have: int) -> None:
        """The receiver has reserved its blocks, and lacks all but the KV of the first `have` tokens."""

    def stop(self) -> None:
        """The transfer needs no more bytes."""


class Inlet(ABC):
    """The receiving end of a route from one sending rank."""

    transport = ""
    """What carries its bytes. It is known once the inlet is open."""

    @abstractmethod
    def open(self, opened: Callable[[bytes], None]) -> None:
        """Finish opening, under the lock, and call `opened` with the terms for the sender's end."""

    @abstractmethod
    def inflow(self, incoming: IncomingView, offer: Offer) -> Inflow: ...

    def handle(self, message: object) -> None:
        """Take one of the route's own messages."""
        raise ProtocolError(f"a sender sent an unexpected {type(message).__name__}")

    def tick(self) -> None:  # noqa: B027
        """Check the deadlines."""

    @abstractmethod
    def close(self) -> None: ...


class Outlet:
    """The sending end of a route to one receiving rank. This base is all that a sender needs if it is only read."""

    def handle(self, message: object) -> None:
        """Take one of the route's own messages."""
        raise ProtocolError(f"a receiver sent an unexpected {type(message).__name__}")

    def update(self, offer: OfferView) -> None:
        """The offer has released more, or has ended."""

    def tick(self) -> None:
        """Check the deadlines."""

    def close(self) -> None:
        """Give back all that the receiver holds."""


class Route(Protocol):
    """A rank has one of these for each route that it allows. Making an end may be slow, and needs no lock."""

    name: str

    def invitation(self) -> bytes:
        """What a receiver needs to open this route to this rank."""

    def inlet(self, pairing: Pairing, invitation: bytes, sender: Peer) -> Inlet:
        """Raises `Unreachable` if this route cannot join the two ranks."""

    def outlet(self, pairing: Pairing, terms: bytes, receiver: Reader) -> Outlet: ...

    def copies(self, sending: bool) -> list[CopyKind]:
        """The kinds of copy that this rank's outlets make, or else its inlets."""
