"""A stuck kernel or collective stops only the step's thread, so without this its rank would look well for ever."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from disagg.engine.messages import Crashed


class Watchdog:
    def __init__(self, seconds: float, report: Callable[[Crashed], None]) -> None:
        self._seconds, self._report = seconds, report
        self._running: dict[int, tuple[float, str]] = {}
        """For each thread that is being timed: its deadline, and what it is doing."""
        threading.Thread(target=self._watch, name="watchdog", daemon=True).start()

    @contextmanager
    def timing(self, what: str) -> Iterator[None]:
        self._running[threading.get_ident()] = time.monotonic() + self._seconds, what
        try:
            yield
        finally:
            del self._running[threading.get_ident()]

    def _watch(self) -> None:
        while not (first := min(self._running.copy().values(), default=None)) or time.monotonic() < first[0]:
            time.sleep(min(1, self._seconds / 4))
        reason = f"{first[1]} has hung for {self._seconds:g} s; if it was only slow, raise --step-timeout"
        with suppress(OSError):
            self._report(Crashed(reason, ""))
