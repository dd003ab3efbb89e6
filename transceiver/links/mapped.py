"""The link within one host: the receiver maps the sender's transfer buffer, and unpacks straight out of it."""

from transceiver.control.codec import Codec
from transceiver.errors import Unreachable
from transceiver.links.interface import Link
from transceiver.memory import sharing
from transceiver.memory.buffer import TransferBuffer

_CODEC = Codec(1, sharing.Handle)


class MappedLink(Link):
    def __init__(self, mapping: sharing.Mapping) -> None:
        self.transport = mapping.transport
        self.mapped_address = mapping.address
        self._mapping = mapping

    def close(self) -> None:
        self._mapping.close()


class MappedLinker:
    name = "mapped"

    def __init__(self, buffer: TransferBuffer) -> None:
        """Raises `Unreachable` if the buffer cannot be shared."""
        self.card = _CODEC.encode(buffer.memory.export())
        self._device = buffer.device

    def open(self, card: bytes, size: int) -> Link:
        handle = _CODEC.decode(card)
        if handle.size != size:
            raise Unreachable("the sender's buffer does not have the size that it says")
        return MappedLink(sharing.attach(handle, self._device))

    def close(self) -> None:
        """Each link closes its own mapping."""
