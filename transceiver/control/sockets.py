"""The control plane: a rank's zmq sockets, who may use them, and who is still there.

zmq's own thread sends and answers the heartbeats, so a peer that is busy, even holding the GIL, is never taken for a
dead one. A connection that has dropped may have lost messages, so it is never used again.
"""

import errno
import logging
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import zmq
from zmq.auth.thread import ThreadAuthenticator

from transceiver.control import secret
from transceiver.control.address import Address, is_loopback, resolve
from transceiver.control.codec import Codec
from transceiver.control.messages import MAX_MESSAGE_BYTES, Failure, Refused
from transceiver.errors import Incompatible, PeerLost, ProtocolError, SetupError, TransferError
from transceiver.runtime.loop import TICK_SECONDS, Loop, log

# pyzmq's enums are slow to combine and to compare.
_READABLE = int(zmq.POLLIN)
_AT_ONCE, _AT_ONCE_AND_MORE = int(zmq.NOBLOCK), int(zmq.NOBLOCK | zmq.SNDMORE)
_CUT_OFF_BYTES = 4 * MAX_MESSAGE_BYTES
"""Above this zmq drops the connection, unread and without telling us why."""
# As shares of `Settings.liveness`. A frozen peer is noticed after the silence and at most two beats.
_BEAT, _SILENCE = 0.1, 0.7


class Channel(NamedTuple):
    """The way to one peer: a socket that we dialled, or our own socket and the name of who dialled it."""

    control: "Control"
    socket: zmq.Socket
    peer: bytes = b""

    def send(self, message: object) -> None:
        """Queue a message; this never blocks. Call it under the lock."""
        self.control.post(self, self.control.codec.encode(message))


Handler = Callable[[Channel, object], None]
"""A peer that is gone is reported as if it had sent `Refused`."""


