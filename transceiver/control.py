"""The control plane: a rank's zmq sockets."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import zmq

from transceiver.errors import Incompatible, ProtocolError, SetupError
from transceiver.loop import Loop, log
from transceiver.messages import CODEC, MAX_MESSAGE_BYTES, Failure, Message, Refused

_EVENTS, _READABLE = int(zmq.EVENTS), int(zmq.POLLIN)


@dataclass(frozen=True)
class Channel:
    """The way to one peer: a socket that we dialled, or our own socket and the name of who dialled it."""

    control: "Control"
    socket: zmq.Socket
    peer: bytes = b""

    def send(self, message: Message) -> None:
        """Queue a message; this never blocks. Call it under the lock."""
        if self.socket.closed:
            return
        if self.peer:
            self.socket.send(self.peer, zmq.SNDMORE)
        self.socket.send(CODEC.encode(message))
        self.control.recheck(self.socket)


Handler = Callable[[Channel, Message], None]


class Control:
    def __init__(self, host: str, handler: Handler, loop: Loop) -> None:
        self.rejected = 0
        self._loop = loop
        self._context = zmq.Context()
        self._handlers: dict[zmq.Socket, Handler] = {}
        self._unread: set[zmq.Socket] = set()
        inbox = self._socket(zmq.ROUTER, handler)
        try:
            self.address = f"{host}:{inbox.bind_to_random_port(f'tcp://{host}')}"
        except zmq.ZMQError as error:
            self.close()
            raise SetupError(f"cannot listen on {host!r} ({error}); give an IPv4 address of this host") from error

    def dial(self, address: str, handler: Handler) -> Channel:
        channel = Channel(self, self._socket(zmq.DEALER, handler))
        try:
            channel.socket.connect(f"tcp://{address}")
        except zmq.ZMQError as error:
            self.hang_up(channel)
            raise SetupError(f"cannot dial {address!r} ({error}); write it as HOST:PORT") from error
        return channel

    def hang_up(self, channel: Channel) -> None:
        if self._handlers.pop(channel.socket, None):
            self._loop.forget(channel.socket.fileno())
            channel.socket.close()

    def recheck(self, socket: zmq.Socket) -> None:
        # zmq's descriptor signals only edges, and a send may swallow one.
        if _readable(socket):
            self._unread.add(socket)
            self._loop.wake()

    def poll(self) -> bool:
        """Take one message from each socket that has any, so that no peer can starve the others."""
        sockets = list(self._unread)
        for socket in sockets:
            self._loop.serial(self._read, socket)
        return bool(sockets)

    def probe(self) -> None:
        return None

    def arm(self) -> bool:
        return not self._unread

    def close(self) -> None:
        with self._loop.lock:
            self._context.destroy()

    def _socket(self, kind: int, handler: Handler) -> zmq.Socket:
        socket = self._context.socket(kind)
        # At its high-water mark a socket would drop or block. The linger lets last words leave.
        socket.hwm, socket.linger, socket.maxmsgsize = 0, 200, MAX_MESSAGE_BYTES
        self._handlers[socket] = handler
        self._loop.watch(socket.fileno(), partial(self._unread.add, socket))
        return socket

    def _read(self, socket: zmq.Socket) -> None:
        if socket.closed or not _readable(socket):
            return self._unread.discard(socket)
        handler = self._handlers[socket]
        frames = socket.recv_multipart()
        channel = Channel(self, socket, frames[0] if len(frames) > 1 else b"")
        try:
            handler(channel, CODEC.decode(frames[-1]))
        except Incompatible as error:
            # Whoever dialled learns why; the peer's answer is as unreadable to it as its question was here.
            self.rejected += 1
            refusal = Refused(Failure.of(error))
            if channel.peer:
                channel.send(refusal)
            else:
                handler(channel, refusal)
        except (ProtocolError, SetupError) as error:
            self.rejected += 1
            log.warning("rejected a control message: %s", error)


def _readable(socket: zmq.Socket) -> bool:
    return bool(socket.get(_EVENTS) & _READABLE)  # type: ignore[operator]
