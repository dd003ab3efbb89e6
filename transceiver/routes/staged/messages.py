"""The staged route's part of the handshake, and its own messages."""

from dataclasses import dataclass

from transceiver.control.codec import Codec
from transceiver.control.messages import VERSION
from transceiver.layouts.mark import Mark
from transceiver.memory.sharing import Handle


@dataclass(slots=True)
class Invitation:
    buffer_bytes: int
    cards: dict[str, bytes]
    """For each kind of link that can read the sender's buffer."""
    checksum: bool | None
    leases: Handle


@dataclass(slots=True)
class Terms:
    transport: str
    checksum: bool


INVITATION, TERMS = Codec(VERSION, Invitation), Codec(VERSION, Terms)


@dataclass(slots=True)
class Ask:
    """Pack all but the KV of the first `have` tokens."""

    key: str
    id: bytes
    have: int


@dataclass(slots=True)
class Chunk:
    """At `offset` in the sender's buffer lie bytes `start` to `stop` of the span that ends at `until`."""

    id: bytes
    serial: int
    offset: int
    until: Mark
    start: int
    stop: int


@dataclass(slots=True)
class Taken:
    """The receiver has read that chunk or does not want it, so its slot is free."""

    id: bytes
    serial: int


@dataclass(slots=True)
class Vouch:
    """Every chunk was packed while the lease held, and lay unchanged until it was taken."""

    id: bytes
    checksum: int


Message = Ask | Chunk | Taken | Vouch
