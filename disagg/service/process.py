"""What every serving process does alike: take an HTTP port, and stop on a signal."""

import asyncio
import gc
import os
import signal
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from aiohttp import web

from disagg.errors import DisaggError
from transceiver import Address

_SIGNALS = (signal.SIGTERM, signal.SIGINT)
_BACKLOG, _LAST_WORDS_SECONDS = 1024, 1


def listen(address: Address) -> socket.socket:
    """Take the port at once, so that a taken one shows before any weights load."""
    local = address.resolved()
    family = socket.AF_INET6 if ":" in local.host else socket.AF_INET
    both = family == socket.AF_INET6 and local.is_wildcard
    try:
        return socket.create_server((local.host, local.port), family=family, backlog=_BACKLOG, dualstack_ipv6=both)
    except OSError as error:
        raise cannot_listen(address, os.strerror(error.errno or 0)) from error


def cannot_listen(address: Address, why: str) -> DisaggError:
    return DisaggError(f"cannot listen on {address.endpoint} ({why}); give a free port on an address of this host")


@asynccontextmanager
async def serving(app: web.Application, listener: socket.socket) -> AsyncIterator[None]:
    runner = web.AppRunner(app, handler_cancellation=True, access_log=None, shutdown_timeout=_LAST_WORDS_SECONDS)
    await runner.setup()
    try:
        await web.SockSite(runner, listener, backlog=_BACKLOG).start()
        yield
    finally:
        await runner.cleanup()


@contextmanager
def frozen_heap() -> Iterator[None]:
    """A full collection would walk every imported object, and stall all the answers for a tenth of a second."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


@contextmanager
def stop_signals() -> Iterator[asyncio.Event]:
    """SIGTERM or Ctrl-C sets the event. A second Ctrl-C does not wait."""
    stop, loop = asyncio.Event(), asyncio.get_running_loop()

    def heard(number: int) -> None:
        if stop.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        stop.set()

    for number in _SIGNALS:
        loop.add_signal_handler(number, heard, number)
    try:
        yield stop
    finally:
        for number in _SIGNALS:
            loop.remove_signal_handler(number)
