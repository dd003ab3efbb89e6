"""The transfer buffer: one allocation that is lent out in slots, of which no peer can hold all."""

from collections import deque
from collections.abc import Callable

import torch

from transceiver.errors import SetupError
from transceiver.memory import sharing
from transceiver.memory.placement import ALIGN

DEFAULT_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}
# A host chunk is large enough to pay for its messages, and small enough to stay in the processor's cache between its
# copies. GPU chunks are larger, as each costs a launch.
CHUNK_BYTES = {"cpu": 8 << 20, "cuda": 128 << 20}
MIN_BYTES = 4 * ALIGN
MAX_SLOTS = 1024


class Slot:
    """A part of the buffer, which one chunk owns until `release`."""

    def __init__(self, account: "Account", offset: int, size: int, units: int) -> None:
        self.offset = offset
        self.address = account.buffer.address + offset
        self.size = size
        self.units = units
        """A bit for each of the buffer's units that this slot holds."""
        self._account = account

    def release(self) -> None:
        self._account.buffer.take_back(self._account, self.units)
        self.units = 0


class Account:
    """What one peer holds of the buffer, and the requests that it has waiting."""

    def __init__(self, buffer: "TransferBuffer", fellows: int = 1) -> None:
        """`fellows` is how many peers are ranks of this peer's worker. Together they get the share of a single peer."""
        self.buffer = buffer
        self.fellows = fellows
        self.units = 0
        self.waiting: deque[tuple[int, Callable[[Slot], None]]] = deque()

    def request(self, size: int, granted: Callable[[Slot], None]) -> None:
        """Requests are served in order. A slot that is smaller than `size` has a multiple of `ALIGN` bytes."""
        self.waiting.append((size, granted))
        self.buffer.serve(self)

    def close(self) -> None:
        """Drop the waiting requests. Slots that have been granted stay lent until they are released."""
        self.waiting.clear()
        self.buffer.serve(self)


class TransferBuffer:
    """Peers take turns, and each is held to a share that leaves room for the others, however long it keeps its slots.

    The peers that are using the buffer divide seven eighths of it. The last eighth is for a peer that finds the rest
    taken, and even that peer gets only half of what is left.
    """

    def __init__(self, device: torch.device, cap: int | None = None) -> None:
        cap = DEFAULT_BYTES[device.type] if cap is None else cap
        if cap < MIN_BYTES:
            raise SetupError(f"a transfer buffer of {cap} bytes is too small; give it at least {MIN_BYTES}")
        self.device = device
        self._unit_bytes = -(-cap // (MAX_SLOTS * ALIGN)) * ALIGN
        self._unit_count = cap // self._unit_bytes
        self._chunk_units = max(1, CHUNK_BYTES[device.type] // self._unit_bytes)
        self.size = self._unit_count * self._unit_bytes
        self.memory = sharing.Allocation(self.size, device)
        self.address = self.memory.address
        self.peak_bytes = 0
        self._lent = 0
        """A bit for each unit."""
        self._accounts: dict[Account, None] = {}
        """Those that hold slots or wait for one, with the one that was served longest ago first."""
        self._serving = False

    @property
    def used_bytes(self) -> int:
        return self._lent.bit_count() * self._unit_bytes

    def take_back(self, account: Account, units: int) -> None:
        self._lent &= ~units
        account.units &= ~units
        self.serve(account)

    def serve(self, changed: Account) -> None:
        """Grant every request that can be granted, now that this account has changed."""
        if changed.units or changed.waiting:
            self._accounts.setdefault(changed)
        else:
            self._accounts.pop(changed, None)
        # A waiter may request or release again. This loop serves that too, so the stack stays flat.
        if self._serving:
            return
        self._serving = True
        try:
            while any(self._serve_one(account) for account in list(self._accounts) if account.waiting):
                pass
        finally:
            self._serving = False

    def _serve_one(self, account: Account) -> bool:
        size, granted = account.waiting[0]
        share, held = self._share(account), account.units.bit_count()
        # With two chunks in a share, one is copied while the other is on its way.
        count = min(-(-size // self._unit_bytes), self._chunk_units, max(1, share // 2))
        if held + count > share:
            return False
        first, count = self._free_run(count)
        if not count:
            return False
        units = ((1 << count) - 1) << first
        self._lent |= units
        self.peak_bytes = max(self.peak_bytes, self.used_bytes)
        account.units |= units
        account.waiting.popleft()
        self._accounts[account] = self._accounts.pop(account)
        granted(Slot(account, first * self._unit_bytes, min(size, count * self._unit_bytes), units))
        return True

    def _share(self, account: Account) -> int:
        """How many units this peer may hold now."""
        reserve = -(-self._unit_count // 8)
        left_by_others = self._unit_count - (self._lent & ~account.units).bit_count()
        fair = (self._unit_count - reserve) // max(len(self._accounts), account.fellows)
        return max(1, min(fair, max(left_by_others - reserve, left_by_others // (2 * account.fellows))))

    def _free_run(self, count: int) -> tuple[int, int]:
        """The start and length of the first run of that many free units, or else of the longest run."""
        runs = f"{self._lent:0{self._unit_count}b}"[::-1]
        if "0" * count not in runs:
            count = max(map(len, runs.split("1")))
        return runs.find("0" * count), count
