"""A TCP connection from rank 0 to each other rank of its worker. Steps go out on it, and samples come back."""

import secrets
import socket
import struct
from contextlib import suppress
from multiprocessing.connection import Connection

from disagg.engine.messages import CODEC
from disagg.engine.processes import Pipe
from disagg.models.parallel import TIMEOUT, Parallel
from transceiver import Address

_KEY_BYTES, _GREETING_SECONDS = 32, 10
_GREETING = struct.Struct(f"!{_KEY_BYTES}sI")


def connect(parallel: Parallel, host: str) -> dict[int, Pipe]:
    """By the rank at the other end. Rank 0 listens on `host` only until all have come with the key that it gave out."""
    rank, ranks = parallel.shard.rank, parallel.shard.layout.ranks
    if ranks == 1:
        return {}
    if rank:
        invitation = parallel.broadcast(b"")
        address = Address.parse(invitation[_KEY_BYTES:].decode())
        line = socket.create_connection((address.host, address.port), TIMEOUT.total_seconds())
        line.sendall(_GREETING.pack(invitation[:_KEY_BYTES], rank))
        return {0: _pipe(line)}
    key, lines = secrets.token_bytes(_KEY_BYTES), dict[int, Pipe]()
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
        listener.settimeout(TIMEOUT.total_seconds())
        parallel.broadcast(key + Address(host, listener.getsockname()[1]).endpoint.encode())
        while len(lines) < ranks - 1:
            with listener.accept()[0] as line, suppress(OSError, struct.error):
                line.settimeout(_GREETING_SECONDS)
                given, other = _GREETING.unpack(line.recv(_GREETING.size, socket.MSG_WAITALL))
                if secrets.compare_digest(given, key):
                    lines[other] = _pipe(line)
    return lines


def _pipe(line: socket.socket) -> Pipe:
    line.settimeout(None)
    line.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return Pipe(Connection(line.detach()), CODEC)
