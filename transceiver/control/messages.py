"""Every control message. A transfer is named by the caller's `key` and by an `id` that the receiver's rank 0 mints."""

from dataclasses import dataclass

from transceiver import errors
from transceiver.control.codec import Codec
from transceiver.layouts.cache import CacheSpec
from transceiver.layouts.layout import Layout
from transceiver.layouts.mark import Mark
from transceiver.links.ucx.carrier import ReceivingEnd
from transceiver.memory.lease import Lease
from transceiver.memory.placement import Region
from transceiver.memory.sharing import Handle

VERSION = 5
MAX_MESSAGE_BYTES, MAX_MESSAGE_ITEMS = 16 << 20, 1 << 19
MAX_KEY_LENGTH, MAX_ID_BYTES, MAX_REASON_LENGTH = 256, 16, 2000
MAX_NOTE_BYTES = 1 << 20
MAX_TABLE_BYTES = MAX_MESSAGE_BYTES - 2 * MAX_NOTE_BYTES
"""An offer carries its tables, perhaps its note, and a few small fields."""

_ERRORS = {kind.__name__: kind for kind in errors.TransferError.__subclasses__()}


@dataclass(frozen=True)
class Failure:
    kind: str
    reason: str

    @classmethod
    def of(cls, error: errors.TransferError) -> "Failure":
        return cls(type(error).__name__, str(error)[:MAX_REASON_LENGTH])

    def error(self) -> errors.TransferError:
        return _ERRORS.get(self.kind, errors.TransferError)(self.reason[:MAX_REASON_LENGTH])


# The handshake, between a receiving rank and a sending rank.


@dataclass(frozen=True)
class Hello:
    spec: CacheSpec
    identity: dict[str, str]
    layout: Layout
    rank: int
    nonce: bytes = b""
    """New for each link. The `Welcome` repeats it, so one from a sender's earlier life matches nothing."""


@dataclass(frozen=True)
class Export:
    """What the direct route needs to read a sender's memory."""

    arenas: tuple[Handle, ...]
    regions: tuple[Region, ...]
    leases: Handle


@dataclass(frozen=True)
class Welcome:
    spec: CacheSpec
    layout: Layout
    rank: int
    addresses: tuple[str, ...]
    """Of all the sender's ranks; only rank 0 knows them."""
    export: Export | None
    unmappable: str
    """Why there is no export."""
    ucx: bytes
    """Its UCX worker's address, unless it is held to the direct route."""
    nonce: bytes = b""
    buffer: Handle | None = None
    """Its transfer buffer, if that can be mapped."""


@dataclass(frozen=True)
class Refused:
    """The link is over, with every transfer on it."""

    failure: Failure


@dataclass(frozen=True)
class OpenUcx:
    address: bytes
    first_tag: int
    chunk_bytes: int
    checksum: bool | None
    """The receiver's `Settings.checksum`."""
    end: ReceivingEnd


@dataclass(frozen=True)
class Warm:
    """Announces a UCX message with no meaning, which sets the connection up and shows what carries it."""


@dataclass(frozen=True)
class Opened:
    """The sender's answer to the `OpenUcx` with that first tag, once the warm-up message has arrived."""

    first_tag: int
    transport: str
    checksum: bool


@dataclass(frozen=True)
class Renew:
    """The receiver still wants these transfers, so their offers must not lapse."""

    ids: tuple[bytes, ...]


# One transfer, from the receiver.


@dataclass(frozen=True)
class Want:
    key: str
    id: bytes


@dataclass(frozen=True)
class Ask:
    """Send over UCX all but the KV of the first `have` tokens."""

    key: str
    id: bytes
    have: int


@dataclass(frozen=True)
class Close:
    """The receiving worker has committed, or has given up. Either way it reads no more."""

    key: str
    id: bytes
    failure: Failure | None


# One transfer, from the sender.


@dataclass(frozen=True)
class Ready:
    key: str
    id: bytes
    mark: Mark
    note: bytes | None
    """Set once the sender has sealed the offer."""
    tables: tuple[bytes, ...]
    """The entries that each of the sender's tables has gained, or nothing if none has gained any."""


@dataclass(frozen=True)
class Offer(Ready):
    tokens: int
    """The request's length, which is also the position at which its state is valid."""
    lease: Lease
    replica: int
    """The sender's ranks that hold the request. The others have no tables."""


@dataclass(frozen=True)
class Chunk:
    """The link's next UCX message, which has this tag, holds these bytes of the step that ends at `until`."""

    key: str
    id: bytes
    until: Mark
    start: int
    stop: int
    tag: int
    checksum: int


@dataclass(frozen=True)
class Sent:
    """Every chunk has left its slot, and the lease held throughout."""

    key: str
    id: bytes


@dataclass(frozen=True)
class Revoked:
    key: str
    id: bytes
    failure: Failure


# Among the ranks of one worker.


@dataclass(frozen=True)
class Join:
    facts: dict[str, str]
    layout: Layout
    rank: int
    address: str


@dataclass(frozen=True)
class Begin:
    key: str
    id: bytes


@dataclass(frozen=True)
class Flow:
    """What one rank sent to another."""

    source: int
    destination: int
    route: str
    transport: str
    kv_bytes: int
    state_bytes: int


@dataclass(frozen=True)
class Report:
    """A rank's own outcome. `seconds` is how long it had bytes on the move."""

    key: str
    id: bytes
    failure: Failure | None
    flows: tuple[Flow, ...] = ()
    seconds: float = 0.0
    replica: int = 0


@dataclass(frozen=True)
class Verdict:
    key: str
    id: bytes
    failure: Failure | None


Message = (
    (Hello | Welcome | Refused | OpenUcx | Warm | Opened | Renew)
    | (Want | Ask | Close | Ready | Offer | Chunk | Sent | Revoked)
    | (Join | Begin | Report | Verdict)
)
CODEC = Codec(VERSION, Message, MAX_MESSAGE_ITEMS)


def check_size(message: Message, contents: str) -> None:
    """A peer rejects a message that is over a limit without an answer, so its sender would wait for a deadline."""
    data = CODEC.encode(message)
    try:
        if len(data) > MAX_TABLE_BYTES:
            raise errors.ProtocolError(f"they take {len(data)} bytes, and the limit is {MAX_TABLE_BYTES}")
        CODEC.decode(data)
    except errors.ProtocolError as error:
        raise errors.SetupError(f"{contents} are too large for one message: {error}") from error
