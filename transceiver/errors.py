"""Every error that the transceiver raises on purpose. Each message is one line."""

import operator
from typing import Any


class TransceiverError(Exception):
    pass


class SetupError(TransceiverError, ValueError):
    """The caller's description, layout, memory or settings cannot work."""


class ProtocolError(TransceiverError):
    """A peer sent something that the protocol does not allow."""


class TransferError(TransceiverError):
    """A transfer ended without a commit. Its destination blocks hold nothing usable."""


class Incompatible(TransferError):
    """The two sides differ in protocol, model or cache, or share no route."""


class Cancelled(TransferError):
    pass


class TimedOut(TransferError):
    pass


class LeaseLost(TransferError):
    """The sender took its blocks back before the receiver had read them."""


class PeerLost(TransferError):
    """A rank that takes part is dead, frozen or out of reach."""


class Corrupted(TransferError):
    """The bytes that arrived do not have the sender's checksum."""


def integer(name: str, value: Any) -> int:
    """Engines hold their numbers in NumPy's and PyTorch's types too, and those cannot be sent."""
    try:
        return operator.index(value)
    except TypeError:
        raise SetupError(f"{name} is of type {type(value).__name__}; give a whole number") from None
