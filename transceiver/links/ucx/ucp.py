"""The calls of UCX's C library that UCXX cannot make for us.

Its Python layer has no `ucp_mem_map`, `ucp_ep_query` or `ucp_request_query`. It does have tagged messages, but a
request of its that never ends keeps the worker alive, and we must be able to destroy that.
"""

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_int8, c_int64, c_uint64
from functools import cache
from typing import Any

from transceiver.errors import SetupError
from transceiver.runtime.native import address_of
from transceiver.runtime.spin import Probe

_IN_PROGRESS = 1
# UCP reads only those fields of a structure that its first one, a mask, names.
_NO_OPTIONS = (c_uint64 * 16)()
_ALWAYS_A_REQUEST = (c_uint64 * 16)(1 << 16)
"""UCP_OP_ATTR_FLAG_NO_IMM_CMPL. A send that ended at once would leave nothing to ask for its protocol."""


@cache
def _function(name: str, result: Any, copies: bool = False) -> Any:
    """UCXX has loaded the library. Only calls that may copy give up the GIL, since it is slow to get back."""
    function = (ctypes.CDLL if copies else ctypes.PyDLL)("libucp.so.0", os.RTLD_NOLOAD)[name]
    function.restype = result
    return function


def _call(name: str, result: Any, *arguments: Any, copies: bool = False) -> Any:
    return _function(name, result, copies)(*(c_uint64(a) if isinstance(a, int) else a for a in arguments))


class Request:
    """A send or a receive. UCX returns a pointer, or else the status of one that has ended already."""

    def __init__(self, result: int) -> None:
        self._pointer, self._status = (result, _IN_PROGRESS) if result > 0 else (0, result)

    def ended(self) -> bool:
        if self._pointer:
            self._status = _call("ucp_request_check_status", c_int8, self._pointer)
        return self._status != _IN_PROGRESS

    def protocol(self) -> str:
        """How UCX carried a send that has ended, in the words of `UCX_PROTO_INFO`."""
        text = ctypes.create_string_buffer(1024)
        if self._pointer:
            _call("ucp_request_query", c_int8, self._pointer, (c_uint64 * 4)(0b11, ctypes.addressof(text), len(text)))
        return text.value.decode()

    def release(self) -> Exception | None:
        """Gives its error. One that has not ended may use its memory for as long as its worker lives."""
        if self._pointer:
            _call("ucp_request_free", None, self._pointer)
            self._pointer = 0
        if not self._status:
            return None
        return ConnectionError(_call("ucs_status_string", c_char_p, c_int(self._status)).decode())


def send(endpoint: int, address: int, size: int, tag: int) -> Request:
    return Request(_call("ucp_tag_send_nbx", c_int64, endpoint, address, size, tag, _ALWAYS_A_REQUEST, copies=True))


def receive(worker: int, address: int, size: int, message: c_uint64) -> Request:
    return Request(_call("ucp_tag_msg_recv_nbx", c_int64, worker, address, size, message, _NO_OPTIONS, copies=True))


def take_message(worker: int) -> tuple[int, int, c_uint64] | None:
    """The tag, the size and the handle of the next message that has arrived. It must be passed to `receive`.

    UCX reuses the addresses of messages, so a handle is an object that equals only itself.
    """
    facts = (c_uint64 * 2)()
    message = _call("ucp_tag_probe_nb", c_uint64, worker, 0, 0, 1, facts)
    return (facts[0], facts[1], c_uint64(message)) if message else None


def progress(worker: int) -> Probe:
    return Probe(address_of(_function("ucp_worker_progress", c_int)), 0, worker)


def lanes(endpoint: int) -> tuple[str, ...]:
    """The transports that UCX chose for an endpoint."""
    names = (c_char_p * 2 * 64)()
    # ucp_ep_attr_t, in words: the mask, a name (4), two socket addresses (32), and the entries, their count and size.
    attributes = (c_uint64 * 41)(1 << 3, *[0] * 36, ctypes.addressof(names), len(names), ctypes.sizeof(names[0]))
    if _call("ucp_ep_query", c_int8, endpoint, attributes):
        return ()
    return tuple((transport or b"").decode() for transport, _ in names[: attributes[38]])


class Registration:
    """Holds memory in UCX's registration cache."""

    def __init__(self, context: int, address: int, size: int) -> None:
        self._context, self._handle = context, c_uint64()
        if _call("ucp_mem_map", c_int8, context, (c_uint64 * 3)(0b11, address, size), byref(self._handle)):
            raise SetupError("UCX cannot register the transfer buffer; raise `ulimit -l` or use a smaller buffer")

    def release(self) -> None:
        _call("ucp_mem_unmap", c_int8, self._context, self._handle)
