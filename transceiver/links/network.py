"""This host's interfaces, and UCX's transports under the four names that we report."""

import ipaddress
from collections.abc import Iterable
from pathlib import Path

import psutil

from transceiver.control.address import is_loopback
from transceiver.errors import Incompatible, SetupError

TRANSPORTS = ("tcp", "rdma", "shm", "cuda_ipc")
# Slowest first. Between two GPUs, shared memory means two more copies through the host.
_BY_SPEED = {"cpu": ("tcp", "rdma", "shm"), "cuda": ("tcp", "shm", "rdma", "cuda_ipc")}
WITHIN_HOST = {"cpu": "shm", "cuda": "cuda_ipc"}
_UCX_NAMES = {
    "tcp": ("tcp",),
    "rdma": ("rc_", "dc_", "ud_", "srd"),
    "shm": ("sysv", "posix", "cma", "xpmem", "knem", "self"),
    "cuda_ipc": ("cuda_ipc",),
}
REMEDIES = {
    "tcp": "add tcp to UCX_TLS",
    "rdma": "the UCX from PyPI has no verbs, so install one that has and set RAPIDS_LIBUCX_PREFER_SYSTEM_LIBRARY=true; "
    "give the process /dev/infiniband, and check UCX_TLS and UCX_NET_DEVICES",
    "shm": "put both ranks on one host and in one PID namespace, with sm in UCX_TLS",
    "cuda_ipc": "put both ranks on one host's GPUs, with cuda_ipc in UCX_TLS; some drivers also need one PID namespace",
}


def interface(host: str) -> str:
    """The one that has this address."""
    if is_loopback(host):
        return "lo"
    for name, addresses in psutil.net_if_addrs().items():
        if str(ipaddress.ip_address(host)) in (address.address for address in addresses):
            return name
    raise SetupError(f"no interface of this host has the address {host}; listen on one that it has")


def rdma_ports() -> list[str]:
    return sorted(f"{port.parts[-3]}:{port.name}" for port in Path("/sys/class/infiniband").glob("*/ports/*"))


def kind(ucx_name: str) -> str:
    """Our name for one of UCX's transports."""
    return next((ours for ours, prefixes in _UCX_NAMES.items() if ucx_name.startswith(prefixes)), "other")


def transports(ucx_names: Iterable[str], device: str) -> list[str]:
    """Our names for these UCX transports, slowest first."""
    kinds = set(map(kind, ucx_names))
    return [each for each in _BY_SPEED[device] if each in kinds]


def slowest(ucx_names: Iterable[str], device: str) -> str:
    """Our name for a link whose bytes take these UCX transports."""
    return next(iter(transports(ucx_names, device)), "other")


def require(required: str | None, transport: str, device: str) -> None:
    if required and transport not in _BY_SPEED[device][_BY_SPEED[device].index(required) :]:
        raise Incompatible(f"the link to the peer uses {transport}, and {required} is required; {REMEDIES[required]}")
