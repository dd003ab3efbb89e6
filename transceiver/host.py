"""What a process can ask of this host before it has a rank."""

from collections.abc import Sequence
from dataclasses import dataclass

from transceiver.errors import SetupError
from transceiver.links import network
from transceiver.links.ucx import context as ucx
from transceiver.memory import claims, tables


def preload() -> None:
    """Load the libraries and compiled code that ranks need. It starts no thread and opens no GPU, so one may fork."""
    claims.load()
    tables.load()
    ucx.load()


@dataclass(frozen=True)
class Network:
    devices: Sequence[tuple[str, str]]
    """Each of UCX's transports, under UCX's name, with a device that has it."""
    rdma_ports: Sequence[str]
    error: str = ""
    """Why UCX cannot start, if it cannot."""

    @classmethod
    def look(cls) -> "Network":
        try:
            return cls(ucx.resources(), network.rdma_ports())
        except SetupError as error:
            return cls([], network.rdma_ports(), str(error))

    @property
    def transports(self) -> list[str]:
        """Our names for the transports that can carry host memory, slowest first."""
        return network.transports((name for name, _ in self.devices), "cpu")

    @staticmethod
    def remedy(transport: str) -> str:
        """What a user can do to get that transport."""
        return network.REMEDIES[transport]
