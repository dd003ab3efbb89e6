"""Memory that another process on this host can map: a memfd on the CPU, an IPC handle on a GPU.

A memfd has no name in any file system. Only its owner's user can open it, through /proc, and the kernel frees it when
the last process that holds it is gone.
"""

import mmap
import os
import re
import secrets
import weakref
from dataclasses import dataclass

import numpy as np
import torch

from transceiver.errors import TransceiverError
from transceiver.runtime import cuda


class Unmappable(TransceiverError):
    pass


@dataclass(frozen=True)
class HostHandle:
    pid: int
    descriptor: int
    name: str


@dataclass(frozen=True)
class Handle:
    """`size` bytes at `offset` in a memfd (`host`) or in a GPU allocation (`gpu`)."""

    host: HostHandle | None
    gpu: bytes
    offset: int
    size: int


_memfds: dict[int, HostHandle] = {}


def allocate(size: int, device: torch.device) -> torch.Tensor:
    """Zeroed, resident bytes that `export` accepts."""
    if device.type == "cuda":
        return torch.zeros(size, dtype=torch.uint8, device=device)
    name = f"transceiver-{secrets.token_hex(16)}"
    descriptor = os.memfd_create(name)
    try:
        os.fchmod(descriptor, 0o600)
        os.ftruncate(descriptor, size)
        mapped = mmap.mmap(descriptor, size, mmap.MAP_SHARED | mmap.MAP_POPULATE)
    except OSError:
        os.close(descriptor)
        raise
    tensor = torch.frombuffer(mapped, dtype=torch.uint8)
    _memfds[tensor.data_ptr()] = HostHandle(os.getpid(), descriptor, name)
    weakref.finalize(mapped, _forget, tensor.data_ptr())
    return tensor


def _forget(address: int) -> None:
    os.close(_memfds.pop(address).descriptor)


def export(tensor: torch.Tensor) -> Handle:
    if tensor.is_cuda:
        try:
            return Handle(None, *cuda.export(tensor), tensor.nbytes)
        except cuda.CudaError as error:
            raise Unmappable(f"the sender cannot export its GPU memory ({error})") from error
    base = tensor.untyped_storage().data_ptr()
    if base not in _memfds:
        raise Unmappable("the sender's memory does not come from transceiver.zeros")
    return Handle(_memfds[base], b"", tensor.data_ptr() - base, tensor.nbytes)


class HostMapping:
    """A peer's memfd, read-only and with every page faulted in."""

    def __init__(self, handle: Handle) -> None:
        if handle.host is None or not re.fullmatch("transceiver-[0-9a-f]{32}", handle.host.name):
            raise Unmappable("the sender's memory is not in shared host memory")
        path = f"/proc/{handle.host.pid}/fd/{handle.host.descriptor}"
        try:
            # On another host, or in another PID namespace, the path is some other file. The random name tells.
            if os.readlink(path) != f"/memfd:{handle.host.name} (deleted)":
                raise Unmappable("the sender is on another host or in another PID namespace")
            with open(path, "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        except OSError as error:
            raise Unmappable(f"cannot open the sender's memory ({error.strerror})") from error
        _check_bounds(handle, len(mapped))
        self.bytes = np.frombuffer(mapped, np.uint8, handle.size, handle.offset)
        self.address = self.bytes.ctypes.data

    def close(self) -> None:
        self.bytes = np.empty(0, np.uint8)


class GpuMapping:
    """A peer's GPU allocation. It stays allocated, even past its owner's death, until `close`."""

    def __init__(self, handle: Handle, device: torch.device) -> None:
        if not handle.gpu:
            raise Unmappable("the sender's memory is not on a GPU")
        try:
            base, size = cuda.attach(handle.gpu, device)
        except (cuda.CudaError, ValueError) as error:
            raise Unmappable(f"cannot open the sender's GPU memory ({error})") from error
        self.close = weakref.finalize(self, cuda.detach, base, device)
        _check_bounds(handle, size)
        self.address = base + handle.offset


def attach(handle: Handle, device: torch.device) -> HostMapping | GpuMapping:
    """Map a peer's memory so that `device` can read it."""
    return GpuMapping(handle, device) if device.type == "cuda" else HostMapping(handle)


def _check_bounds(handle: Handle, size: int) -> None:
    if not 0 <= handle.offset < handle.offset + handle.size <= size:
        raise Unmappable("the sender's memory is smaller than it says")
