"""A stuck kernel or collective stops only the step's thread, so without this its rank would look well for ever."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from disagg.engine.messages import Crashed


class Watchdog:
    def __init__(self, seconds: float, report: Callable[[Crashed], None]) -> None:
        self._seconds, self._report = seconds, report
        self._running: tuple[str, float] | None = None
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        self._running = what, time.monotonic() + self._seconds
        try:
            yield
        finally:
            self._running = None

    def _watch(self) -> None:
        while not (running := self._running) or time.monotonic() < running[1]:
            time.sleep(min(1, self._seconds / 4))
        reason = f"{running[0]} has hung for {self._seconds:g} s; if it was only slow, raise --step-timeout"
        with suppress(OSError):
            self._report(Crashed(reason, ""))
