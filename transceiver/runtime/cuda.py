"""The few CUDA driver calls that PyTorch does not expose."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

from transceiver.errors import TransceiverError


class CudaError(TransceiverError):
    pass


def check(status: int, action: str) -> None:
    if status:
        raise CudaError(f"{action} failed with {driver.CUresult(status).name}")


def call(function: Any, *arguments: Any) -> Any:
    """Call the driver, raise on an error, and return the one result or the list of them."""
    status, *results = function(*arguments)
    check(status, function.__name__)
    return results[0] if len(results) == 1 else results


class _Context:
    """Inside `with`, a device's primary context is current on the calling thread, whichever that is."""

    def __init__(self, device: torch.device) -> None:
        call(driver.cuInit, 0)
        self._handle = call(driver.cuDevicePrimaryCtxRetain, call(driver.cuDeviceGet, device.index))

    def __enter__(self) -> None:
        call(driver.cuCtxPushCurrent, self._handle)

    def __exit__(self, *_: object) -> None:
        call(driver.cuCtxPopCurrent)


@cache
def context(device: torch.device) -> AbstractContextManager[None]:
    return _Context(device) if device.type == "cuda" else nullcontext()


def synchronize(device: torch.device) -> None:
    """Wait for every stream of this process on a GPU, whoever made it."""
    if device.type == "cuda":
        with context(device):
            call(driver.cuCtxSynchronize)


def allocate(size: int, device: torch.device) -> int:
    """The address of new memory, which does not come from PyTorch's allocator."""
    torch.cuda.empty_cache()
    with context(device):
        return int(call(driver.cuMemAlloc, size))


def free(address: int, device: torch.device) -> None:
    with context(device):
        call(driver.cuMemFree, address)


def export(address: int, device: torch.device) -> tuple[bytes, int]:
    """The IPC handle of the allocation that holds an address, and the address's offset in it."""
    with context(device):
        base, _ = call(driver.cuMemGetAddressRange, address)
        return bytes(call(driver.cuIpcGetMemHandle, base).reserved), address - int(base)


def attach(handle: bytes, device: torch.device) -> tuple[int, int]:
    """Map another process's allocation; return its address and size."""
    wrapped = driver.CUipcMemHandle()
    wrapped.reserved = handle
    with context(device):
        address = call(driver.cuIpcOpenMemHandle, wrapped, driver.CUipcMem_flags.CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return int(address), call(driver.cuMemGetAddressRange, address)[1]


def detach(address: int, device: torch.device) -> None:
    with context(device):
        call(driver.cuIpcCloseMemHandle, address)
