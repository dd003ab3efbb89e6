"""Every error that the transceiver raises on purpose. Each message is one line."""

import operator
from collections.abc import Iterable
from typing import Any


class TransceiverError(Exception):
    """The base of all the errors below."""


class SetupError(TransceiverError, ValueError):
    """The caller's description, layout, memory or settings cannot work."""


class ProtocolError(TransceiverError):
    """A peer sent something that the protocol does not allow."""


class Unreachable(TransceiverError):
    """A route or a link cannot reach the peer's memory, so the next one is tried."""


class TransferError(TransceiverError):
    """A transfer ended without a commit. Its destination blocks hold nothing usable."""


class Incompatible(TransferError):
    """The two sides differ in protocol, model or cache, or share no route."""


class Cancelled(TransferError):
    """One of the two sides gave the transfer up."""


class TimedOut(TransferError):
    """The transfer made no progress for as long as its timeout allows."""


class LeaseLost(TransferError):
    """The sender took its blocks back before the receiver had read them."""


class PeerLost(TransferError):
    """A rank that takes part is dead, frozen or out of reach."""


class Corrupted(TransferError):
    """The bytes that arrived do not have the sender's checksum."""


def integer(name: str, value: Any) -> int:
    """The value as a plain int. Engines also hold numbers in NumPy's and PyTorch's types, which cannot be sent."""
    if type(value) is int:
        return value
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise _wrong_type(name, value, "a whole number")


def require_type(name: str, value: Any, kind: Any, remedy: str) -> Any:
    if not isinstance(value, kind):
        raise _wrong_type(name, value, remedy)
    return value


def items(name: str, value: Any, remedy: str) -> tuple[Any, ...]:
    """The value's items as a tuple. Text is refused, since its letters are never what the caller means."""
    if isinstance(value, str | bytes) or not isinstance(value, Iterable):
        raise _wrong_type(name, value, remedy)
    return tuple(value)


def _wrong_type(name: str, value: Any, remedy: str) -> SetupError:
    """The message leaves out the value, which may be a secret."""
    return SetupError(f"{name} is of type {type(value).__name__}; give {remedy}")
