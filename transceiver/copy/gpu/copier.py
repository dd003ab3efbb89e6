"""The lane for GPU memory: launches go to a stream of its own, and the rank's loop polls their events."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton
from cuda.bindings import driver

from transceiver.copy.checksum import Tally
from transceiver.copy.gpu import kernel, launch
from transceiver.copy.jobs import Copy, Ints, Jobs
from transceiver.copy.lane import Done
from transceiver.errors import TransceiverError
from transceiver.memory.buffer import MAX_SLOTS
from transceiver.runtime import cuda
from transceiver.runtime.loop import Loop
from transceiver.runtime.spin import Probe

_NOT_READY = driver.CUresult.CUDA_ERROR_NOT_READY


class _Running(NamedTuple):
    event: int
    done: Done
    error: Exception | None


class GpuLane:
    def __init__(self, device: torch.device, loop: Loop, check_memory: Callable[[], None]) -> None:
        self._device, self._loop, self._context = device, loop, cuda.context(device)
        self._check_memory = check_memory
        # High priority lets a copy start between the blocks of the model's kernels.
        self._stream = torch.cuda.Stream(device, priority=-1)
        self._current_stream = triton.runtime.driver.active.get_current_stream
        with self._context, torch.cuda.stream(self._stream):
            # Every copy with a checksum holds a slot of the buffer.
            totals, self._sums = torch.zeros(MAX_SLOTS, dtype=torch.int64, pin_memory=True), kernel.new_sums(device)
            collect, context = kernel.collect[(1,)](self._sums, totals, num_warps=1), cuda.call(driver.cuCtxGetCurrent)
        self._queue = launch.queue(int(context), self._stream.cuda_stream, collect, self._sums.data_ptr())
        self._totals, self._turns = totals.numpy(), cycle(range(MAX_SLOTS))
        self._prepared: WeakKeyDictionary[Jobs, tuple[Ints, torch.Tensor]] = WeakKeyDictionary()
        self._resize_scratch(1 << 18)
        self._running: deque[_Running] = deque()
        self._spare_events: list[int] = []
        self._assisted = 0
        # The model's events are far apart, so a thread of their own waits for them while the loop sleeps.
        self._watcher = ThreadPoolExecutor(1, "transceiver-ready")
        loop.sources.append(self)

    def prepare(self, jobs: Jobs) -> None:
        with self._context, torch.cuda.stream(self._stream):
            array = torch.from_numpy(jobs.array).to(self._device)
            programs = []
            for width in jobs.widths:
                arguments = array, self._scratch, self._sums, 0, *kernel.constants(jobs, width)
                compiled = kernel.move[(1,)](*arguments, num_warps=kernel.WARPS)
                programs.append(launch.program(compiled, array.data_ptr(), width, kernel.TILE))
        self._prepared[jobs] = (np.array(programs), array)
        self.follow_caller()
        self.copy(jobs.nothing(), lambda _: None)

    def copy(self, copy: Copy, done: Done) -> None:
        event, failure, total = self._event(), None, 0
        if copy.tally:
            total, done = self._tallied(copy.tally, done)
        try:
            self._check_memory()
            while (status := launch.start(self._queue, self._prepared[copy.jobs][0], copy.cut(), event, total)) < 0:
                self._resize_scratch(-2 * status)
            cuda.check(status, "the launch")
        except Exception as error:
            failure = error
        self._track(_Running(event, done, failure))

    def follow_caller(self) -> None:
        event = self._event()
        self._spare_events.append(event)
        cuda.check(launch.follow(self._queue, self._current_stream(self._device.index), event), "ordering two streams")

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

    def after_copies(self, action: Callable[[], object]) -> None:
        def done(_: Exception | None) -> None:
            action()

        # Callbacks run in order, so this one needs no recording of its own.
        self._track(_Running(self._event(), done, None))

    def assist(self, finished: Callable[[], bool]) -> None:
        with self._loop.lock:
            self._assisted += 1
        try:
            while not finished() and (oldest := self._oldest()):
                with self._context:
                    driver.cuEventSynchronize(oldest.event)
                self._reap()
        finally:
            with self._loop.lock:
                self._assisted -= 1
                if self._running:
                    self._loop.wake()

    def close(self) -> None:
        self._watcher.shutdown()
        self.assist(lambda: False)
        while self._spare_events:
            driver.cuEventDestroy(self._spare_events.pop())

    def poll(self) -> bool:
        return not self._assisted and self._reap()

    def probe(self) -> Probe | None:
        oldest = None if self._assisted else self._oldest()
        return Probe(self._queue[launch.QUERY], int(_NOT_READY), oldest.event) if oldest else None

    def arm(self) -> bool:
        return bool(self._assisted) or not self._running

    def _tallied(self, tally: Tally, done: Done) -> tuple[int, Done]:
        """A pinned word for a copy's checksum, and a callback that collects it."""
        index = next(self._turns)

        def collect(error: Exception | None) -> None:
            tally.add(self._totals[index])
            done(error)

        return self._totals.ctypes.data + 8 * index, collect

    def _oldest(self) -> _Running | None:
        with self._loop.lock:
            return self._running[0] if self._running else None

    def _reap(self) -> bool:
        with self._loop.lock:
            reaped = False
            while self._running and (status := driver.cuEventQuery(self._running[0].event)[0]) != _NOT_READY:
                event, done, error = self._running.popleft()
                self._spare_events.append(event)
                self._loop.serial(done, error or self._outcome(status))
                reaped = True
            return reaped

    def _outcome(self, status: int) -> Exception | None:
        try:
            cuda.check(status, "the copy")
            self._check_memory()
        except TransceiverError as error:
            return error
        return None

    def _track(self, running: _Running) -> None:
        self._running.append(running)
        if len(self._running) == 1:
            self._loop.wake()

    def _event(self) -> int:
        if self._spare_events:
            return self._spare_events.pop()
        with self._context:
            return int(cuda.call(driver.cuEventCreate, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    def _resize_scratch(self, size: int) -> None:
        """Uploads and launches alternate on one stream, so one array serves every launch."""
        with torch.cuda.stream(self._stream):
            self._scratch = torch.empty(size // 4, dtype=torch.int32, device=self._device)
        self._queue[[launch.SCRATCH, launch.SCRATCH_BYTES]] = self._scratch.data_ptr(), self._scratch.nbytes
