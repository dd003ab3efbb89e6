"""The one module that uses UCXX. The rank's loop drives its worker, outside the lock, since sends and receives copy."""

import ctypes
import os
import re
from collections import deque
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch

from transceiver import cuda, network
from transceiver.buffer import Slot
from transceiver.copy.lane import Done
from transceiver.errors import SetupError
from transceiver.loop import Loop
from transceiver.native import address_of
from transceiver.spin import Probe
from transceiver.transfer import Settings

# UCX reads these when it loads. The user's own values win.
DEFAULTS = {
    "UCX_MEMTYPE_CACHE": "n",  # UCXX sets it too late, which draws a warning.
    "UCX_MM_ERROR_HANDLING": "y",  # Otherwise endpoints that report errors drop from shared memory to TCP.
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # Otherwise GPUs without NVLink between them go through the host.
    "UCX_WARN_UNUSED_ENV_VARS": "n",  # A host without a GPU has no use for the one above.
    "UCX_LOG_FILE": "stderr",
}


def set_defaults() -> None:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


class Arrival(NamedTuple):
    """A message that waits at its sender. The send ends only once it is passed to `receive`."""

    tag: int
    size: int
    probe: Any


class Endpoint:
    handle: Any = None
    transport = ""


class Ucx:
    """Sends from and receives into one registered buffer. Callbacks run under the rank's lock.

    No receive is posted before its message has arrived, so a peer that never sends pins nothing here. One that freezes
    in the middle of a message keeps that slot until its endpoint is closed.
    """

    def __init__(
        self, buffer: torch.Tensor, host: str, settings: Settings, loop: Loop, arrived: Callable[[Arrival], None]
    ) -> None:
        set_defaults()
        from ucxx._lib import arr, libucxx

        self._ucp = ucp = ctypes.CDLL("libucp.so.0", os.RTLD_NOLOAD)
        self._api, self._array, self._buffer = libucxx, arr.Array, buffer
        self._loop, self._serial, self._arrived = loop, loop.serial, arrived
        self._on_device = cuda.context(buffer.device)
        self._required, options = settings.transport, network.ucx_options(host, settings.ports)
        with self._on_device:
            try:
                self._context = libucxx.UCXContext(options, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
                self._worker = libucxx.UCXWorker(self._context)
            except libucxx.UCXError as error:
                causes = "UCX_TLS, UCX_NET_DEVICES and the port range"
                raise SetupError(f"UCX cannot start ({error}); check {causes}") from error
            found = network.transports((name for name, _ in resources(self._context)), buffer.device.type)
            if self._required and self._required not in found:
                raise SetupError(
                    f"{self._required} is required, and UCX has only {', '.join(found)} here; "
                    + network.REMEDIES[self._required]
                )
            if buffer.is_cuda and not self._context.cuda_support:
                raise SetupError(
                    "the pool is on a GPU but UCX has no CUDA transport; add cuda_copy,cuda_ipc to UCX_TLS"
                )
            self._registration = _Registration(ucp, self._context.handle, buffer)
            self._worker.init_blocking_progress_mode()
            self.address: bytes = self._worker.address.tobytes()
        self._nowhere = arr.Array(bytearray(1))
        self._commands: deque[Callable[[], None]] = deque()
        self._pending: list[tuple[Any, Done]] = []
        self._unclaimed: list[Arrival] = []
        self._progress = Probe(address_of(ucp.ucp_worker_progress), 0, self._worker.handle)
        loop.watch(self._worker.epoll_file_descriptor, lambda: None)

    def connect(self, address: bytes, done: Done) -> Endpoint:
        endpoint = Endpoint()

        def create() -> None:
            remote = self._api.UCXAddress.create_from_buffer(address)
            endpoint.handle = self._worker.create_endpoint_from_worker_address(remote, True)
            device = self._buffer.device.type
            endpoint.transport = ["other", *network.transports(_lanes(self._ucp, endpoint.handle.handle), device)][-1]
            network.require(self._required, endpoint.transport, device, "the peer")

        self._submit(create, done)
        return endpoint

    def disconnect(self, endpoint: Endpoint) -> None:
        """Sends and receives that are still under way end with an error."""

        def close() -> None:
            handle, endpoint.handle = endpoint.handle, None
            if handle is not None:
                handle.close_blocking()

        self._submit(close, lambda _: None)

    def send(self, endpoint: Endpoint, slot: Slot, tag: int, done: Done) -> None:
        def post() -> Any:
            if endpoint.handle is None:
                raise ConnectionError("the UCX endpoint is closed")
            return endpoint.handle.tag_send(self._wrap(slot), self._api.UCXXTag(tag))

        self._submit(post, done)

    def receive(self, endpoint: Endpoint, arrival: Arrival, slot: Slot, done: Done) -> None:
        def post() -> Any:
            if endpoint.handle is None:
                self.discard(arrival)
                raise ConnectionError("the UCX endpoint is closed")
            self._unclaimed.remove(arrival)
            return self._worker.tag_recv_with_handle(self._wrap(slot), arrival.probe)

        self._submit(post, done)

    def discard(self, arrival: Arrival) -> None:
        self._submit(lambda: self._refuse(arrival), lambda _: None)

    def poll(self) -> bool:
        busy = bool(self._commands)
        if busy:
            self._commands.popleft()()
        self._worker.progress()
        return self._collect() or busy

    def probe(self) -> Probe:
        return self._progress

    def arm(self) -> bool:
        return not self._commands and self._worker.arm()

    def close(self) -> None:
        """Call it once the loop has stopped."""
        with self._on_device:
            while self._commands:
                self.poll()
            for arrival in list(self._unclaimed):
                self._refuse(arrival)
            self._pending.clear()
            self._registration.release()
            del self._worker, self._context

    def _refuse(self, arrival: Arrival) -> Any:
        """A receive with no room ends the sender's request, and moves no bytes."""
        self._unclaimed.remove(arrival)
        return self._worker.tag_recv_with_handle(self._nowhere, arrival.probe)

    def _wrap(self, slot: Slot) -> Any:
        if self._buffer.is_cuda:
            # A slice of the tensor would serve, but is slow to describe itself.
            interface = {"shape": (slot.size,), "typestr": "|u1", "data": (slot.address, False), "version": 2}
            return self._array(SimpleNamespace(__cuda_array_interface__=interface))
        start = slot.address - self._buffer.data_ptr()
        return self._array(self._buffer.numpy()[start : start + slot.size])

    def _submit(self, start: Callable[[], Any], done: Done) -> None:
        def command() -> None:
            try:
                request = start()
            except Exception as error:
                return self._serial(done, error)
            if request is None:
                return self._serial(done, None)
            self._pending.append((request, done))

        self._commands.append(command)
        self._loop.wake()

    def _collect(self) -> bool:
        """Report arrivals and finished requests; say whether there were any."""
        probe = self._worker.tag_probe(self._api.UCXXTag(0), self._api.UCXXTagMask(0), remove=True)
        if probe.matched:
            self._unclaimed.append(Arrival(probe.sender_tag.value, probe.length, probe))
            self._serial(self._arrived, self._unclaimed[-1])
        finished = [entry for entry in self._pending if entry[0].completed]
        for request, done in finished:
            self._pending.remove((request, done))
            try:
                request.check_error()
            except Exception as error:
                self._serial(done, error)
            else:
                self._serial(done, None)
        return probe.matched or bool(finished)


def resources(context: Any = None) -> list[tuple[str, str]]:
    """The transports that UCX has here, each with its device. Asking opens no port."""
    if context is None:
        set_defaults()
        from ucxx._lib import libucxx

        try:
            context = libucxx.UCXContext({}, (libucxx.Feature.TAG,))
        except libucxx.UCXError as error:
            raise SetupError(f"UCX cannot start ({error})") from error
    return [found for found in re.findall(r"resource \d+ .* (\w+)/(\S+)", context.info) if found[0] != "self"]


def _lanes(ucp: ctypes.CDLL, endpoint: int) -> list[str]:
    """The transports that UCX chose for an endpoint. UCXX's Python layer has no `ucp_ep_query`, so this calls it."""
    names = (ctypes.c_char_p * 2 * 64)()
    # ucp_ep_attr_t, in words: the mask, a name (4), two socket addresses (32), and the entries, their count and size.
    attributes = (ctypes.c_uint64 * 41)(1 << 3, *[0] * 36, ctypes.addressof(names), len(names), ctypes.sizeof(names[0]))
    if ctypes.c_int8(ucp.ucp_ep_query(ctypes.c_void_p(endpoint), attributes)).value:
        return []
    return [(transport or b"").decode() for transport, _ in names[: attributes[38]]]


class _Registration:
    """Holds the buffer in UCX's registration cache. UCXX's Python layer has no `ucp_mem_map`, so this calls it."""

    class _Parameters(ctypes.Structure):
        _fields_ = (("mask", ctypes.c_uint64), ("address", ctypes.c_void_p), ("length", ctypes.c_size_t))

    def __init__(self, ucp: ctypes.CDLL, context: int, buffer: torch.Tensor) -> None:
        self._ucp = ucp
        self._context, self._handle, self._buffer = ctypes.c_void_p(context), ctypes.c_void_p(), buffer
        # UCP reads only the fields in the mask: here the address (bit 0) and the length (bit 1).
        parameters = self._Parameters(0b11, buffer.data_ptr(), buffer.nbytes)
        if ctypes.c_int8(
            self._ucp.ucp_mem_map(self._context, ctypes.byref(parameters), ctypes.byref(self._handle))
        ).value:
            raise SetupError("UCX cannot register the transfer buffer; raise `ulimit -l` or use a smaller buffer")

    def release(self) -> None:
        self._ucp.ucp_mem_unmap(self._context, self._handle)
