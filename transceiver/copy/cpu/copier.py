"""The copier for host memory: a few threads that share the copies, each large one in parts."""

import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue

from transceiver.copy.copier import Done
from transceiver.copy.cpu import kernel
from transceiver.copy.jobs import Copy, Jobs
from transceiver.runtime.loop import Loop

THREADS = min(4, len(os.sched_getaffinity(0)))
_AT_ONCE_BYTES = 1 << 20
"""A copy of this size takes less time than handing it to a thread and back, so the caller's thread makes it."""
_LEAST_PART_BYTES, _MOST_PART_BYTES = 2 << 20, 16 << 20


@dataclass(slots=True)
class _Running:
    done: Done
    parts_left: int
    error: Exception | None = None


class CpuCopier:
    def __init__(self, loop: Loop, check_memory: Callable[[], None]) -> None:
        # The first start compiles the kernel for many seconds. Later on, a peer's deadline would be running.
        kernel.load()
        self._serial = loop.serial
        self._check_memory = check_memory
        self._running: deque[_Running] = deque()
        self._reporting = False
        self._parts: SimpleQueue[tuple[_Running, Copy, int, int] | None] = SimpleQueue()
        self._threads = [
            threading.Thread(target=self._work, name="transceiver-copy", daemon=True) for _ in range(THREADS)
        ]
        for thread in self._threads:
            thread.start()

    def prepare(self, jobs: Jobs) -> None:
        """One kernel serves all jobs."""

    def copy(self, copy: Copy, done: Done) -> None:
        size = copy.span.stop - copy.span.start
        parts = max(1, min(THREADS, size // _LEAST_PART_BYTES), size // (THREADS * _MOST_PART_BYTES) * THREADS)
        running = _Running(done, parts)
        self._running.append(running)
        if size <= _AT_ONCE_BYTES:
            return self._run(running, copy, 0, 1)
        for part in range(parts):
            self._parts.put((running, copy, part, parts))

    def follow_caller(self) -> None:
        """On the CPU the caller's work is done when it calls."""

    def after_caller(self, action: Callable[[], None]) -> None:
        self._serial(action)

    def after_copies(self, done: Done) -> None:
        self._running.append(_Running(done, 0))
        self._report()

    def assist(self, finished: Callable[[], bool]) -> None:
        """The copies that are left to the threads take far longer than a thread's waking."""

    def close(self) -> None:
        for _ in self._threads:
            self._parts.put(None)
        for thread in self._threads:
            thread.join()

    def _work(self) -> None:
        while item := self._parts.get():
            self._run(*item)

    def _run(self, running: _Running, copy: Copy, part: int, parts: int) -> None:
        checksum = 0
        try:
            self._check_memory()
            checksum = kernel.run(copy, part, parts)
            self._check_memory()
        except Exception as error:
            running.error = error
        self._serial(self._finish, running, copy, checksum)

    def _finish(self, running: _Running, copy: Copy, checksum: int) -> None:
        if copy.checksum:
            copy.checksum.add(checksum)
        running.parts_left -= 1
        self._report()

    def _report(self) -> None:
        # A callback may start a small copy, which is done at once. This loop reports that too, so the stack stays flat.
        if self._reporting:
            return
        self._reporting = True
        try:
            while self._running and not self._running[0].parts_left:
                first = self._running.popleft()
                self._serial(first.done, first.error)
        finally:
            self._reporting = False
