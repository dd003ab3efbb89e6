"""What a rank says of a load, and a socket by which that reaches vLLM's scheduler at once.

With asynchronous scheduling, vLLM reads what a rank tells it only two steps later. So a rank sends each notice by this
socket too. The socket is only a short cut: a rank on another host cannot reach it, and its notices come with the steps.
"""

import math
import secrets
from contextlib import suppress
from enum import IntEnum
from typing import Any, NamedTuple

import msgspec
import zmq

_MOST_BYTES, _MOST_AT_ONCE = 1 << 20, 4096


class Stage(IntEnum):
    EXPECTED = 0
    ANSWERED = 1
    """Its offer has come, or never will."""
    COMMITTED = 2


class Notice(NamedTuple):
    load: str
    """The load's id. It is random, since any process on the host can write to the socket."""
    rank: int
    stage: Stage
    flows: list[dict[str, Any]]
    """From rank 0, once committed."""


class Inbox:
    def __init__(self) -> None:
        self.address = f"ipc://@disagg-notices-{secrets.token_hex(16)}"
        self._socket = _socket(zmq.PULL)
        self._socket.bind(self.address)
        self._decoder = msgspec.msgpack.Decoder(Notice)

    def wait(self, seconds: float) -> bool:
        """Says whether there is a notice to read."""
        return seconds > 0 and bool(self._socket.poll(math.ceil(1000 * seconds)))

    def read(self) -> list[Notice]:
        notices = []
        with suppress(zmq.Again):
            for _ in range(_MOST_AT_ONCE):
                with suppress(ValueError, RecursionError):
                    notices.append(self._decoder.decode(self._socket.recv(zmq.NOBLOCK)))
        return notices

    def close(self) -> None:
        self._socket.context.destroy()


class Outbox:
    """One thread at a time may use it."""

    def __init__(self, address: str) -> None:
        self._socket = _socket(zmq.PUSH)
        self._socket.connect(address)

    def send(self, notice: Notice) -> None:
        with suppress(zmq.Again):
            self._socket.send(msgspec.msgpack.encode(notice), zmq.NOBLOCK)

    def close(self) -> None:
        self._socket.context.destroy()


def _socket(kind: int) -> zmq.Socket[bytes]:
    socket = zmq.Context().socket(kind)
    socket.linger, socket.maxmsgsize = 0, _MOST_BYTES
    return socket
