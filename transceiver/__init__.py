"""Moves a request's cache between two layouts. It knows no model. `docs/library.md` describes the names below.

Each folder imports only from those before it, so read them in this order: `runtime` (the loop), `layouts` (what is
held, by whom, and who sends it), `memory` (where it lies), `copy` (the kernels), `control` (the messages), `links`
(what moves bytes), `routes` (how a cache uses a link), and last `sending` and `receiving`.
"""

import ast
from functools import cache
from importlib import import_module
from pathlib import Path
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
from transceiver.layouts.cache import DTYPES as CONVERTIBLE_DTYPES
from transceiver.layouts.cache import ITEM_BYTES, CacheSpec, Component, Group
from transceiver.layouts.layout import Layout, Shard
from transceiver.layouts.plan import Volume, plan

# Each of these loads when it is first used: PyTorch takes seconds, and describing or planning needs none of it.
if TYPE_CHECKING:
    from transceiver.control.address import Address
    from transceiver.control.codec import Codec
    from transceiver.control.messages import VERSION as PROTOCOL_VERSION
    from transceiver.control.messages import Flow
    from transceiver.control.secret import MAX_SECRETS, Secret, check_peer
    from transceiver.counters import Counters
    from transceiver.host import Network, preload
    from transceiver.links.network import interface as interface_of
    from transceiver.memory.buffer import DEFAULT_BYTES as DEFAULT_BUFFER_BYTES
    from transceiver.memory.buffer import MIN_BYTES as MIN_BUFFER_BYTES
    from transceiver.memory.memory import Memory
    from transceiver.memory.placement import ALIGN as ALIGN_BYTES
    from transceiver.memory.placement import Region, View
    from transceiver.memory.tables import Tables
    from transceiver.memory.tensors import register, zeros
    from transceiver.receiving.incoming import Incoming, Receipt
    from transceiver.receiving.receiver import Receiver
    from transceiver.sending.outgoing import Outgoing
    from transceiver.sending.sender import Sender
    from transceiver.settings import Route, Settings
    from transceiver.transfer import UsedKeys

__version__ = "0.1.0"
__all__ = [
    "ALIGN_BYTES", "CONVERTIBLE_DTYPES", "DEFAULT_BUFFER_BYTES", "ITEM_BYTES", "MAX_SECRETS", "MIN_BUFFER_BYTES",
    "PROTOCOL_VERSION", "Address", "CacheSpec", "Cancelled", "Codec", "Component", "Corrupted", "Counters", "Flow",
    "Group", "Incoming", "Incompatible", "Layout", "LeaseLost", "Memory", "Network", "Outgoing", "PeerLost", "Receipt",
    "Receiver", "Region", "Route", "Secret", "Sender", "Settings", "SetupError", "Shard", "Tables", "TimedOut",
    "TransceiverError", "TransferError", "UsedKeys", "View", "Volume", "check_peer", "interface_of", "plan", "preload",
    "register", "zeros",
]  # fmt: skip


@cache
def _origins() -> dict[str, tuple[str, str]]:
    """Each imported name's module and its name there, read from this file, so that mypy has checked them."""
    source = ast.parse(Path(__file__).read_bytes())
    imports = [node for node in ast.walk(source) if isinstance(node, ast.ImportFrom)]
    return {alias.asname or alias.name: (str(node.module), alias.name) for node in imports for alias in node.names}


if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'transceiver' has no attribute {name!r}")
        module, original = _origins()[name]
        return getattr(import_module(module), original)
