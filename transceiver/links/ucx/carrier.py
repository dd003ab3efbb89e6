"""What carries a UCX link's bytes, and whether they need a checksum.

An endpoint's lanes are only what UCX may use. It gives a `cuda_ipc` lane to any peer on the same machine, learns later
whether that peer's memory will open, and sends small messages by another lane in any case. So a link is named after its
first message, for the protocol that UCX says that message took.
"""

import re
from dataclasses import dataclass

from transceiver.links import network


@dataclass(frozen=True)
class ReceivingEnd:
    """What the receiver knows of a link."""

    on_gpu: bool
    lanes: tuple[str, ...]
    """UCX's names for the transports of its endpoint."""
    maps_buffer: bool
    """It has opened the sender's transfer buffer itself, as UCX must to read it by `cuda_ipc`."""


def transport(protocol: str, lanes: tuple[str, ...], receiver: ReceivingEnd) -> str:
    """`protocol` is UCX's description of the sender's first message, and `lanes` are the sender's."""
    device = "cuda" if receiver.on_gpu else "cpu"
    offered = network.transports(lanes, device)
    used = network.transports(re.findall(r"(\w+)/\S", protocol), device) or offered
    if used[:1] == ["cuda_ipc"] and not _reads_by_ipc(protocol, offered, receiver):
        used = [kind for kind in offered if kind != "cuda_ipc"][-1:]
    return used[0] if used else "other"


def needs_checksum(transport: str, lanes: tuple[str, ...], receiver: ReceivingEnd) -> bool:
    """It does unless no lane at either end can leave the host, and only the receiver can write its buffer.

    Only shared memory proves that there is one host, since `cuda_ipc` can cross NVLink to another. A GPU that does not
    read the sender's buffer lets the sender write to its own, which a frozen sender may do after the slot is reused.
    """
    kinds = [{network.kind(lane) for lane in each} - {"cuda_ipc"} for each in (lanes, receiver.lanes)]
    return kinds != [{"shm"}, {"shm"}] or (receiver.on_gpu and transport != "cuda_ipc")


def _reads_by_ipc(protocol: str, offered: list[str], receiver: ReceivingEnd) -> bool:
    """A sender that must write instead does so only at some sizes, and sends its largest chunks by the next lane.

    Of a read, the sender knows only that one happened. RDMA is the only other lane that can read a GPU.
    """
    return "read from remote" in protocol and (receiver.maps_buffer or "rdma" not in offered)
