"""Child processes that never outlive their parent, and whose failure becomes one line in it."""

import atexit
import gc
import multiprocessing
import os
import signal
import struct
import threading
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from multiprocessing import connection, forkserver, resource_tracker
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn, Self

from disagg.engine.messages import CODEC, Crashed
from disagg.errors import DisaggError
from transceiver import Codec, TransceiverError

_LENGTH = struct.Struct("!I")
_READ_BYTES = 1 << 16


class Pipe:
    """Each message follows its length. No whole message is ever read ahead, so `end` can be polled for the next."""

    def __init__(self, end: connection.Connection, codec: Codec) -> None:
        self.end, self._codec = end, codec
        self._sending = threading.Lock()
        self._received = bytearray()

    def pack(self, *messages: object) -> bytes:
        """What `send` writes."""
        return b"".join([_LENGTH.pack(len(data)) + data for data in map(self._codec.encode, messages)])

    def send(self, *messages: object) -> None:
        """They go in one system call, and so wake the reader once."""
        data = self.pack(*messages)
        with self._sending:
            while data:
                data = data[os.write(self.end.fileno(), data) :]

    def receive(self) -> Any:
        while (missing := self._next_size() - len(self._received)) > 0:
            self._read(missing)
        return self._take(self._next_size())

    def receive_ready(self) -> Iterator[Any]:
        """The messages that one read completes. If `end` is readable, this does not wait."""
        self._read(_READ_BYTES)
        while (size := self._next_size()) <= len(self._received):
            yield self._take(size)

    def _read(self, most: int) -> None:
        if not (data := os.read(self.end.fileno(), most)):
            raise EOFError
        self._received += data

    def _next_size(self) -> int:
        """The bytes of the next message and its length, as far as they are known."""
        if len(self._received) < _LENGTH.size:
            return _LENGTH.size
        return _LENGTH.size + _LENGTH.unpack_from(self._received)[0]

    def _take(self, size: int) -> Any:
        data = bytes(self._received[_LENGTH.size : size])
        del self._received[:size]
        return self._codec.decode(data)


@cache
def preload() -> None:
    """Start the process that children are forked from, so that PyTorch is imported once and not in each."""
    os.environ.setdefault("PYTHONSAFEPATH", "1")
    # OpenMP's idle threads would spin, and two workers on the same cores would then slow each other several times over.
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
    multiprocessing.set_forkserver_preload(["disagg.engine.preloaded"])
    resource_tracker.ensure_running()
    # It inherits this mask, as do the children. A signal to the whole group then reaches only us, and we end them.
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
    try:
        forkserver.ensure_running()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
    atexit.register(_stop_forkserver)


def _stop_forkserver() -> None:
    """Left alone it ends too, but only some time after we have."""
    server: Any = forkserver._forkserver
    os.kill(server._forkserver_pid, signal.SIGKILL)
    os.waitpid(server._forkserver_pid, 0)


class Children:
    def __init__(self, codec: Codec = CODEC) -> None:
        self._codec = codec
        self.processes: dict[str, BaseProcess] = {}
        self.pipes: dict[str, Pipe] = {}

    def start(self, name: str, target: Callable[..., None], *arguments: object) -> None:
        """Run `target(pipe, *arguments)` in a new process."""
        preload()
        context = multiprocessing.get_context("forkserver")
        ours, theirs = context.Pipe()
        process = context.Process(target=_child, args=(theirs, self._codec, target, arguments), daemon=True)
        with theirs:
            process.start()
        self.processes[name], self.pipes[name] = process, Pipe(ours, self._codec)

    def send(self, name: str, message: object) -> None:
        try:
            self.pipes[name].send(message)
        except OSError:
            self._fail(name)

    def receive(self) -> tuple[str, Any]:
        """The next message from any child. Raises if one has crashed or died."""
        names = {pipe.end: name for name, pipe in self.pipes.items()}
        name = names[connection.wait(list(names))[0]]  # type: ignore[index]
        return name, self.receive_from(name)

    def receive_from(self, name: str) -> Any:
        try:
            message = self.pipes[name].receive()
        except (EOFError, OSError):
            self._fail(name)
        if isinstance(message, Crashed):
            self._fail(name, message)
        return message

    def receive_ready(self, name: str) -> Iterator[Any]:
        """All that a child has sent, once its pipe is readable. A crash raises after the messages before it."""
        try:
            for message in self.pipes[name].receive_ready():
                if isinstance(message, Crashed):
                    self._fail(name, message)
                yield message
        except (EOFError, OSError):
            self._fail(name)

    def close(self) -> None:
        """Children hold nothing that outlasts them, so they are simply killed."""
        for process in self.processes.values():
            process.kill()
        for name, process in self.processes.items():
            process.join()
            self.pipes[name].end.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _fail(self, name: str, crash: Crashed | None = None) -> NoReturn:
        # When one child dies its peers' collectives fail too. The death is the cause.
        connection.wait([process.sentinel for process in self.processes.values()], timeout=0.2)
        for other, process in self.processes.items():
            if (code := process.exitcode) is not None:
                how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
                raise DisaggError(f"{other} {how}; if memory ran out, lower --pool-size or use a smaller model")
        error = DisaggError(f"{name}: {crash.reason if crash else 'it stopped answering'}")
        error.add_note(crash.traceback if crash else "")
        raise error


def _child(end: connection.Connection, codec: Codec, target: Callable[..., None], arguments: tuple[Any, ...]) -> None:
    pipe = Pipe(end, codec)
    # A full collection would walk every imported object, stalling a step and unsharing their pages.
    gc.freeze()
    orphaned = threading.Thread(target=_exit_with_parent, name="parent", daemon=True)
    orphaned.start()
    # Standard output is the command's, and gloo chatters on it.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        target(pipe, *arguments)
    except Exception as error:
        explained = isinstance(error, DisaggError | TransceiverError)
        with suppress(OSError):
            pipe.send(Crashed(str(error) if explained else f"{type(error).__name__}: {error}", traceback.format_exc()))
    orphaned.join()


def _exit_with_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os._exit(1)
