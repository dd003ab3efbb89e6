"""What rank 0 of either worker decides alike: whom to admit, what a step holds, and when a request is over.

No tensor appears here. Several steps may be running. Every rank takes them in order, so the pool's books treat a step
as done once it is sent, and only its samples must be waited for.
"""

import time
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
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
from transceiver import Cancelled

Emit = Callable[..., None]
"""Sends any number of events."""
T = TypeVar("T")

ABORTED = Cancelled("aborted")
_AFFINITY = 4
_NOTHING = m.Step()


class Scheduler(ABC):
    """A prompt is admitted when it first gets tokens of a step, so one that only waits holds no memory anywhere.

    No request is admitted past an older one for which there was no room, so that a long one does not starve.
    """

    def __init__(self, sizing: Sizing, options: Options, emit: Emit) -> None:
        self._sizing, self._options, self._emit = sizing, options, emit
        self._waiting: dict[str, m.Prefill | m.Generate] = {}
        """Those that have not been admitted, oldest first."""
        self._prompts: dict[str, Prompt] = {}
        """Those that are computed here, admitted or not, oldest first."""
        self._holdings: dict[str, Holding] = {}
        self._replicas: dict[str, int] = {}
        self._running: deque[m.Step] = deque()
        """The steps with rows whose samples have not come."""
        self._admitted: list[m.Admit] = []
        self._release: list[str] = []
        self._events: list[m.Event] = []
        self._refused = ""
        """The oldest waiting request for which there was no room."""
        self._more_room = False
        """Whether a release or newly cached blocks have come since. Until then its prompt is not matched again."""

    @abstractmethod
    def submit(self, command: m.Command) -> None: ...

    def steps(self) -> Iterator[m.Step]:
        """All that can be sent now. Send each before asking for the next, and ask until there is none."""
        while True:
            self._hear_transfers()
            self._flush()
            self._admit_offered()
            rows = (*self._answer_rows(), *self._prompt_rows()) if self._has_room() else ()
            step = self._complete(m.Step(release=drain(self._release), admit=drain(self._admitted), rows=rows))
            if step == _NOTHING:
                return
            if rows:
                self._running.append(step)
            yield replace(step, orders=self._orders())
            # This takes milliseconds for a long prompt, so it follows the sending. Its orders go with the next step.
            for row in rows:
                # Of an answer's row only the first token is sure to stay.
                written = row.start + (len(row.ids) if row.prompt else 1)
                self._allocator(row.key).settle(self._holdings[row.key], written)
                self._more_room |= row.prompt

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
    def _prefilled(self, first: m.Token) -> None: ...

    def _admit_offered(self) -> None:  # noqa: B027
        """Admit the requests whose caches come from elsewhere."""

    def _answer_rows(self) -> list[m.Row]:
        return []

    def _decoded(self, row: m.Row, chosen: list[m.Sample], batch_size: int) -> None:
        raise NotImplementedError

    def _complete(self, step: m.Step) -> m.Step:
        """Add what only one role has."""
        return step

    def _has_room(self) -> bool:
        """Each stage has a step, and a single stage has a second one waiting behind it.

        A step with prompts takes long, so the next is held back for those that come meanwhile, unless it is full.
        """
        if not len(self._running) == self._sizing.stages == 1:
            return len(self._running) < self._sizing.stages
        full = sum(prompt.left for prompt in self._prompts.values()) >= self._options.step_tokens
        return full or not self._running[0].rows[-1].prompt

    def _prompt_rows(self) -> list[m.Row]:
        """Admission shows how much of a prompt is cached, so the budget is shared anew after each."""
        options, passed_over = self._options, set[Prompt]()
        while True:
            keys = {*self._holdings, *self._admissible()}
            prompts = (prompt for key, prompt in self._prompts.items() if key in keys and prompt not in passed_over)
            chunks = share(prompts, options.step_tokens, options.max_batch_size)
            if not (new := next((prompt for prompt, _ in chunks if prompt.request.key in self._waiting), None)):
                return [self._prompt_row(*chunk) for chunk in chunks]
            if self._gains_by_waiting(new) or not self._admit(new.request):
                passed_over.add(new)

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

    def _arrive(self, request: m.Prefill | m.Generate) -> bool:
        """Queue a request, unless it could never be admitted."""
        key, prompt = request.key, request.prompt
        computes = isinstance(request, m.Prefill) or not request.sender
        try:
            self._sizing.check_request(len(prompt), _max_tokens(request), computes)
        except DisaggError as error:
            self._events.append(m.Ended(key, str(error), self._sizing.live_bytes, "too_long"))
            return False
        self._waiting[key] = request
        if computes:
            cached = max(allocator.cached_tokens(prompt[:-1], request.salt) for allocator in self._sizing.allocators)
            self._prompts[key] = Prompt(request, cached)
        return True

    def _admissible(self) -> list[str]:
        keys = list(self._waiting)
        if self._refused not in self._waiting:
            return keys
        older = keys[: keys.index(self._refused)]
        return [*older, self._refused] if self._more_room else older

    def _gains_by_waiting(self, new: Prompt) -> bool:
        admitted = (prompt for key, prompt in self._prompts.items() if key in self._holdings)
        return self._options.reuse and any(each.will_cache_for(new, self._options.block_size) for each in admitted)

    def _admit(self, request: m.Prefill | m.Generate) -> bool:
        key, prompt, sizing = request.key, request.prompt, self._sizing
        tokens = sizing.tokens(len(prompt), _max_tokens(request))
        for replica in self._replicas_for(request) if len(self._holdings) < sizing.max_requests else ():
            if holding := sizing.allocators[replica].admit(key, prompt, tokens, request.salt, key in self._prompts):
                del self._waiting[key]
                self._holdings[key], self._replicas[key] = holding, replica
                self._admitted.append(m.Admit(key, len(prompt), holding.hit, replica))
                if key in self._prompts:
                    self._prompts[key].scheduled = holding.hit
                return True
        self._refused, self._more_room = key, False
        return False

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
        self._waiting.pop(key, None)
        self._prompts.pop(key, None)
        if holding := self._holdings.pop(key, None):
            self._sizing.allocators[self._replicas.pop(key)].release(holding)
        self._more_room = True
        self._release.append(key)
        cause = cause_of(error) if error else ""
        self._events.append(m.Ended(key, str(error) if error else None, self._sizing.live_bytes, cause))

    def _flush(self) -> None:
        if self._events:
            self._emit(*drain(self._events))


def _max_tokens(request: m.Prefill | m.Generate) -> int:
    return request.max_tokens if isinstance(request, m.Generate) else 1


def drain(items: list[T]) -> tuple[T, ...]:
    drained = tuple(items)
    items.clear()
    return drained
