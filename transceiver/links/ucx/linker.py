"""Links that read a sender's buffer with UCX. The rank's loop drives UCX, outside the lock, since a read may copy."""

import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from transceiver.control.codec import Codec
from transceiver.errors import SetupError
from transceiver.links import network
from transceiver.links.interface import Done, Link
from transceiver.links.ucx import context, ucp
from transceiver.memory.buffer import Slot, TransferBuffer
from transceiver.runtime import cuda
from transceiver.runtime.loop import TICK_SECONDS, Loop

_POLL_SECONDS = 0.001
"""The longest sleep while a read is under way. Some NICs, such as EFA, cannot wake the loop."""


@dataclass(frozen=True)
class _Card:
    worker: bytes
    key: bytes
    address: int


_CODEC = Codec(1, _Card)


class UcxLink(Link):
    """An endpoint of its own, which shares no queue with any other peer's. The loop's thread makes every UCX call."""

    def __init__(self, linker: "UcxLinker", card: _Card) -> None:
        self._linker = linker
        self._card = card
        self._endpoint: Any = None
        self._key: ucp.RemoteKey | None = None
        self._reads: list[tuple[ucp.Read, Done]] = []
        self._closed = False

    def read(self, offset: int, slot: Slot, done: Done) -> None:
        self._linker.submit(partial(self._start, offset, slot, done))

    def close(self) -> None:
        self._linker.submit(self.disconnect)

    def disconnect(self) -> None:
        """UCX then ends the endpoint's reads by itself, even if the peer is frozen."""
        if self._endpoint and not self._closed:
            self._endpoint.close_blocking()
        self._closed = True
        self._linker.busy.add(self)

    def collect(self, abandon: bool = False) -> bool:
        """Report the reads that have ended, and say whether any are left."""
        reads, self._reads = self._reads, []
        for read, done in reads:
            if not read.ended() and not abandon:
                self._reads.append((read, done))
                continue
            if not self.transport:
                self.transport = network.slowest(read.transports(), self._linker.device.type)
            self._linker.loop.serial(done, read.release())
        if self._closed and not self._reads:
            if self._key:
                self._key.release()
            self._key = self._endpoint = None
            self._linker.links.discard(self)
        return bool(self._reads)

    def _start(self, offset: int, slot: Slot, done: Done) -> None:
        try:
            if self._closed:
                raise ConnectionError("the link is closed")
            if not self._endpoint:
                self._endpoint = self._linker.connect(self._card.worker)
                self._linker.links.add(self)
            # UCXX gives the handle up once the endpoint has failed.
            self._endpoint.raise_on_error()
            self._key = self._key or ucp.RemoteKey(self._endpoint.handle, self._card.key)
            read = ucp.Read(self._key, self._card.address + offset, self._linker.registration, slot.address, slot.size)
        except Exception as error:
            return self._linker.loop.serial(done, ConnectionError(f"{error}; check {context.CAUSES}"))
        self._reads.append((read, done))
        self._linker.busy.add(self)


class UcxLinker:
    """A rank's UCX worker. A sender keeps nothing for its readers: UCX answers them as the loop drives it."""

    name = "ucx"

    def __init__(
        self, buffer: TransferBuffer, loop: Loop, host: str, ports: range | None, required: str | None
    ) -> None:
        """It refuses to start if UCX lacks the `required` transport."""
        self.device = buffer.device
        self.loop = loop
        self.links: set[UcxLink] = set()
        self.busy: set[UcxLink] = set()
        """The links that have reads under way."""
        self._api = context.ucxx()
        self._commands: deque[Callable[[], None]] = deque()
        self._asleep_until = 0.0
        with cuda.context(self.device), ExitStack() as undo:
            self._context = context.open_context(context.options(host, ports, self.device.type))
            if self.device.type == "cuda" and not self._context.cuda_support:
                raise SetupError(
                    "the pool is on a GPU but UCX has no CUDA transport; add cuda_copy,cuda_ipc to UCX_TLS"
                )
            self.transports = network.transports(
                [name for name, _ in context.resources(self._context)], self.device.type
            )
            if required and required not in self.transports:
                found = ", ".join(self.transports)
                raise SetupError(f"{required} is required, and UCX has only {found} here; {network.REMEDIES[required]}")
            self.registration = ucp.Registration(self._context.handle, buffer.address, buffer.size)
            undo.callback(self.registration.release)
            try:
                self._worker = self._api.UCXWorker(self._context)
            except self._api.UCXError as error:
                raise SetupError(f"UCX cannot start ({error}); check {context.CAUSES}") from error
            undo.pop_all()
        self._worker.init_blocking_progress_mode()
        self.card = _CODEC.encode(_Card(self._worker.address.tobytes(), self.registration.key, buffer.address))
        loop.watch(self._worker.epoll_file_descriptor, self._rouse)
        loop.sources.append(self)

    def open(self, card: bytes, size: int) -> Link:
        return UcxLink(self, _CODEC.decode(card))

    def close(self) -> None:
        with cuda.context(self.device):
            for link in list(self.links):
                link.disconnect()
            self.poll()
            if self.busy:
                # UCX queues GPU copies on streams of its own, and would destroy those without waiting for them.
                cuda.synchronize(self.device)
            for link in self.busy:
                link.collect(abandon=True)
            del self._worker
            self.registration.release()
            del self._context

    def connect(self, worker: bytes) -> Any:
        address = self._api.UCXAddress.create_from_buffer(worker)
        return self._worker.create_endpoint_from_worker_address(address, endpoint_error_handling=True)

    def submit(self, command: Callable[[], None]) -> None:
        """Leave a call of UCX to the loop's thread."""
        with self.loop.lock:
            self._commands.append(command)
            self.loop.wake()

    def poll(self) -> None:
        if not self._commands and not self.busy and time.monotonic() < self._asleep_until:
            return
        self._rouse()
        while self._commands:
            self._commands.popleft()()
        self._worker.progress()
        self.busy = {link for link in self.busy if link.collect()}

    def arm(self) -> float:
        if self._commands:
            return 0
        if not self._asleep_until:
            if not self._worker.arm():
                return 0
            self._asleep_until = time.monotonic() + TICK_SECONDS
        return _POLL_SECONDS if self.busy else TICK_SECONDS

    def _rouse(self) -> None:
        self._asleep_until = 0.0
