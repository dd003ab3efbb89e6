"""The transfer buffer: one allocation, lent out a slot at a time."""

import mmap
from collections import deque
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import torch

from transceiver.copy.jobs import ALIGN
from transceiver.errors import SetupError

DEFAULT_BYTES = {"cpu": 16 << 20, "cuda": 256 << 20}
# Host chunks stay in the processor's cache between their copies. GPU chunks are large, as each costs a launch.
CHUNK_BYTES = {"cpu": 4 << 20, "cuda": 128 << 20}
MIN_BYTES = 4 * ALIGN
MAX_SLOTS = 256
_SCRAP_BYTES = 1 << 20


class Slot:
    """A part of the buffer, owned by one chunk until `release`."""

    def __init__(self, buffer: "TransferBuffer", address: int, size: int, units: int) -> None:
        self._buffer, self._units = buffer, units
        self.address, self.size = address, size

    def release(self) -> None:
        units, self._units = self._units, 0
        self._buffer._give_back(units)


class TransferBuffer:
    """Slots go to waiters strictly in turn. A transfer asks for one at a time, so concurrent transfers alternate.

    No slot takes more than a third of the buffer, so chunks are packed and unpacked while others are on the wire.
    """

    def __init__(self, device: torch.device, cap: int | None = None) -> None:
        cap = DEFAULT_BYTES[device.type] if cap is None else cap
        if cap < MIN_BYTES:
            raise SetupError(f"a transfer buffer of {cap} bytes is too small; give it at least {MIN_BYTES}")
        self._unit = -(-cap // (MAX_SLOTS * ALIGN)) * ALIGN
        self._units = cap // self._unit
        self.chunk_bytes = min(self._units // 3 * self._unit, CHUNK_BYTES[device.type])
        self.data = _allocate(self._units * self._unit, device)
        self.address = self.data.data_ptr()
        self._scrap = _allocate(min(self.chunk_bytes, _SCRAP_BYTES), device)
        self._lent = 0
        """A bit for each unit."""
        self.peak_bytes = 0
        self._waiting: deque[tuple[int, Callable[[Slot], None]]] = deque()
        self._granting = False

    @property
    def used_bytes(self) -> int:
        return self._lent.bit_count() * self._unit

    def request(self, size: int, granted: Callable[[Slot], None]) -> None:
        """The slot has that size, or `chunk_bytes` if that is less."""
        self._waiting.append((max(1, min(size, self.chunk_bytes)), granted))
        self._grant()

    def scrap(self, size: int) -> Slot:
        """Zeros to warm a link with, which lie outside the buffer.

        UCX never closes the first mapping that it makes of a peer's GPU, so that should be of a small allocation.
        """
        return Slot(self, self._scrap.data_ptr(), min(size, self._scrap.nbytes), 0)

    def _give_back(self, units: int) -> None:
        self._lent &= ~units
        self._grant()

    def _grant(self) -> None:
        # A waiter may request or release again; this loop serves that, so the stack stays flat.
        if self._granting:
            return
        self._granting = True
        try:
            while self._waiting and (slot := self._take(self._waiting[0][0])):
                self._waiting.popleft()[1](slot)
        finally:
            self._granting = False

    def _take(self, size: int) -> Slot | None:
        """The first run of free units that is long enough."""
        count, first = -(-size // self._unit), 0
        while first + count <= self._units:
            units = (1 << count) - 1 << first
            if not units & self._lent:
                self._lent |= units
                self.peak_bytes = max(self.peak_bytes, self.used_bytes)
                return Slot(self, self.address + first * self._unit, size, units)
            first = (units & self._lent).bit_length()
        return None


def _allocate(size: int, device: torch.device) -> torch.Tensor:
    if device.type == "cuda":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    # Between processes UCX copies through the kernel, which pins each page first. Huge pages make that cheap.
    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    # PyTorch would touch the pages on OpenMP's threads, and a forked child would wait for those for ever.
    np.frombuffer(memory, np.uint8).fill(0)
    return torch.frombuffer(memory, dtype=torch.uint8)
