"""The lane for host memory: a thread that runs the copies in turn, and splits large ones among helpers."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

from transceiver.copy.cpu import kernel as cpu
from transceiver.copy.jobs import Copy, Jobs
from transceiver.copy.lane import Done
from transceiver.runtime.loop import Loop

THREADS = min(4, len(os.sched_getaffinity(0)))
_SPLIT_BYTES = 8 << 20


class HostLane:
    def __init__(self, loop: Loop, check_memory: Callable[[], None]) -> None:
        # Compiling takes many seconds. In a handshake, offers would go unrenewed for that long.
        cpu.load()
        self._serial = loop.serial
        self._check_memory = check_memory
        self._thread = ThreadPoolExecutor(1, "transceiver-copy")
        self._helpers = ThreadPoolExecutor(THREADS, "transceiver-helper")

    def prepare(self, jobs: Jobs) -> None:
        cpu.run(jobs.nothing())

    def copy(self, copy: Copy, done: Done) -> None:
        def work() -> None:
            try:
                self._check_memory()
                for value in self._run(copy):
                    if copy.tally:
                        copy.tally.add(value)
                self._check_memory()
            except Exception as error:
                return self._serial(done, error)
            self._serial(done, None)

        self._thread.submit(work)

    def follow_caller(self) -> None:
        """On the CPU the caller's work is done when it calls."""

    def after_caller(self, action: Callable[[], None]) -> None:
        self._serial(action)

    def after_copies(self, action: Callable[[], object]) -> None:
        self._thread.submit(self._serial, action)

    def assist(self, finished: Callable[[], bool]) -> None:
        """A copy takes far longer than a thread's waking."""

    def close(self) -> None:
        self._thread.shutdown()
        self._helpers.shutdown()

    def _run(self, copy: Copy) -> list[int]:
        """Gives each part's checksum."""
        start, stop = copy.span.start, copy.span.stop
        if stop - start <= _SPLIT_BYTES:
            return [cpu.run(copy)]
        step = min(4 * _SPLIT_BYTES, -(-(stop - start) // (THREADS * 4096)) * 4096)
        parts = [
            copy._replace(span=copy.span._replace(start=at, stop=min(at + step, stop)), buffer=copy.buffer + at - start)
            for at in range(start, stop, step)
        ]
        return [future.result() for future in wait([self._helpers.submit(cpu.run, part) for part in parts]).done]
