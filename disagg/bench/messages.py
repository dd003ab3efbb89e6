"""What the benchmark and its processes say to each other."""

from dataclasses import dataclass

from disagg.engine.messages import Crashed
from transceiver import Codec


@dataclass(frozen=True)
class Card:
    """How to reach a rank. NIXL's readers also need the addresses in its pool."""

    address: str = ""
    metadata: bytes = b""
    base: int = 0
    device: int = 0
    tables: tuple[tuple[bytes, ...], ...] = ()


@dataclass(frozen=True)
class Open:
    leader: str | None


@dataclass(frozen=True)
class Meet:
    senders: tuple[Card, ...]


@dataclass(frozen=True)
class Arm:
    round: int
    method: str
    wait: str


@dataclass(frozen=True)
class Go:
    at: float


@dataclass(frozen=True)
class Check:
    pass


@dataclass(frozen=True)
class Timed:
    start: float
    end: float


@dataclass(frozen=True)
class Checked:
    intact: bool
    growth_bytes: int
    buffer_bytes: int
    transport: str
    """From the receipt, so only our generation rank 0 has one."""


@dataclass(frozen=True)
class Done:
    pass


CODEC = Codec(1, Card | Open | Meet | Arm | Go | Check | Timed | Checked | Done | Crashed)
