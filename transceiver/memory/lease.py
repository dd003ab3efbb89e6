"""A lease is the sender's promise that an offer's blocks are unchanged, kept as a word in shared memory.

The sender clears the word before it reuses the blocks. A receiver that reads the word after its copy, and finds it
still set, therefore knows that it copied the right bytes, with no round trip.
"""

import secrets
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from transceiver.errors import SetupError
from transceiver.memory import sharing

MAX_LEASES = 16384


@dataclass(frozen=True)
class Lease:
    word: int
    value: int


class LeaseTable:
    """The sender's words. No value is used twice, even by another start of the sender."""

    def __init__(self) -> None:
        self._memory = sharing.allocate(8 * MAX_LEASES, torch.device("cpu"))
        self._words = self._memory.numpy().view(np.int64)
        self._free = list(range(MAX_LEASES))
        self._values = count(1 + secrets.randbits(62))
        self.handle = sharing.export(self._memory)

    def grant(self) -> Lease:
        if not self._free:
            raise SetupError(f"{MAX_LEASES} offers are open; close some first")
        lease = Lease(self._free.pop(), next(self._values))
        self._words[lease.word] = lease.value
        return lease

    def revoke(self, lease: Lease) -> None:
        if self._words[lease.word] == lease.value:
            self._words[lease.word] = 0
            self._free.append(lease.word)


class LeaseReader:
    """A receiver's view of those words."""

    def __init__(self, handle: sharing.Handle) -> None:
        self._words = sharing.HostMapping(handle).bytes[: handle.size // 8 * 8].view(np.int64)

    def close(self) -> None:
        self._words = self._words[:0].copy()

    def holds(self, lease: Lease) -> bool:
        return 0 <= lease.word < len(self._words) and lease.value > 0 and self._words[lease.word] == lease.value
