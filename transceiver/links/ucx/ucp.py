"""One-sided reads through UCX's public C interface, since UCXX has them only in C++.

UCP reads only those fields of a structure that the mask in its first field names. So the structures here give just
their first fields, and stay valid as later versions add more.
"""

import ctypes
import os
import re
from ctypes import POINTER, byref, c_char_p, c_int, c_int8, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from functools import cache
from typing import Any

from transceiver.errors import SetupError

_IN_PROGRESS = 1
_ADDRESS_AND_LENGTH = 0b11
_MEMORY_HANDLE = 1 << 8
_ALWAYS_A_REQUEST = 1 << 16
"""A read that ended at once would leave nothing to ask for its transport."""


class _Range(ctypes.Structure):
    """The start of `ucp_mem_map_params_t` and of `ucp_mem_attr_t`. In `ucp_request_attr_t` the range is for text."""

    _fields_ = (("mask", c_uint64), ("address", c_void_p), ("length", c_size_t), ("unused", c_uint64 * 4))


class _ReadOptions(ctypes.Structure):
    """`ucp_request_param_t`."""

    _fields_ = (("mask", c_uint32), ("flags", c_uint32), ("unused", c_uint64 * 7), ("memory", c_void_p))


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "ucp_mem_map": (c_int8, c_void_p, POINTER(_Range), POINTER(c_void_p)),
    "ucp_mem_query": (c_int8, c_void_p, POINTER(_Range)),
    "ucp_mem_unmap": (c_int8, c_void_p, c_void_p),
    "ucp_rkey_pack": (c_int8, c_void_p, c_void_p, POINTER(c_void_p), POINTER(c_size_t)),
    "ucp_rkey_buffer_release": (None, c_void_p),
    "ucp_ep_rkey_unpack": (c_int8, c_void_p, c_char_p, POINTER(c_void_p)),
    "ucp_rkey_destroy": (None, c_void_p),
    "ucp_get_nbx": (c_ssize_t, c_void_p, c_void_p, c_size_t, c_uint64, c_void_p, POINTER(_ReadOptions)),
    "ucp_request_check_status": (c_int8, c_void_p),
    "ucp_request_query": (c_int8, c_void_p, POINTER(_Range)),
    "ucp_request_free": (None, c_void_p),
    "ucs_status_string": (c_char_p, c_int),
}
"""Each function's result, and then its parameters."""


@cache
def _library() -> ctypes.CDLL:
    """The copy that UCXX has loaded. These calls are short, so they keep the GIL, which is slow to get back."""
    library = ctypes.PyDLL("libucp.so.0", os.RTLD_NOLOAD)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype = result
        function.argtypes = parameters
    return library


def _error(status: int) -> ConnectionError | None:
    return ConnectionError(_library().ucs_status_string(status).decode()) if status else None


class Registration:
    """Memory that UCX can read into, and that a peer can read. RDMA checks its `key`, and TCP does not."""

    def __init__(self, context: int, address: int, size: int) -> None:
        ucp = _library()
        self.handle = c_void_p()
        self._context = context
        if ucp.ucp_mem_map(context, _Range(_ADDRESS_AND_LENGTH, address, size), byref(self.handle)):
            raise SetupError("UCX cannot register the transfer buffer; raise `ulimit -l` or use a smaller buffer")
        # If UCX gives the range back, it is the library that made the context, and reads our structures rightly.
        found, key, length = _Range(_ADDRESS_AND_LENGTH), c_void_p(), c_size_t()
        understood = not ucp.ucp_mem_query(self.handle, found) and found.address <= address <= found.address + size
        if not understood or found.length < size or ucp.ucp_rkey_pack(context, self.handle, byref(key), byref(length)):
            self.release()
            raise SetupError("this UCX does not register memory as UCX 1.x does; use the one that UCXX installs")
        self.key = ctypes.string_at(key, length.value)
        ucp.ucp_rkey_buffer_release(key)

    def release(self) -> None:
        _library().ucp_mem_unmap(self._context, self.handle)


class RemoteKey:
    """The right to read a peer's registered memory through one endpoint."""

    def __init__(self, endpoint: int, key: bytes) -> None:
        self.endpoint = endpoint
        self.handle = c_void_p()
        if error := _error(_library().ucp_ep_rkey_unpack(endpoint, key, byref(self.handle))):
            raise error

    def release(self) -> None:
        """Call it once every read that uses this key has ended."""
        _library().ucp_rkey_destroy(self.handle)


class Read:
    """It may write to its destination until it has `ended`, or until its worker is destroyed."""

    def __init__(self, key: RemoteKey, source: int, memory: Registration, destination: int, size: int) -> None:
        options = _ReadOptions(_MEMORY_HANDLE | _ALWAYS_A_REQUEST, memory=memory.handle)
        # The result is a request, or else the status of a read that has ended already.
        result = _library().ucp_get_nbx(key.endpoint, destination, size, source, key.handle, options)
        self._request = max(result, 0)
        self._status = _IN_PROGRESS if self._request else result

    def ended(self) -> bool:
        if self._request:
            self._status = _library().ucp_request_check_status(self._request)
        return self._status != _IN_PROGRESS

    def transports(self) -> list[str]:
        """UCX's names for what carried this read. It tells them only in words, as in `zero-copy cma/memory`."""
        text = ctypes.create_string_buffer(1024)
        if self._request and not self._status:
            _library().ucp_request_query(self._request, _Range(_ADDRESS_AND_LENGTH, ctypes.addressof(text), len(text)))
        return re.findall(r"(\w+)/\S", text.value.decode())

    def release(self) -> Exception | None:
        """Gives the read's error, if it has one."""
        if self._request:
            _library().ucp_request_free(self._request)
            self._request = 0
        return _error(self._status)
