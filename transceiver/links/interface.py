"""What the staged route asks of a link."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Protocol

from transceiver.memory.buffer import Slot

Done = Callable[[Exception | None], None]


class Link(ABC):
    """A receiver's way to one sender's transfer buffer. It only reads."""

    transport = ""
    """What carries the bytes. A link that is not mapped knows it once its first read has ended."""
    mapped_address = 0
    """The address at which this rank's kernels can read the sender's buffer in place, if there is one."""

    def read(self, offset: int, slot: Slot, done: Done) -> None:
        """Fill the slot from that offset of the sender's buffer. Only a link that is not mapped is asked to.

        `done` is called later, under the rank's lock, once nothing can write to the slot any more.
        """
        raise NotImplementedError

    @abstractmethod
    def close(self) -> None:
        """Reads that are under way end, with or without an error. No kernel may be reading its mapping.

        This may be slow, and needs no lock.
        """


class Linker(Protocol):
    """Opens a rank's links of one kind, and lets other ranks open theirs to it."""

    name: str
    card: bytes
    """What a peer needs to open a link to this rank's buffer."""

    def open(self, card: bytes, size: int) -> Link:
        """Open a link to a buffer of that size, or raise `Unreachable`. This may be slow, and needs no lock."""

    def close(self) -> None:
        """Call it once the loop has stopped."""
