"""The one module that uses UCXX. The rank's loop drives its worker, outside the lock, since sends and receives copy."""

import os
import re
import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from transceiver.copy.lane import Done
from transceiver.errors import SetupError, TransferError
from transceiver.links import network
from transceiver.links.ucx import ucp
from transceiver.memory.buffer import Slot
from transceiver.runtime import cuda
from transceiver.runtime.loop import Loop, log
from transceiver.runtime.spin import Probe
from transceiver.settings import Settings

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
_CAUSES = "UCX_TLS, UCX_NET_DEVICES and the port range"
_JAM_SECONDS, _JAM_TRIES = 1.0, 20


def set_defaults() -> None:
    for name, value in DEFAULTS.items():
        os.environ.setdefault(name, value)


def load() -> None:
    """Load UCX's libraries, which takes a third of a second. A process may fork after this, and before a context."""
    set_defaults()
    import libucx

    libucx.load_library()


class Arrival(NamedTuple):
    """A message that waits at its sender. The send ends only once it is passed to `receive`."""

    tag: int
    size: int
    message: Any


class Endpoint:
    handle: Any = None
    lanes: tuple[str, ...] = ()
    first_send: ucp.Request | None = None
    protocol = ""
    """UCX's description of that send, once it has ended."""


class _Suspicion:
    """That the worker is jammed. Time alone proves nothing, since the loop's own thread may have been held up."""

    def __init__(self) -> None:
        self._deadline, self._late_tries = time.monotonic() + _JAM_SECONDS, 0

    @property
    def proven(self) -> bool:
        return self._late_tries >= _JAM_TRIES

    def confirm(self) -> None:
        self._late_tries += time.monotonic() > self._deadline


class _Operation(NamedTuple):
    request: ucp.Request
    endpoint: Endpoint | None
    done: Done


