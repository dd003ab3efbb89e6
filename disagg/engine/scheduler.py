"""What rank 0 of either worker decides alike: whom to admit, and when a request is over. No tensor appears here."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TypeVar

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError
from disagg.pool.allocator import Holding

Emit = Callable[[m.Event], None]
T = TypeVar("T")


class Scheduler(ABC):
    """Requests are admitted in order, and never past one that must wait, so that a long one does not starve."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit) -> None:
        self._sizing, self._allocator, self._options, self._emit = sizing, sizing.allocator, options, emit
        self._holdings: dict[str, Holding] = {}
        self._release: list[str] = []
        self._refused: str | None = None

    @abstractmethod
    def submit(self, command: m.Command) -> None: ...

    @abstractmethod
    def next_step(self) -> m.Step: ...

    @abstractmethod
    def ran(self, step: m.Step, samples: m.Samples) -> None:
        """Take in the step's results. Nothing is submitted between `next_step` and this."""

    def _fits_ever(self, key: str, prompt_tokens: int, max_tokens: int) -> bool:
        try:
            self._sizing.check_request(prompt_tokens, max_tokens)
        except DisaggError as error:
            self._emit(m.Ended(key, str(error), self._allocator.live_bytes))
            return False
        return True

    def _admit(self, key: str, prompt: Sequence[int], max_tokens: int, salt: str) -> m.Admit | None:
        # Only a release or a commit makes room, so a long prompt is not matched again at every step.
        if len(self._holdings) >= self._sizing.max_requests or key == self._refused:
            return None
        holding = self._allocator.admit(key, prompt, self._sizing.tokens(len(prompt), max_tokens), salt)
        if not holding:
            self._refused = key
            return None
        self._holdings[key] = holding
        return m.Admit(key, len(prompt), holding.hit)

    def _end(self, key: str, error: object = None) -> None:
        if holding := self._holdings.pop(key, None):
            self._allocator.release(holding)
        self._refused = None
        self._release.append(key)
        self._emit(m.Ended(key, None if error is None else str(error), self._allocator.live_bytes))


def drain(items: list[T]) -> tuple[T, ...]:
    drained = tuple(items)
    items.clear()
    return drained
