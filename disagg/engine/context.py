"""The context worker's scheduler."""

from collections.abc import Mapping
from dataclasses import replace

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.scheduler import ABORTED, Emit, Scheduler, drain
from disagg.engine.sizing import Sizing
from transceiver.outgoing import Outgoing


class ContextScheduler(Scheduler):
    """Offers a request as it admits it, and seals the offer with the first token."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit, offers: Mapping[str, Outgoing]) -> None:
        super().__init__(sizing, options, emit)
        self._offers = offers
        self._waiting: dict[str, m.Prefill] = {}
        self._seal: list[m.Token] = []

    def submit(self, command: m.Command) -> None:
        match command:
            case m.Prefill(key, prompt) if self._fits_ever(key, len(prompt), 1, computes=True):
                self._waiting[key] = command
            case m.Abort(key) if self._waiting.pop(key, None) or key in self._holdings:
                self._end(key, ABORTED)

    def next_step(self) -> m.Step:
        for key in [key for key in self._holdings if self._offers[key].done]:
            self._end(key, self._offers[key].error)
        admit = None if self._prefilling else self._start_next()
        step = self._next_chunk(self._prefilling) if self._prefilling else m.Step()
        return replace(
            step,
            release=drain(self._release),
            seal=tuple(token for token in drain(self._seal) if token.key in self._holdings),
            orders=self._orders(),
            admit=(admit,) if admit else (),
        )

    def ran(self, step: m.Step, samples: m.Samples) -> None:
        if step.prefill and (token := self._ran_chunk(step, samples)):
            self._seal.append(token)

    def _start_next(self) -> m.Admit | None:
        request = next(iter(self._waiting.values()), None)
        if request and (admit := self._admit(request, 1, computes=True)):
            del self._waiting[request.key]
            return admit
        return None
