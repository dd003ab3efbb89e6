"""The processes that start one worker's ranks between them: one, or those of `torchrun`."""

import os
import socket
from dataclasses import dataclass

from disagg.errors import DisaggError
from transceiver import Address, Layout

_VARIABLES = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")


@dataclass(frozen=True)
class Team:
    index: int = 0
    size: int = 1
    local_index: int = 0
    local_size: int = 1
    first_host: str = "127.0.0.1"
    """Where rank 0 runs."""

    @classmethod
    def from_environment(cls) -> "Team":
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ["WORLD_SIZE"] == "1":
            return cls()
        index, size, local_index, local_size = (int(os.environ[name]) for name in _VARIABLES)
        return cls(index, size, local_index, local_size, Address(os.environ["MASTER_ADDR"]).resolved().host)

    def ranks(self, layout: Layout) -> range:
        """Those that this process starts."""
        count, extra = divmod(layout.ranks, self.size)
        if extra:
            raise DisaggError(
                f"torchrun started {self.size} processes, and {layout} has {layout.ranks} ranks; "
                "make --nnodes times --nproc-per-node divide the ranks"
            )
        return range(self.index * count, (self.index + 1) * count)

    def address(self, listen: str) -> str:
        """The address at which the team's other hosts reach this one."""
        if self.local_size == self.size or Address(self.first_host).is_loopback:
            return "127.0.0.1"
        if Address(listen).is_loopback:
            raise DisaggError("this worker spans hosts but listens on loopback; give --listen this host's address")
        if not Address(listen).is_wildcard:
            return listen
        with socket.socket(socket.AF_INET6 if ":" in self.first_host else socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((self.first_host, 9))  # This only looks the route up.
            return probe.getsockname()[0]
