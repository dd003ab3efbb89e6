"""What the staged route's two ends use of their rank."""

from collections.abc import Callable
from typing import NamedTuple

from transceiver.copy.copier import Copier
from transceiver.links import network
from transceiver.memory.buffer import TransferBuffer
from transceiver.memory.memory import Memory
from transceiver.runtime.loop import Loop


class Staging(NamedTuple):
    """The last four are the rank's settings of those names."""

    memory: Memory
    copier: Copier
    loop: Loop
    buffer: TransferBuffer
    checksum: bool | None
    transport: str | None
    timeout: float
    clock: Callable[[], float]

    def check_transport(self, transport: str) -> None:
        """Raises `Incompatible` if it is slower than the one that is required."""
        network.require(self.transport, transport, self.memory.device.type)
