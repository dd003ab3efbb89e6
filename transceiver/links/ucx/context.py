"""Loads UCX, and opens it with the settings that our reads need."""

import os
import re
from typing import Any

from transceiver.control.address import is_loopback, is_wildcard
from transceiver.errors import SetupError
from transceiver.links import network

CAUSES = "UCX_TLS, UCX_NET_DEVICES and the port range"

# UCX reads these only when it loads, so they go into the environment. The user's own values win.
_AT_LOAD = {
    "UCX_MEMTYPE_CACHE": "n",  # UCXX sets it too late, which draws a warning.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
}
_REQUIRED = {
    # We send no messages. If UCX thinks that we may, endpoints that report errors lose most zero-copy transports.
    "RNDV_THRESH": "inf",
    # This keeps such endpoints off UCX's shared-memory queues. All peers share those, and one that dies can jam them.
    "MM_ERROR_HANDLING": "n",
    # Otherwise a peer whose port drops packets would block the loop.
    "TCP_CONN_NB": "y",
}
_PREFERRED = {"TCP_TX_SEG_SIZE": "1M", "TCP_RX_SEG_SIZE": "1M"}
_PREFERRED_ON_GPU = {
    # Otherwise GPUs without NVLink between them go through the host.
    "CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # Its cache would keep every dead sender's buffer allocated.
    "CUDA_IPC_CACHE": "n",
}


def load() -> None:
    """Load UCX's libraries, which takes a third of a second. A process may fork after this, and before a context."""
    for name, value in _AT_LOAD.items():
        os.environ.setdefault(name, value)
    import libucx

    libucx.load_library()


def ucxx() -> Any:
    load()
    from ucxx._lib import libucxx

    return libucxx


def options(host: str, ports: range | None, device: str) -> dict[str, str]:
    """The settings of a rank's own context. Where a setting is only preferred, the user's variable wins."""
    preferred = _PREFERRED | (_PREFERRED_ON_GPU if device == "cuda" else {})
    if not is_wildcard(host):
        # UCX's TCP transport listens on every interface unless it is told which.
        rdma_ports = [] if is_loopback(host) else network.rdma_ports()
        preferred["NET_DEVICES"] = ",".join([network.interface(host), *rdma_ports])
    if ":" in host:
        preferred["TCP_AF_PRIO"] = "inet6,inet"
    if ports:
        preferred["TCP_PORT_RANGE"] = f"{ports[0]}-{ports[-1]}"
    return {name: value for name, value in preferred.items() if f"UCX_{name}" not in os.environ} | _REQUIRED


def open_context(settings: dict[str, str]) -> Any:
    """It has no tagged messages, since asking for those and for wake-ups together rules out EFA."""
    api = ucxx()
    try:
        return api.UCXContext(settings, (api.Feature.RMA, api.Feature.WAKEUP))
    except api.UCXError as error:
        raise SetupError(f"UCX cannot start ({error}); check {CAUSES}") from error


def resources(context: Any = None) -> list[tuple[str, str]]:
    """The transports that UCX has here, each with its device. Asking opens no port."""
    found = re.findall(r"resource \d+ .* (\w+)/(\S+)", (context or open_context({})).info)
    return [(transport, device) for transport, device in found if transport != "self"]
