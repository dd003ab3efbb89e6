"""The messages that every route uses. A transfer has the caller's `key`, and an `id` from the receiver's rank 0."""

from dataclasses import dataclass

from transceiver import errors
from transceiver.control.codec import Codec
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.layout import Layout
from transceiver.layouts.mark import Mark
from transceiver.memory.lease import Lease

VERSION = 6
MAX_KEY_LENGTH, MAX_ID_BYTES, MAX_REASON_LENGTH = 256, 16, 2000
MAX_MESSAGE_BYTES, MAX_MESSAGE_ITEMS = 16 << 20, 1 << 19
MAX_NOTE_BYTES = 1 << 20
MAX_TABLE_BYTES = MAX_MESSAGE_BYTES - 2 * MAX_NOTE_BYTES
"""An offer carries its tables, perhaps its note, and a few small fields."""

_ERRORS = {kind.__name__: kind for kind in errors.TransferError.__subclasses__()}


@dataclass(slots=True)
class Failure:
    kind: str
    reason: str

    @classmethod
    def of(cls, error: errors.TransferError) -> "Failure":
        return cls(type(error).__name__, str(error)[:MAX_REASON_LENGTH])

    def error(self) -> errors.TransferError:
        return _ERRORS.get(self.kind, errors.TransferError)(self.reason[:MAX_REASON_LENGTH])


# The handshake, between a receiving rank and a sending rank.


@dataclass(slots=True)
class Hello:
    spec: CacheSpec
    identity: dict[str, str]
    layout: Layout
    rank: int
    nonce: bytes
    """New for each handshake. Its other messages repeat it, so one from a rank's earlier life matches nothing."""


@dataclass(slots=True)
class Welcome:
    nonce: bytes
    spec: CacheSpec
    layout: Layout
    rank: int
    addresses: tuple[str, ...]
    """The addresses of all the sender's ranks. Only rank 0 knows them."""
    invitations: dict[str, bytes]
    """For each route that the sender allows, what the receiver needs to open it."""


@dataclass(slots=True)
class Choose:
    """The receiver has opened its end of this route, on these terms."""

    nonce: bytes
    route: str
    terms: bytes


@dataclass(slots=True)
class Confirmed:
    """The sender has opened its end too."""

    nonce: bytes


@dataclass(slots=True)
class Refused:
    """The two ranks are done with each other, and so is every transfer between them."""

    failure: Failure


# Transfers, from the receiver.


@dataclass(slots=True)
class Want:
    key: str
    id: bytes


@dataclass(slots=True)
class Renew:
    """The receiver still wants these transfers, so their offers must not lapse."""

    ids: tuple[bytes, ...]


@dataclass(slots=True)
class Close:
    """The receiving worker has committed, or has given up. Either way it reads no more."""

    key: str
    id: bytes
    failure: Failure | None


# Transfers, from the sender.


@dataclass(slots=True)
class Ready:
    key: str
    id: bytes
    mark: Mark
    note: bytes | None
    """Set once the sender has sealed the offer."""
    tables: tuple[bytes, ...]
    """The entries that each of the sender's tables has gained, or nothing if none has gained any."""


@dataclass(slots=True)
class Offer(Ready):
    tokens: int
    """The request's length, which is also the position at which its state is valid."""
    lease: Lease
    replica: int
    """The sender's ranks that hold the request. The others have no tables."""


@dataclass(slots=True)
class Revoked:
    key: str
    id: bytes
    failure: Failure


# Among the ranks of one worker.


@dataclass(slots=True)
class Join:
    facts: dict[str, str]
    layout: Layout
    rank: int
    address: str


@dataclass(slots=True)
class Begin:
    key: str
    id: bytes
    timeout: float


@dataclass(frozen=True)
class Flow:
    """What one rank sent to another."""

    source: int
    destination: int
    route: str
    transport: str
    kv_bytes: int
    state_bytes: int


@dataclass(slots=True)
class Report:
    """A rank's own outcome. `seconds` is how long it had bytes on the move."""

    key: str
    id: bytes
    failure: Failure | None
    flows: tuple[Flow, ...] = ()
    seconds: float = 0.0
    replica: int = 0


@dataclass(slots=True)
class Verdict:
    key: str
    id: bytes
    failure: Failure | None


Message = (
    (Hello | Welcome | Choose | Confirmed | Refused)
    | (Want | Renew | Close | Ready | Offer | Revoked)
    | (Join | Begin | Report | Verdict)
)


def check_size(message: object, contents: str) -> None:
    """A peer rejects a message that is over a limit without an answer, so its sender would wait for a deadline."""
    codec = Codec(VERSION, type(message), MAX_MESSAGE_ITEMS)
    data = codec.encode(message)
    try:
        if len(data) > MAX_TABLE_BYTES:
            raise errors.ProtocolError(f"they take {len(data)} bytes, and the limit is {MAX_TABLE_BYTES}")
        codec.decode(data)
    except errors.ProtocolError as error:
        raise errors.SetupError(f"{contents} are too large for one message: {error}") from error