class Ucx:
    """Sends from and receives into one registered buffer. Callbacks run under the rank's lock.

    No receive is posted before its message has arrived, so a peer that never sends pins nothing here. One that freezes
    in the middle of a message keeps that slot until its endpoint is closed.

    UCX's shared-memory queues do not outlive a peer that stops while it uses them. If the peer's is full, its endpoint
    never finishes closing. If it has left an entry of ours half written, nothing behind that is ever read. Either way
    the worker is jammed: it has work that it cannot do, and only a new worker is rid of that.
    """

    def __init__(
        self,
        buffer: torch.Tensor,
        host: str,
        settings: Settings,
        loop: Loop,
        arrived: Callable[[Arrival], None],
        broken: Callable[[TransferError], None],
    ) -> None:
        set_defaults()
        from ucxx._lib import libucxx

        self._api, self._buffer, self._on_device = libucxx, buffer, cuda.context(buffer.device)
        self._loop, self._serial, self._arrived, self._broken = loop, loop.serial, arrived, broken
        self._required, options = settings.transport, network.ucx_options(host, settings.ports, buffer.device.type)
        with self._on_device:
            try:
                self._context = libucxx.UCXContext(options, (libucxx.Feature.TAG, libucxx.Feature.WAKEUP))
                self._open_worker()
            except libucxx.UCXError as error:
                raise SetupError(f"UCX cannot start ({error}); check {_CAUSES}") from error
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
            self._registration = ucp.Registration(self._context.handle, buffer.data_ptr(), buffer.nbytes)
        self._nowhere = torch.empty(1, dtype=torch.uint8, device="cpu")
        self._commands: deque[Callable[[], None]] = deque()
        self._pending: list[_Operation] = []
        self._unclaimed: list[Arrival] = []
        self._endpoints: dict[Endpoint, Done] = {}
        self._suspicion: _Suspicion | None = None
        """From a link's end until the worker next has nothing to do. Whatever it gets done starts this anew."""

    def require(self, transport: str) -> None:
        network.require(self._required, transport, self._buffer.device.type, "the peer")

    def connect(self, address: bytes, done: Done) -> Endpoint:
        """`done` is called again, with an error, if the worker is replaced."""
        endpoint = Endpoint()

        def create() -> None:
            remote = self._api.UCXAddress.create_from_buffer(address)
            endpoint.handle = self._worker.create_endpoint_from_worker_address(remote, True)
            endpoint.lanes = ucp.lanes(endpoint.handle.handle)

        self._endpoints[endpoint] = done
        self._submit(create, endpoint, done)
        return endpoint

    def disconnect(self, endpoint: Endpoint) -> None:
        """Sends and receives that are still under way end with an error."""

        def close() -> None:
            handle, endpoint.handle = endpoint.handle, None
            if handle is not None:
                self._suspicion = _Suspicion()
                handle.close_blocking()

        self._endpoints.pop(endpoint, None)
        self._submit(close)

    def send(self, endpoint: Endpoint, slot: Slot, tag: int, done: Done) -> None:
        def post() -> ucp.Request:
            if endpoint.handle is None:
                raise ConnectionError("the UCX endpoint is closed")
            request = ucp.send(endpoint.handle.handle, slot.address, slot.size, tag)
            endpoint.first_send = endpoint.first_send or request
            return request

        self._submit(post, endpoint, done)

    def receive(self, endpoint: Endpoint, arrival: Arrival, slot: Slot, done: Done) -> None:
        def post() -> ucp.Request:
            if endpoint.handle is None:
                self.discard(arrival)
                raise ConnectionError("the UCX endpoint is closed")
            self._unclaimed.remove(arrival)
            return ucp.receive(self._worker.handle, slot.address, slot.size, arrival.message)

        self._submit(post, endpoint, done)

    def discard(self, arrival: Arrival) -> None:
        """A receive with no room ends the sender's request, and moves no bytes."""

        def refuse() -> ucp.Request:
            # This raises if the message has gone with an earlier worker.
            self._unclaimed.remove(arrival)
            self._suspicion = _Suspicion()
            return ucp.receive(self._worker.handle, self._nowhere.data_ptr(), 1, arrival.message)

        self._submit(refuse)

    def poll(self) -> bool:
        if self._suspicion and self._suspicion.proven:
            self._replace_worker()
            return True
        busy = bool(self._commands)
        if busy:
            self._commands.popleft()()
        self._worker.progress()
        busy = self._collect() or busy
        if busy and self._suspicion:
            self._suspicion = _Suspicion()
        return busy

    def probe(self) -> Probe:
        return self._progress

    def arm(self) -> bool:
        if self._commands:
            return False
        stranded = any(each.endpoint and each.endpoint.handle is None for each in self._pending)
        if not stranded and self._worker.arm():
            self._suspicion = None
            return True
        if self._suspicion:
            # Only `poll` acts on it, since the loop still holds this worker's probe.
            self._suspicion.confirm()
        return False

    def close(self) -> None:
        """Call it once the loop has stopped."""
        with self._on_device:
            if self._worker:
                self._close_worker()
            self._registration.release()
            del self._context

    def _open_worker(self) -> None:
        self._worker: Any = self._api.UCXWorker(self._context)
        self._worker.init_blocking_progress_mode()
        self.address: bytes = self._worker.address.tobytes()
        self._progress = ucp.progress(self._worker.handle)
        self._loop.watch(self._worker.epoll_file_descriptor, lambda: None)

    def _close_worker(self) -> list[Done]:
        """Returns the callbacks of the operations that had not ended. By then nothing can touch their slots."""
        self._suspicion = None
        for arrival in self._unclaimed:
            self.discard(arrival)
        while self._commands:
            self.poll()
        left, self._pending, self._unclaimed = self._pending, [], []
        if left:
            # UCX queues GPU copies on streams of its own, and would destroy those without waiting for them.
            cuda.synchronize(self._buffer.device)
        for operation in left:
            operation.request.release()
        self._worker = None
        if left:
            # Destroying a worker gives it a last turn, in which it may queue more.
            cuda.synchronize(self._buffer.device)
        return [operation.done for operation in left]

    def _replace_worker(self) -> None:
        log.warning("a peer has stopped and jammed UCX's shared memory, so UCX is restarted")
        error = TransferError("UCX was restarted, since another peer had jammed it; try again")
        with self._loop.lock:
            for broken in list(self._endpoints.values()):
                self._serial(broken, error)
        self._loop.forget(self._worker.epoll_file_descriptor)
        for done in self._close_worker():
            self._serial(done, error)
        try:
            self._open_worker()
        except self._api.UCXError as failure:
            self._loop.sources.remove(self)
            self._serial(self._broken, TransferError(f"UCX cannot restart ({failure}); check {_CAUSES}"))

    def _submit(
        self, start: Callable[[], ucp.Request | None], endpoint: Endpoint | None = None, done: Done = lambda _: None
    ) -> None:
        def command() -> None:
            try:
                request = start()
            except Exception as error:
                return self._serial(done, error)
            if request is None:
                return self._serial(done, None)
            self._pending.append(_Operation(request, endpoint, done))

        self._commands.append(command)
        self._loop.wake()

    def _collect(self) -> bool:
        """Report arrivals and finished requests; say whether there were any."""
        if message := ucp.take_message(self._worker.handle):
            self._unclaimed.append(Arrival(*message))
            self._serial(self._arrived, self._unclaimed[-1])
        finished = [operation for operation in self._pending if operation.request.ended()]
        for operation in finished:
            self._pending.remove(operation)
            if (endpoint := operation.endpoint) and endpoint.handle and operation.request is endpoint.first_send:
                endpoint.protocol, endpoint.lanes = operation.request.protocol(), ucp.lanes(endpoint.handle.handle)
            self._serial(operation.done, operation.request.release())
        return bool(message or finished)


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
