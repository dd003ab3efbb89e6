"""What a rank has done, for an engine's metrics."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Counters:
    committed: int
    """Transfers that have ended with a commit."""
    failed: int
    """Transfers that have ended with an error."""
    open: int
    """Transfers that have not ended yet."""
    peers: int
    """Ranks of other workers that are connected to this one."""
    received_bytes: int
    """Bytes that committed transfers have brought to this rank. On a sender it stays 0."""
    rejected_messages: int
    """Control messages that were malformed, over a limit, or from a caller with a wrong key."""
    buffer_bytes: int
    """The size of the transfer buffer. A rank that is held to the direct route has none."""
    buffer_used_bytes: int
    buffer_peak_bytes: int
