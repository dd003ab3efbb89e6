"""The context worker's scheduler."""

from collections.abc import Mapping

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.scheduler import ABORTED, Emit, Scheduler
from disagg.engine.sizing import Sizing
from transceiver import Outgoing


class ContextScheduler(Scheduler):
    """Offers a request as it admits it, and seals the offer with the first token."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit, offers: Mapping[str, Outgoing]) -> None:
        super().__init__(sizing, options, emit)
        self._offers = offers

    def submit(self, command: m.Command) -> None:
        match command:
            case m.Prefill():
                self._arrive(command)
            case m.Abort(key) if key in self._waiting or key in self._holdings:
                self._end(key, ABORTED)

    def _hear_transfers(self) -> None:
        for key in list(self._holdings):
            if (offer := self._offers.get(key)) and offer.done:
                self._end(key, offer.error)

    def _prefilled(self, first: m.Token) -> None:
        self._offers[first.key].seal(m.CODEC.encode(first))
