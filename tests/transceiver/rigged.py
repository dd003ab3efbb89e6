"""A rank's real parts, with hooks through which a test watches them and interferes."""

import os
import threading
from functools import partial
from unittest.mock import patch

from transceiver.parts import Parts

WAYS = ("direct", "ucx", "unmapped", "tcp")
"""`ucx` reads the sender's buffer through a mapping if it can. The last two read it with UCX."""


def route_of(way):
    return way if way in ("auto", "direct") else "ucx"


class Rigged(Parts):
    """Set a hook at any time. Each is called under the rank's lock, but for `before_prepare`."""

    def __init__(self, way="auto"):
        self.way = way
        self.hear = lambda message: message
        """Gives the message to pass on, or None to lose it."""
        self.heard = []
        """Each message that has come, with the channel that leads back to its sender."""
        self.before_copy = lambda copy: None
        self.after_copy = lambda copy: None
        self.before_prepare = lambda jobs: None
        self.read_error = lambda: None
        """Gives the error with which a read that has ended is to fail."""
        self.prepared, self.links_opened, self._handlers = [], 0, {}
        self.is_holding, self._held = threading.Event(), None

    def messages(self, kind):
        return [message for _, message in list(self.heard) if type(message) is kind]

    def deliver(self, message):
        """Pass on a message that `hear` has kept back. Call it under the lock."""
        self._handlers[type(message)](message)

    def tell_peer(self, message):
        """Send a message of the test's own to whoever spoke last."""
        with self.real_loop.lock:
            self.heard[-1][0].send(message)

    def hold_copies(self):
        """Copies count as under way, and wait for `release_copies`."""
        self._held = []

    def release_copies(self):
        with self.real_loop.lock:
            held, self._held = self._held, None
            for start in held:
                start()

    def loop(self, *arguments):
        self.real_loop = super().loop(*arguments)
        return self.real_loop

    def control(self, settings, loop, handler):
        control = self.real_control = super().control(settings, loop, partial(self._hear, handler))
        dial = control.dial
        control.dial = lambda address, handler: dial(address, partial(self._hear, handler))
        return control

    def copier(self, memory, loop):
        copier = super().copier(memory, loop)
        copier.copy = partial(self._in_turn, partial(self._copy, copier.copy))
        copier.after_copies = partial(self._in_turn, copier.after_copies)
        copier.prepare = partial(self._prepare, copier.prepare)
        return copier

    def linkers(self, *arguments):
        with patch.dict(os.environ, {"UCX_TLS": "tcp,cuda_copy"} if self.way == "tcp" else {}):
            *mapped, ucx = super().linkers(*arguments)
        self.ucx, ucx.open = ucx, partial(self._open, ucx.open)
        return [ucx] if self.way == "unmapped" else [*mapped, ucx]

    def _hear(self, handler, channel, message):
        self.heard.append((channel, message))
        self._handlers[type(message)] = partial(handler, channel)
        if message := self.hear(message):
            handler(channel, message)

    def _in_turn(self, call, *arguments):
        if self._held is None:
            return call(*arguments)
        self._held.append(partial(call, *arguments))
        self.is_holding.set()

    def _copy(self, start, copy, done):
        self.before_copy(copy)
        start(copy, lambda error: (self.after_copy(copy), done(error)))

    def _prepare(self, prepare, jobs):
        self.before_prepare(jobs)
        prepare(jobs)
        self.prepared.append(jobs)

    def _open(self, open, *arguments):
        link = open(*arguments)
        read, self.links_opened = link.read, self.links_opened + 1
        link.read = lambda offset, slot, done: read(offset, slot, lambda error: done(error or self.read_error()))
        return link
