"""Moves a request's cache between two layouts. It knows no model. `docs/library.md` describes the names below.

Read it in this order: `cache` (what is held), `layout` (who holds it), `plan` (who sends it), `placement` (where it
lies), `copy` (the kernels), `buffer`, `routes`, and last `sender` and `receiver`.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from transceiver.errors import (
    Cancelled,
    Corrupted,
    Incompatible,
    LeaseLost,
    PeerLost,
    SetupError,
    TimedOut,
    TransceiverError,
    TransferError,
)
from transceiver.layouts.cache import CacheSpec, Component, Group
from transceiver.layouts.layout import Layout, Shard

if TYPE_CHECKING:
    from transceiver.control.secret import Secret
    from transceiver.memory.memory import Memory
    from transceiver.memory.tensors import register, zeros
    from transceiver.receiving.incoming import Incoming
    from transceiver.receiving.receiver import Receiver
    from transceiver.sending.outgoing import Outgoing
    from transceiver.sending.sender import Sender
    from transceiver.settings import Settings

__version__ = "0.1.0"
__all__ = [
    "CacheSpec", "Cancelled", "Component", "Corrupted", "Group", "Incoming", "Incompatible", "Layout", "LeaseLost",
    "Memory", "Outgoing", "PeerLost", "Receiver", "Secret", "Sender", "Settings", "SetupError", "Shard", "TimedOut",
    "TransceiverError", "TransferError", "register", "zeros",
]  # fmt: skip

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        """PyTorch takes seconds to load, and describing or planning needs none of it."""
        if name not in __all__:
            raise AttributeError(f"module 'transceiver' has no attribute {name!r}")
        folder = {"Incoming": "receiving", "Receiver": "receiving", "Outgoing": "sending", "Sender": "sending"}
        folder |= {"Memory": "memory", "Secret": "control"}
        module = "memory.tensors" if name.islower() else f"{folder.get(name, '')}.{name.lower()}".lstrip(".")
        return getattr(import_module(f"transceiver.{module}"), name)
