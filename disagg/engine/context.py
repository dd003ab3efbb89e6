"""The context worker's scheduler."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.scheduler import Emit, Scheduler, drain
from disagg.engine.sizing import Sizing
from transceiver.outgoing import Outgoing


@dataclass
class _Running:
    key: str
    computed: int
    started: float


class ContextScheduler(Scheduler):
    """Runs one prompt at a time, by chunks. The next is admitted and offered only then, so it can reuse this one."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit, offers: Mapping[str, Outgoing]) -> None:
        super().__init__(sizing, options, emit)
        self._offers = offers
        self._waiting: dict[str, m.Prefill] = {}
        self._running: _Running | None = None
        self._seal: list[m.Token] = []

    def submit(self, command: m.Command) -> None:
        match command:
            case m.Prefill(key, prompt) if self._fits_ever(key, len(prompt), 1):
                self._waiting[key] = command
            case m.Abort(key) if self._waiting.pop(key, None) or key in self._holdings:
                self._end(key, "aborted")

    def next_step(self) -> m.Step:
        for key in [key for key in self._holdings if self._offers[key].done]:
            self._end(key, self._offers[key].error)
        if self._running and self._running.key not in self._holdings:
            self._running = None
        admit = None if self._running else self._start_next()
        step = self._next_chunk(self._running) if self._running else m.Step()
        return replace(
            step,
            release=drain(self._release),
            seal=tuple(token for token in drain(self._seal) if token.key in self._holdings),
            orders=self._allocator.cache.orders.drain(),
            admit=(admit,) if admit else (),
        )

    def ran(self, step: m.Step, samples: m.Samples) -> None:
        if not (running := self._running):
            return
        running.computed += len(step.rows[0].ids)
        ended, holding = time.monotonic(), self._holdings[running.key]
        self._allocator.settle(holding, running.computed)
        if step.sample:
            self._seal.append(m.Token(running.key, *samples[0][0]))
            self._emit(m.Prefilled(running.key, holding.hit, running.started, ended))
            self._running = None

    def _start_next(self) -> m.Admit | None:
        request = next(iter(self._waiting.values()), None)
        if request and (admit := self._admit(request.key, request.prompt, 1, request.salt)):
            del self._waiting[request.key]
            self._running = _Running(request.key, admit.have, time.monotonic())
            return admit
        return None

    def _next_chunk(self, running: _Running) -> m.Step:
        holding, start = self._holdings[running.key], running.computed
        stop = min(start + self._options.chunk_tokens, len(holding.prompt))
        self._allocator.grow(holding, start, stop)
        snapshots = self._allocator.snapshot(holding, start, stop)
        return m.Step(
            rows=(m.Row(running.key, start, tuple(holding.prompt[start:stop])),),
            snapshots=tuple(m.Snapshot(at, tuple(item.number for item in items)) for at, items in snapshots.items()),
            sample=stop == len(holding.prompt),
        )
