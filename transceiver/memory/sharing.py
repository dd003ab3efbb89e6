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

from transceiver.errors import Unreachable
from transceiver.runtime import cuda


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
    handle = _memfds[tensor.data_ptr()] = HostHandle(os.getpid(), descriptor, name)
    weakref.finalize(mapped, _forget, tensor.data_ptr(), handle)
    return tensor


def _forget(address: int, handle: HostHandle) -> None:
    # The memory is unmapped before this is called, so another thread may have been given the same address.
    if _memfds.get(address) is handle:
        del _memfds[address]
    os.close(handle.descriptor)


def export(tensor: torch.Tensor) -> Handle:
    if tensor.is_cuda:
        return _export_gpu(tensor.data_ptr(), tensor.nbytes, tensor.device)
    base = tensor.untyped_storage().data_ptr()
    if base not in _memfds:
        raise Unreachable("the sender's memory does not come from transceiver.zeros")
    return Handle(_memfds[base], b"", tensor.data_ptr() - base, tensor.nbytes)


def _export_gpu(address: int, size: int, device: torch.device) -> Handle:
    try:
        return Handle(None, *cuda.export(address, device), size)
    except cuda.CudaError as error:
        raise Unreachable(f"the sender cannot export its GPU memory ({error})") from error


class Allocation:
    """Bytes that can be exported however PyTorch's allocator is set up. Its expandable segments cannot be."""

    def __init__(self, size: int, device: torch.device) -> None:
        self._size = size
        self._device = device
        self._tensor = allocate(size, device) if device.type == "cpu" else None
        self.address = cuda.allocate(size, device) if self._tensor is None else self._tensor.data_ptr()

    def export(self) -> Handle:
        return _export_gpu(self.address, self._size, self._device) if self._tensor is None else export(self._tensor)

    def close(self) -> None:
        if self._device.type == "cuda":
            cuda.free(self.address, self._device)
        self._tensor = None


class HostMapping:
    """A peer's memfd, read-only and with every page faulted in."""

    transport = "shm"

    def __init__(self, handle: Handle) -> None:
        if handle.host is None or not re.fullmatch("transceiver-[0-9a-f]{32}", handle.host.name):
            raise Unreachable("the sender's memory is not in shared host memory")
        path = f"/proc/{handle.host.pid}/fd/{handle.host.descriptor}"
        try:
            # On another host, or in another PID namespace, the path is some other file. The random name tells.
            if os.readlink(path) != f"/memfd:{handle.host.name} (deleted)":
                raise Unreachable("the sender is on another host or in another PID namespace")
            with open(path, "rb") as file:
                mapped = mmap.mmap(file.fileno(), 0, mmap.MAP_SHARED | mmap.MAP_POPULATE, mmap.PROT_READ)
        except OSError as error:
            raise Unreachable(f"cannot open the sender's memory ({error.strerror})") from error
        _check_bounds(handle, len(mapped))
        self.bytes = np.frombuffer(mapped, np.uint8, handle.size, handle.offset)
        self.address = self.bytes.ctypes.data

    def close(self) -> None:
        self.bytes = np.empty(0, np.uint8)


class GpuMapping:
    """A peer's GPU allocation. It stays allocated, even past its owner's death, until `close`."""

    transport = "cuda_ipc"

    def __init__(self, handle: Handle, device: torch.device) -> None:
        if not handle.gpu:
            raise Unreachable("the sender's memory is not on a GPU")
        try:
            base, size = cuda.attach(handle.gpu, device)
        except (cuda.CudaError, ValueError) as error:
            raise Unreachable(f"cannot open the sender's GPU memory ({error})") from error
        self._detach = weakref.finalize(self, cuda.detach, base, device)
        _check_bounds(handle, size)
        self.address = base + handle.offset

    def close(self) -> None:
        self._detach()


Mapping = HostMapping | GpuMapping


def attach(handle: Handle, device: torch.device) -> Mapping:
    """Map a peer's memory so that `device` can read it."""
    return GpuMapping(handle, device) if device.type == "cuda" else HostMapping(handle)


def _check_bounds(handle: Handle, size: int) -> None:
    if not 0 <= handle.offset < handle.offset + handle.size <= size:
        raise Unreachable("the sender's memory is smaller than it says")
