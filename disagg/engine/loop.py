"""The threads of a rank that is serving.

One thread launches steps, and another waits for their ends. On rank 0 a third runs the scheduler, which therefore
prepares a step, or passes on a first token, while another step runs.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import Empty, SimpleQueue

import torch

from disagg.engine import messages as m
from disagg.engine.executor import Executor
from disagg.engine.processes import Pipe
from disagg.engine.runner import Outcome
from disagg.engine.scheduler import Scheduler
from disagg.engine.watchdog import Watchdog
from disagg.errors import DisaggError
from transceiver import Shard


class Loop:
    def __init__(self, shard: Shard, device: torch.device, lines: dict[int, Pipe], watchdog: Watchdog) -> None:
        self._shard, self._device, self._lines, self._watchdog = shard, device, lines, watchdog
        self._sampler = shard.layout.ranks - shard.layout.tp
        self._inbox: SimpleQueue[m.Command | m.Ran | None] = SimpleQueue()
        self._steps: SimpleQueue[m.Step | Exception] = SimpleQueue()
        self._outcomes: SimpleQueue[Outcome] = SimpleQueue()

    def tell(self, news: m.Command | m.Ran | None = None) -> None:
        """Wake the scheduler. With no news it only looks at the transfers."""
        if self._shard.rank == 0:
            self._inbox.put(news)

    def run(self, executor: Executor, scheduler: Scheduler) -> None:
        """Launch steps until the worker is told to stop. It raises the error of any of the threads."""
        self._start("outcomes", self._report)
        if self._shard.rank:
            self._start("steps", lambda: self._relay(0, self._steps.put))
        else:
            self._start("scheduler", lambda: self._schedule(scheduler))
            if self._sampler:
                self._start("samples", lambda: self._relay(self._sampler, self.tell))
        while not isinstance(step := self._steps.get(), Exception):
            if step.stop:
                return
            with self._watchdog.timing("a step"):
                outcome = executor.execute(step)
            if outcome:
                self._outcomes.put(outcome)
            if step.expect or step.admit:
                # A new transfer may have had news before the scheduler could find it.
                self.tell()
        raise step

    def _start(self, name: str, work: Callable[[], None]) -> None:
        def guarded() -> None:
            try:
                if self._device.type == "cuda":
                    # The transceiver waits for its caller's stream, and the scheduler must not wait for later steps.
                    torch.cuda.set_stream(torch.cuda.Stream(self._device))
                work()
            except Exception as error:
                self._steps.put(error)

        threading.Thread(target=guarded, name=name, daemon=True).start()

    def _relay(self, rank: int, deliver: Callable[..., None]) -> None:
        with _reaching(rank):
            while True:
                deliver(self._lines[rank].receive())

    def _report(self) -> None:
        while True:
            outcome = self._outcomes.get()
            with self._watchdog.timing("a step"):
                ran = m.Ran(outcome())
            if self._shard.rank == self._sampler == 0:
                self.tell(ran)
            elif self._shard.rank == self._sampler:
                with _reaching(0):
                    self._lines[0].send(ran)

    def _schedule(self, scheduler: Scheduler) -> None:
        while True:
            for news in self._all_news():
                if isinstance(news, m.Stop):
                    return self._send(m.Step(stop=True))
                if isinstance(news, m.Ran):
                    scheduler.ran(news.samples)
                elif news:
                    scheduler.submit(news)
            for step in scheduler.steps():
                self._send(step)

    def _all_news(self) -> list[m.Command | m.Ran | None]:
        news = [self._inbox.get()]
        with suppress(Empty):
            while True:
                news.append(self._inbox.get_nowait())
        return news

    def _send(self, step: m.Step) -> None:
        for rank, line in self._lines.items():
            with _reaching(rank):
                line.send(step)
        self._steps.put(step)


@contextmanager
def _reaching(rank: int) -> Iterator[None]:
    try:
        yield
    except (EOFError, OSError) as error:
        raise DisaggError(f"this worker's rank {rank} has gone; its own log says why") from error
