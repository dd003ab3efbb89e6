"""What rank 0 of either worker decides alike: whom to admit, and when a request is over. No tensor appears here."""

import time
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.sampling import Sampling
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError, cause_of
from disagg.pool.allocator import Allocator, Holding
from disagg.pool.orders import Order
from transceiver.errors import Cancelled

Emit = Callable[[m.Event], None]
T = TypeVar("T")


ABORTED = Cancelled("aborted")
_AFFINITY = 4


@dataclass
class Prefilling:
    key: str
    sampling: Sampling
    computed: int
    started: float


class Scheduler(ABC):
    """Requests are admitted in order, and never past one that must wait, so that a long one does not starve."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit) -> None:
        self._sizing, self._options, self._emit = sizing, options, emit
        self._replicas: dict[str, int] = {}
        self._holdings: dict[str, Holding] = {}
        self._release: list[str] = []
        self._refused: str | None = None
        self._prefilling: Prefilling | None = None
        """Prompts are computed one at a time, so that the next can reuse this one."""

    @abstractmethod
    def submit(self, command: m.Command) -> None: ...

    @abstractmethod
    def next_step(self) -> m.Step: ...

    @abstractmethod
    def ran(self, step: m.Step, samples: m.Samples) -> None:
        """Take in the step's results. Nothing is submitted between `next_step` and this."""

    def _fits_ever(self, key: str, prompt_tokens: int, max_tokens: int, computes: bool) -> bool:
        try:
            self._sizing.check_request(prompt_tokens, max_tokens, computes)
        except DisaggError as error:
            self._emit(m.Ended(key, str(error), self._sizing.live_bytes, "too_long"))
            return False
        return True

    def _admit(self, request: m.Prefill | m.Generate, max_tokens: int, computes: bool) -> m.Admit | None:
        key, prompt = request.key, request.prompt
        # Only a release or a commit makes room, so a long prompt is not matched again at every step.
        if len(self._holdings) >= self._sizing.max_requests or key == self._refused:
            return None
        tokens = self._sizing.tokens(len(prompt), max_tokens)
        for replica in self._replicas_for(request):
            if holding := self._sizing.allocators[replica].admit(key, prompt, tokens, request.salt, computes):
                break
        else:
            self._refused = key
            return None
        self._holdings[key], self._replicas[key] = holding, replica
        if computes:
            self._prefilling = Prefilling(key, request.sampling, holding.hit, time.monotonic())
        return m.Admit(key, len(prompt), holding.hit, replica)

    def _replicas_for(self, request: m.Prefill | m.Generate) -> list[int]:
        """The best first: by load less the cached share of the prompt, and then by how much each has cached."""
        allocators, loads = self._sizing.allocators, Counter(self._replicas.values())

        def cost(replica: int) -> tuple[float, int]:
            share = allocators[replica].cached_tokens(request.prompt, request.salt) / len(request.prompt)
            return loads[replica] - _AFFINITY * share, allocators[replica].cached_bytes

        return sorted(range(len(allocators)), key=cost) if len(allocators) > 1 else [0]

    def _allocator(self, key: str) -> Allocator:
        return self._sizing.allocators[self._replicas[key]]

    def _orders(self) -> tuple[tuple[Order, ...], ...]:
        orders = tuple(allocator.cache.orders.drain() for allocator in self._sizing.allocators)
        return orders if any(orders) else ()

    def _next_chunk(self, prefilling: Prefilling) -> m.Step:
        holding, start = self._holdings[prefilling.key], prefilling.computed
        stop = min(start + self._options.chunk_tokens, len(holding.prompt))
        self._allocator(holding.key).grow(holding, start, stop)
        snapshots = self._allocator(holding.key).snapshot(holding, start, stop)
        return m.Step(
            rows=(m.Row(prefilling.key, start, tuple(holding.prompt[start:stop]), prefilling.sampling),),
            snapshots=tuple(m.Snapshot(at, tuple(item.number for item in items)) for at, items in snapshots.items()),
            sample=stop == len(holding.prompt),
            prefill=True,
        )

    def _ran_chunk(self, step: m.Step, samples: m.Samples) -> m.Token | None:
        """The first token, once the prompt is complete."""
        prefilling = self._prefilling
        assert prefilling
        prefilling.computed += len(step.rows[0].ids)
        ended, holding = time.monotonic(), self._holdings[prefilling.key]
        self._allocator(holding.key).settle(holding, prefilling.computed)
        if not step.sample:
            return None
        self._emit(m.Prefilled(prefilling.key, holding.hit, prefilling.started, ended))
        self._prefilling = self._refused = None
        return m.Token(prefilling.key, *samples[0][0])

    def _end(self, key: str, error: Exception | None = None) -> None:
        if self._prefilling and self._prefilling.key == key:
            self._prefilling = None
        if holding := self._holdings.pop(key, None):
            self._sizing.allocators[self._replicas.pop(key)].release(holding)
        self._refused = None
        self._release.append(key)
        cause = cause_of(error) if error else ""
        self._emit(m.Ended(key, str(error) if error else None, self._sizing.live_bytes, cause))


def drain(items: list[T]) -> tuple[T, ...]:
    drained = tuple(items)
    items.clear()
    return drained
