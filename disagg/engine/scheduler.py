"""What rank 0 of either worker decides alike: whom to admit, what a step holds, and when a request is over.

No tensor appears here. Several steps may be running. Every rank takes them in order, so the pool's books treat a step
as done once it is sent, and only its samples must be waited for.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TypeVar

from disagg.engine import messages as m
from disagg.engine.options import Options
from disagg.engine.prompts import Prompt, share
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError, cause_of
from disagg.pool.allocator import Allocator, Holding
from disagg.pool.orders import Order
from transceiver.errors import Cancelled

Emit = Callable[..., None]
"""Sends any number of events."""
T = TypeVar("T")

ABORTED = Cancelled("aborted")
_AFFINITY = 4
_NOTHING = m.Step()


class Scheduler(ABC):
    """Requests are admitted in order, and never past one that waits for memory, so that a long one does not starve."""

    def __init__(self, sizing: Sizing, options: Options, emit: Emit) -> None:
        self._sizing, self._options, self._emit = sizing, options, emit
        self._replicas: dict[str, int] = {}
        self._holdings: dict[str, Holding] = {}
        self._prompts: dict[str, Prompt] = {}
        self._running: deque[m.Step] = deque()
        """The steps with rows whose samples have not come."""
        self._release: list[str] = []
        self._events: list[m.Event] = []
        self._refused: str | None = None

    @abstractmethod
    def submit(self, command: m.Command) -> None: ...

    def steps(self) -> Iterator[m.Step]:
        """All that can be sent now. Send each before asking for the next."""
        while True:
            self._hear_transfers()
            self._flush()
            admit = self._admit_waiting()
            step = self._complete(m.Step(release=drain(self._release), admit=admit, rows=self._next_rows()))
            if step == _NOTHING:
                return
            if step.rows:
                self._running.append(step)
            yield replace(step, orders=self._orders())
            for row in step.rows:
                # A draft may be rejected. The orders that this gives go with the next step.
                written = row.start + (len(row.ids) if row.prompt else 1)
                self._allocator(row.key).settle(self._holdings[row.key], written)
                self._refused = None if row.prompt else self._refused

    def ran(self, samples: Sequence[m.Sample]) -> None:
        """The oldest running step has ended. Some of its requests may have ended before it."""
        step, rest = self._running.popleft(), iter(samples)
        answers = sum(not row.prompt for row in step.rows)
        for row in step.rows:
            chosen = list(islice(rest, row.samples))
            if not row.prompt:
                self._decoded(row, chosen, answers)
            elif chosen and (prompt := self._prompts.pop(row.key, None)):
                self._events.append(m.Prefilled(row.key, self._holdings[row.key].hit, prompt.started, time.monotonic()))
                self._prefilled(chosen[0].token(row.key))
        self._flush()

    @abstractmethod
    def _hear_transfers(self) -> None: ...

    @abstractmethod
    def _admit_waiting(self) -> tuple[m.Admit, ...]: ...

    @abstractmethod
    def _prefilled(self, first: m.Token) -> None: ...

    def _answer_rows(self) -> list[m.Row]:
        return []

    def _decoded(self, row: m.Row, chosen: list[m.Sample], batch_size: int) -> None:
        raise NotImplementedError

    def _complete(self, step: m.Step) -> m.Step:
        """Add what only one role has."""
        return step

    def _next_rows(self) -> tuple[m.Row, ...]:
        if not self._has_room():
            return ()
        chunks = share(self._prompts.values(), self._options.step_tokens, self._options.max_batch_size)
        return (*self._answer_rows(), *(self._prompt_row(*chunk) for chunk in chunks))

    def _has_room(self) -> bool:
        """Each stage has a step, and a single stage has a second one waiting behind it.

        A step with prompts takes long, so the next is held back for those that come meanwhile, unless it is full.
        """
        if not len(self._running) == self._sizing.stages == 1:
            return len(self._running) < self._sizing.stages
        full = sum(prompt.left for prompt in self._prompts.values()) >= self._options.step_tokens
        return full or not self._running[0].rows[-1].prompt

    def _prompt_row(self, prompt: Prompt, count: int) -> m.Row:
        key, start = prompt.request.key, prompt.scheduled
        prompt.scheduled += count
        prompt.started = prompt.started or time.monotonic()
        allocator, holding = self._allocator(key), self._holdings[key]
        allocator.grow(holding, start, prompt.scheduled)
        taken = allocator.snapshot(holding, start, prompt.scheduled)
        snapshots = tuple(m.Snapshot(at, tuple(item.number for item in items)) for at, items in taken.items())
        ids = prompt.request.prompt[start : prompt.scheduled]
        return m.Row(key, start, ids, prompt.request.sampling, True, 0 if prompt.left else 1, snapshots)

    def _fits_ever(self, key: str, prompt_tokens: int, max_tokens: int, computes: bool) -> bool:
        try:
            self._sizing.check_request(prompt_tokens, max_tokens, computes)
        except DisaggError as error:
            self._events.append(m.Ended(key, str(error), self._sizing.live_bytes, "too_long"))
            return False
        return True

    def _admit_in_order(self, requests: Iterable[m.Prefill | m.Generate]) -> tuple[m.Admit, ...]:
        admitted = []
        for request in requests:
            # Only a release or newly cached blocks make room, so a long prompt is not matched again at every step.
            if len(self._holdings) >= self._sizing.max_requests or request.key == self._refused:
                break
            computes = isinstance(request, m.Prefill) or not request.sender
            if computes and self._gains_by_waiting(request):
                continue
            if not (admit := self._admit(request, computes)):
                self._refused = request.key
                break
            admitted.append(admit)
        return tuple(admitted)

    def _gains_by_waiting(self, request: m.Prefill | m.Generate) -> bool:
        size = self._options.block_size
        return self._options.reuse and any(each.will_cache_for(request, size) for each in self._prompts.values())

    def _admit(self, request: m.Prefill | m.Generate, computes: bool) -> m.Admit | None:
        key, prompt = request.key, request.prompt
        tokens = self._sizing.tokens(len(prompt), request.max_tokens if isinstance(request, m.Generate) else 1)
        for replica in self._replicas_for(request):
            if holding := self._sizing.allocators[replica].admit(key, prompt, tokens, request.salt, computes):
                self._holdings[key], self._replicas[key] = holding, replica
                if computes:
                    self._prompts[key] = Prompt(request, holding.hit)
                return m.Admit(key, len(prompt), holding.hit, replica)
        return None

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

    def _end(self, key: str, error: Exception | None = None) -> None:
        self._prompts.pop(key, None)
        if holding := self._holdings.pop(key, None):
            self._sizing.allocators[self._replicas.pop(key)].release(holding)
        self._refused = None
        self._release.append(key)
        cause = cause_of(error) if error else ""
        self._events.append(m.Ended(key, str(error) if error else None, self._sizing.live_bytes, cause))

    def _flush(self) -> None:
        if self._events:
            self._emit(*drain(self._events))


def drain(items: list[T]) -> tuple[T, ...]:
    drained = tuple(items)
    items.clear()
    return drained
