"""The copier for GPU memory: launches go to a stream of its own, and a thread waits for their ends."""

import os
import tempfile
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
from cuda.bindings import driver

from transceiver.copy.checksum import Checksum
from transceiver.copy.copier import Done
from transceiver.copy.gpu import kernel, launch
from transceiver.copy.jobs import Copy, Jobs
from transceiver.memory.tables import Ints
from transceiver.runtime import cuda
from transceiver.runtime.loop import Loop

_COMPILING = threading.Lock()
"""Triton's cache has no lock of its own."""


class _Running(NamedTuple):
    event: int
    done: Done
    error: Exception | None = None
    checksum: Checksum | None = None
    total: Ints | None = None
    """The pinned word that gets the copy's checksum."""


class GpuCopier:
    def __init__(self, device: torch.device, loop: Loop, check_memory: Callable[[], None]) -> None:
        _find_writable_cache()
        self._device = device
        self._loop = loop
        self._check_memory = check_memory
        self._context = cuda.context(device)
        # High priority lets a copy start between the blocks of the model's kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._current_stream = triton.runtime.driver.active.get_current_stream
        self._kernels: dict[tuple[int, ...], Any] = {}
        self._spare_totals: list[Ints] = []
        with self._context, torch.cuda.stream(self._stream), _COMPILING:
            self._sums = kernel.new_sums(device)
            self._collect = kernel.collect[(1,)](self._sums, self._add_totals(), num_warps=1)
            self._queue = launch.queue(self._stream.cuda_stream, self._collect, self._sums.data_ptr())
        self._resize_scratch(1 << 18)
        self._spare_events: list[int] = []
        self._caller_event = self._event()
        launch.load(self._queue, self._caller_event)
        self._running: deque[_Running] = deque()
        self._assistants = 0
        self._bell: SimpleQueue[bool] = SimpleQueue()
        self._waiter = threading.Thread(target=self._work, name="transceiver-copy", daemon=True)
        self._waiter.start()
        # The model's events are far apart, so another thread waits for those.
        self._watcher = ThreadPoolExecutor(1, "transceiver-ready")

    def prepare(self, jobs: Jobs) -> None:
        with self._context, torch.cuda.stream(self._stream):
            array = torch.from_numpy(jobs.array).to(self._device)
            programs = [
                launch.program(self._kernel(array, jobs, width), array.data_ptr(), width, kernel.TILE)
                for width in jobs.widths
            ]
        jobs.prepared = np.array(programs), array

    def copy(self, copy: Copy, done: Done) -> None:
        event, failure = self._event(), None
        total = self._total() if copy.checksum else None
        address = 0 if total is None else total.ctypes.data
        try:
            self._check_memory()
            while (status := launch.start(self._queue, copy.jobs.prepared[0], copy.cut(), event, address)) < 0:
                self._resize_scratch(-2 * status)
            cuda.check(status, "the launch")
        except Exception as error:
            failure = error
        self._track(_Running(event, done, failure, copy.checksum, total))

    def follow_caller(self) -> None:
        stream = self._current_stream(self._device.index)
        cuda.check(launch.follow(self._queue, stream, self._caller_event), "ordering two streams")

    def after_caller(self, action: Callable[[], None]) -> None:
        stream = torch.cuda.current_stream(self._device)
        if stream.query():
            return self._loop.serial(action)
        written = stream.record_event()

        def watch() -> None:
            with self._context:
                written.synchronize()
            self._loop.serial(action)

        self._watcher.submit(watch)

    def after_copies(self, done: Done) -> None:
        # Callbacks run in order, so this one's event needs no recording.
        self._track(_Running(self._event(), done))

    def assist(self, finished: Callable[[], bool]) -> None:
        with self._loop.lock:
            self._assistants += 1
        try:
            while not finished() and self._finish_oldest():
                pass
        finally:
            with self._loop.lock:
                self._assistants -= 1
                if self._running:
                    self._bell.put(True)

    def close(self) -> None:
        self._watcher.shutdown()
        self._bell.put(False)
        self._waiter.join()
        self.assist(lambda: False)
        for event in (self._caller_event, *self._spare_events):
            driver.cuEventDestroy(event)

    def _kernel(self, array: torch.Tensor, jobs: Jobs, width: int) -> Any:
        """Launches hold only its handle, and Triton unloads a kernel that nothing refers to. So all are kept."""
        constants = kernel.constants(jobs, width)
        if constants not in self._kernels:
            with _COMPILING:
                arguments = array, self._scratch, self._sums, 0, *constants
                self._kernels[constants] = kernel.move[(1,)](*arguments, num_warps=kernel.WARPS)
        return self._kernels[constants]

    def _work(self) -> None:
        while self._bell.get():
            while not self._assistants and self._finish_oldest():
                pass

    def _finish_oldest(self) -> bool:
        """Wait for the oldest copy and report it, unless another thread does so first. False if there is none."""
        try:
            oldest = self._running[0]
        except IndexError:
            return False
        status = launch.wait(self._queue, oldest.event)
        with self._loop.lock:
            if self._running and self._running[0] is oldest:
                self._running.popleft()
                self._spare_events.append(oldest.event)
                self._loop.serial(oldest.done, oldest.error or self._outcome(oldest, status))
        return True

    def _outcome(self, running: _Running, status: int) -> Exception | None:
        if running.checksum and running.total is not None:
            running.checksum.add(running.total[0])
            self._spare_totals.append(running.total)
        try:
            cuda.check(status, "the copy")
            self._check_memory()
        except Exception as error:
            return error
        return None

    def _track(self, running: _Running) -> None:
        self._running.append(running)
        if len(self._running) == 1:
            self._bell.put(True)

    def _event(self) -> int:
        if self._spare_events:
            return self._spare_events.pop()
        with self._context:
            return int(cuda.call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def _total(self) -> Ints:
        if not self._spare_totals:
            with self._context:
                self._add_totals()
        return self._spare_totals.pop()

    def _add_totals(self) -> torch.Tensor:
        totals = torch.zeros(512, 1, dtype=torch.int64, pin_memory=True)
        self._spare_totals += list(totals.numpy())
        return totals

    def _resize_scratch(self, size: int) -> None:
        """Uploads and launches alternate on one stream, so one array serves every launch."""
        with torch.cuda.stream(self._stream):
            self._scratch = torch.empty(size // 4, dtype=torch.int32, device=self._device)
        self._queue[[launch.SCRATCH, launch.SCRATCH_BYTES]] = self._scratch.data_ptr(), self._scratch.nbytes


def _find_writable_cache() -> None:
    """Triton cannot compile without a folder to write to, and its own lies under HOME."""
    with suppress(OSError):
        os.makedirs(triton.knobs.cache.dir, exist_ok=True)
    if not os.access(triton.knobs.cache.dir, os.W_OK):
        triton.knobs.cache.dir = tempfile.mkdtemp(prefix="transceiver-triton-")
