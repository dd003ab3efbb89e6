"""A rank's event loop: one thread for sockets, UCX, GPU events and deadlines, and the lock that orders all events."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Protocol

from transceiver.runtime.spin import Probe, Spinner

log = logging.getLogger("transceiver")

TICK_SECONDS = 0.1


class Source(Protocol):
    """Work that must be asked for its news. The loop calls these without the lock."""

    def poll(self) -> bool:
        """Do what is due, and say whether there was any."""

    def probe(self) -> Probe | None: ...

    def arm(self) -> bool:
        """Whether the loop may sleep: a descriptor will then wake it."""


class Loop:
    """State changes only under `lock`, on whichever thread has the event. Nothing waits while it holds the lock.

    After its last event the loop spins for `linger` seconds, and then sleeps.

    An exception in a source or a callback may have left a transfer half done, and nothing would ever end that one. So
    the loop stops at the first, and calls `failed` on its own thread.
    """

    def __init__(
        self,
        tick: Callable[[], None],
        failed: Callable[[BaseException], None],
        linger: float,
        context: AbstractContextManager[None],
    ) -> None:
        self.lock = threading.RLock()
        self.sources: list[Source] = []
        self._tick, self._linger, self._context = tick, linger, context
        self._failed = failed
        self._failure: BaseException | None = None
        self._epoll = select.epoll()
        self._watched: dict[int, Callable[[], object]] = {}
        self._wake = os.eventfd(0, os.EFD_NONBLOCK)
        self.watch(self._wake, lambda: os.eventfd_read(self._wake))
        self._spinner = Spinner(self._epoll.fileno()) if linger else None
        self._deferred: deque[Callable[[], object]] = deque()
        self._open = True
        self._thread = threading.Thread(target=self._work, name="transceiver", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def watch(self, descriptor: int, readable: Callable[[], object]) -> None:
        self._watched[descriptor] = readable
        self._epoll.register(descriptor, select.EPOLLIN)

    def forget(self, descriptor: int) -> None:
        self._epoll.unregister(descriptor)
        del self._watched[descriptor]

    def wake(self) -> None:
        """Have the sources polled again. Call it under the lock."""
        if self._open and threading.current_thread() is not self._thread:
            os.eventfd_write(self._wake, 1)

    def soon(self, action: Callable[[], object]) -> None:
        """Leave `action` to the loop's thread. Call it under the lock."""
        self._deferred.append(action)
        self.wake()

    def flush(self) -> None:
        """Run now what `soon` has left."""
        with self.lock:
            while self._deferred:
                self.serial(self._deferred.popleft())

    def serial(self, function: Callable[..., object], *arguments: object) -> None:
        """Run a callback under the lock, on any thread. If it raises, the loop fails and the caller does not."""
        with self.lock:
            try:
                function(*arguments)
            except BaseException as error:
                self._fail(error)
                # Ctrl-C and `sys.exit` still end the program. On any other thread they would end only that thread.
                if not isinstance(error, Exception) and threading.current_thread() is threading.main_thread():
                    raise

    def close(self) -> None:
        with self.lock:
            self.wake()
            self._open = False
        if self._thread.is_alive():
            self._thread.join()
        self._epoll.close()
        os.close(self._wake)

    def _fail(self, error: BaseException) -> None:
        log.error("the transceiver's loop has failed", exc_info=error)
        with self.lock:
            self._failure = self._failure or error
            self.wake()

    def _work(self) -> None:
        try:
            with self._context:
                self._run()
        except BaseException as error:
            self._fail(error)
        if self._failure:
            self._failed(self._failure)

    def _run(self) -> None:
        next_tick = last_event = 0.0
        while self._open and not self._failure:
            busy = any([source.poll() for source in self.sources])
            if self._deferred:
                self.flush()
                busy = True
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_SECONDS
                self.serial(self._tick)
                continue
            if busy:
                last_event = now
            sleep = not busy and self._idle(last_event + self._linger - now)
            for descriptor, _ in self._epoll.poll(next_tick - now if sleep else 0):
                if readable := self._watched.get(descriptor):
                    readable()

    def _idle(self, linger: float) -> bool:
        """Wait a little for news, and say whether it is time to sleep."""
        if self._spinner:
            probes = [probe for source in self.sources if (probe := source.probe())]
            if linger > 0 and self._spinner.wait(probes, linger):
                return False
        if all(source.arm() for source in self.sources):
            return True
        # A source has work under way that no descriptor will announce.
        if self._spinner:
            self._spinner.wait(probes, self._linger)
        os.sched_yield()
        return False