class Control:
    def __init__(
        self,
        loop: Loop,
        codec: Codec,
        handler: Handler,
        host: str,
        ports: range | None,
        secrets: Sequence[secret.Secret],
        liveness: float,
    ) -> None:
        """`handler` takes the messages of whoever dials this rank."""
        self.rejected = 0
        self.codec = codec
        self.host = resolve(host)
        if not secrets and not is_loopback(self.host):
            raise SetupError(f"listening on {host} needs a secret; give one, or listen on 127.0.0.1")
        self._loop = loop
        self._handler = handler
        self._secrets = secrets
        self._liveness = liveness
        self._context = zmq.Context()
        self._context.max_sockets = self._context.get(zmq.SOCKET_LIMIT)
        self._readers: dict[zmq.Socket, Callable[[list[bytes]], None]] = {}
        self._monitors: dict[zmq.Socket, zmq.Socket] = {}
        self._unread: set[zmq.Socket] = set()
        self._callers: set[Channel] = set()
        self._next_beat = 0.0
        self._guard: ThreadAuthenticator | None = None
        try:
            self.address = self._listen(ports)
        except BaseException:
            self.close()
            raise
        loop.sources.append(self)

    def dial(self, address: Address, handler: Handler) -> Channel:
        shared = secret.shared(address, self._secrets)
        socket = self._socket(zmq.DEALER, handler)
        socket.ipv6 = ":" in address.host or (":" in self.host and address.host[0].isalpha())
        if shared:
            socket.curve_publickey, socket.curve_secretkey = shared[0].client_keys()
            socket.curve_serverkey = shared[1]
        channel = Channel(self, socket)

        def dropped(_: list[bytes]) -> None:
            # Its last words may say why.
            while not socket.closed and _readable(socket):
                self._read(socket)
            if not socket.closed:
                handler(channel, Refused(Failure.of(PeerLost(f"the rank at {address.endpoint} is dead or frozen"))))
                self.hang_up(channel)

        self._monitors[socket] = socket.get_monitor_socket(zmq.EVENT_DISCONNECTED | zmq.EVENT_CONNECT_RETRIED)
        self._watch(self._monitors[socket], dropped)
        socket.connect(f"tcp://{address.endpoint}")
        return channel

    def hang_up(self, channel: Channel) -> None:
        if monitor := self._monitors.pop(channel.socket, None):
            channel.socket.disable_monitor()
            for socket in (monitor, channel.socket):
                del self._readers[socket]
                self._loop.forget(socket.fileno())
                socket.close()

    def post(self, channel: Channel, data: bytes) -> bool:
        """Says whether the peer is still connected."""
        if channel.socket.closed:
            return False
        try:
            if channel.peer:
                channel.socket.send(channel.peer, _AT_ONCE_AND_MORE)
            channel.socket.send(data, _AT_ONCE)
        except zmq.ZMQError as error:
            if error.errno not in (errno.EHOSTUNREACH, errno.EAGAIN):
                raise
            return False
        finally:
            # zmq's descriptor signals only edges, and a send may swallow one.
            if _readable(channel.socket):
                self._unread.add(channel.socket)
                self._loop.wake()
        return True

    def tick(self) -> None:
        """A listening socket tells that a caller has gone only by refusing a message for it."""
        if (now := time.monotonic()) >= self._next_beat:
            self._next_beat = now + _BEAT * self._liveness
            for channel in [channel for channel in self._callers if not self.post(channel, b"")]:
                self._callers.remove(channel)
                self._handler(channel, Refused(Failure.of(PeerLost("the rank that had called is dead or frozen"))))

    def poll(self) -> None:
        """Take one message from each socket that has any, so that no peer can starve the others."""
        for socket in list(self._unread):
            self._loop.serial(self._read, socket)

    def arm(self) -> float:
        return 0 if self._unread else TICK_SECONDS

    def close(self) -> None:
        with self._loop.lock:
            if self._guard:
                self._guard.stop()
            for socket in self._monitors:
                socket.disable_monitor()
            self._context.destroy()

    def callback(self, domain: str, key: bytes) -> bool:
        """zmq's authenticator asks, on its own thread, whether the owner of this key may call."""
        if key not in self._allowed:
            self.rejected += 1
        return key in self._allowed

    def _listen(self, ports: range | None) -> Address:
        inbox = self._socket(zmq.ROUTER, self._handler)
        inbox.router_mandatory = True
        inbox.ipv6 = ":" in self.host
        public, private = zmq.curve_keypair()
        if self._secrets:
            self._allowed = {each.client_keys()[0] for each in self._secrets}
            self._guard = ThreadAuthenticator(self._context, log=logging.getLogger("transceiver.auth"))
            self._guard.configure_curve_callback("transceiver", self)
            self._guard.start()
            inbox.zap_domain = b"transceiver"
            inbox.curve_secretkey = private
            inbox.curve_server = True
        for port in ports or [0]:
            try:
                inbox.bind(f"tcp://{Address(self.host, port).endpoint}")
            except zmq.ZMQError as error:
                if error.errno != errno.EADDRINUSE:
                    raise SetupError(f"cannot listen on {self.host} ({error}); give an address of this host") from error
            else:
                port = int(inbox.get_string(zmq.LAST_ENDPOINT).rpartition(":")[2])
                return Address(self.host, port, secret.token(public, self._secrets))
        raise SetupError("every port of the range is taken; give a wider range")

    def _socket(self, kind: int, handler: Handler) -> zmq.Socket:
        socket = self._context.socket(kind)
        socket.hwm = 0  # At its high-water mark a socket would drop or block.
        socket.linger = 200  # This lets last words leave.
        socket.maxmsgsize = _CUT_OFF_BYTES
        milliseconds = 1000 * self._liveness
        socket.heartbeat_ivl = int(_BEAT * milliseconds)
        socket.heartbeat_timeout = socket.handshake_ivl = socket.connect_timeout = int(_SILENCE * milliseconds)
        self._watch(socket, partial(self._deliver, socket, handler))
        return socket

    def _watch(self, socket: zmq.Socket, reader: Callable[[list[bytes]], None]) -> None:
        self._readers[socket] = reader
        self._loop.watch(socket.fileno(), partial(self._unread.add, socket))
        # Its descriptor signals only once the socket has been found empty.
        self._unread.add(socket)
        self._loop.wake()

    def _read(self, socket: zmq.Socket) -> None:
        if socket.closed or not _readable(socket):
            return self._unread.discard(socket)
        self._readers[socket](socket.recv_multipart())

    def _deliver(self, socket: zmq.Socket, handler: Handler, frames: list[bytes]) -> None:
        called = socket not in self._monitors
        channel = Channel(self, socket, frames[0] if called else b"")
        if not called and not frames[-1]:
            return
        try:
            if len(frames) > (2 if called else 1) or len(frames[-1]) > MAX_MESSAGE_BYTES:
                raise ProtocolError(f"a message has several parts, or over {MAX_MESSAGE_BYTES} bytes")
            handler(channel, self.codec.decode(frames[-1]))
            if called:
                self._callers.add(channel)
        except Incompatible as error:
            # Whoever dialled learns why; the peer's answer is as unreadable to it as its question was here.
            self.rejected += 1
            refusal = Refused(Failure.of(error))
            if called:
                channel.send(refusal)
            else:
                handler(channel, refusal)
        except (ProtocolError, SetupError) as error:
            self.rejected += 1
            if self.rejected.bit_count() == 1:  # A peer cannot flood the log.
                log.warning("rejected a control message, number %d so far: %s", self.rejected, str(error)[:300])
        except Exception as error:
            # It may have left this peer's transfers half done. They end, and the other peers' go on.
            log.exception("a control message could not be handled")
            failure = TransferError(f"a message could not be handled: {type(error).__name__}: {error}")
            with suppress(ProtocolError):
                handler(channel, Refused(Failure.of(failure)))


def _readable(socket: zmq.Socket) -> bool:
    return bool(zmq.zmq_poll([(socket, _READABLE)], 0))
