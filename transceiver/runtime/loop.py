"""A rank's event loop: one thread for sockets, links and deadlines, and the lock that orders all events."""

import logging
import os
import select
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Protocol

log = logging.getLogger("transceiver")

TICK_SECONDS = 0.1


class Pollable(Protocol):
    """Something that must be asked for its news. The loop calls it without the lock."""

    def poll(self) -> None:
        """Do what is due."""

    def arm(self) -> float:
        """Say how many seconds the loop may sleep. A descriptor that it watches wakes it sooner."""


class Loop:
    """State changes only under `lock`, on whichever thread has the event. Nothing waits while it holds the lock.

    An exception in a source or a callback may have left a transfer half done, and nothing would ever end that one. So
    the loop stops at the first, and calls `failed` on its own thread.
    """

    def __init__(
        self, tick: Callable[[], None], failed: Callable[[BaseException], None], context: AbstractContextManager[None]
    ) -> None:
        """The loop's thread runs inside `context`."""
        self.lock = threading.RLock()
        self.sources: list[Pollable] = []
        self._tick = tick
        self._failed = failed
        self._context = context
        self._failure: BaseException | None = None
        self._epoll = select.epoll()
        self._watched: dict[int, Callable[[], object]] = {}
        self._wake = os.eventfd(0, os.EFD_NONBLOCK)
        self.watch(self._wake, lambda: os.eventfd_read(self._wake))
        self._deferred: deque[Callable[[], object]] = deque()
        self._helpers: set[threading.Thread] = set()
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
        if self._open and threading.get_ident() != self._thread.ident:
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

    def offload(self, work: Callable[[], Any], done: Callable[[Any], None] = lambda outcome: None) -> None:
        """Run slow work without the lock, on a thread of its own, so that it holds up no call and no other peer.

        `done` is then called under the lock, with the work's result or with the exception that it raised.
        """

        def run() -> None:
            try:
                outcome = work()
            except Exception as error:
                outcome = error
            with self.lock:
                self.serial(done, outcome)
                self._helpers.remove(helper)

        helper = threading.Thread(target=run, name="transceiver-helper", daemon=True)
        with self.lock:
            helper.start()
            self._helpers.add(helper)

    def finish_offloaded(self) -> None:
        """Wait until all offloaded work has ended. Call it without the lock."""
        while True:
            with self.lock:
                helper = next(iter(self._helpers), None)
            if not helper:
                return
            helper.join()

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
        next_tick = 0.0
        while self._open and not self._failure:
            for source in self.sources:
                source.poll()
            now = time.monotonic()
            if now >= next_tick:
                next_tick = now + TICK_SECONDS
                self.serial(self._tick)
            if self._deferred:
                self.flush()
            sleep = next_tick - now
            for source in self.sources:
                sleep = min(sleep, source.arm())
            for descriptor, _ in self._epoll.poll(sleep):
                if readable := self._watched.get(descriptor):
                    readable()
