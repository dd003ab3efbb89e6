"""Sees one prompt through to its last token, whichever workers fail before its first."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from disagg.service.errors import Failure
from disagg.service.router.attempt import Attempt, Chunk
from disagg.service.router.fleet import Fleet, Need
from disagg.service.router.metrics import Metrics
from disagg.service.router.peer import Peer

MAX_TRANSFERS, MAX_RECOMPUTES = 2, 2
"""A worker that refuses a request, because it is full or draining, does not use one up."""
WAIT_SECONDS, _POLL_SECONDS = 5.0, 0.1
_FINAL = ("invalid_request", "not_a_number")
_REFUSALS = ("overloaded", "draining", "too_long", "rejected")


class Job(Protocol):
    """What one engine's API asks of the workers."""

    @property
    def need(self) -> Need: ...

    @property
    def prompt_tokens(self) -> int: ...

    def run(self, attempt: Attempt) -> AsyncGenerator[Any, None]:
        """It yields chunks, or lists with an item for each token."""


class Dispatch:
    def __init__(self, fleet: Fleet, metrics: Metrics, job: Job, arrived: float) -> None:
        self._fleet, self._metrics, self._arrived = fleet, metrics, arrived
        self._job, self._need = job, job.need
        self._attempt: Attempt | None = None
        self._tried: list[tuple[Peer | None, Peer]] = []
        self._failures: Counter[Peer] = Counter()
        self._refusals: dict[Peer, Failure] = {}
        self._fallbacks: list[dict[str, Any]] = []
        self._last: Failure | None = None
        self._first_seconds: float | None = None
        self.generated = 0

    @property
    def prompt_tokens(self) -> int:
        return self._job.prompt_tokens

    @property
    def cached_tokens(self) -> int:
        return self._attempt.prefilled.cached_tokens if self._attempt and self._attempt.prefilled else 0

    async def outputs(self) -> AsyncGenerator[Any, None]:
        """What its job yields."""
        begun = False
        while True:
            attempt = self._attempt = await self._next_attempt()
            for peer in filter(None, (attempt.context, attempt.generation)):
                peer.chosen_for(self._need.hashes)
            try:
                async with aclosing(self._job.run(attempt)) as outputs:
                    async for output in outputs:
                        if not begun:
                            self._began(attempt, timed=not (isinstance(output, Chunk) and output.whole))
                        begun = True
                        tokens = output.tokens if isinstance(output, Chunk) else len(output)
                        self.generated += tokens
                        self._metrics.generated_tokens.inc(tokens)
                        yield output
                return
            except Failure as failure:
                self._failed(attempt, failure)
                if begun or failure.cause in _FINAL:
                    raise

    def summary(self) -> dict[str, Any]:
        """For the log."""
        line: dict[str, Any] = {"prompt_tokens": self.prompt_tokens, "cached_tokens": self.cached_tokens}
        line |= {"completion_tokens": self.generated, "fallbacks": self._fallbacks}
        if not (attempt := self._attempt):
            return line
        seconds = {"first_token": self._first_seconds}
        line |= {"context": attempt.context and attempt.context.name, "generation": attempt.generation.name}
        line |= {"route": attempt.route if attempt.context else "recompute", "transport": attempt.transport}
        if attempt.prefilled:
            seconds |= {"queued": attempt.prefilled.queued_seconds, "prefill": attempt.prefilled.seconds}
        if moved := attempt.committed:
            seconds |= {"waiting": moved.waiting_seconds, "moving": moved.moving_seconds}
            seconds |= {"handover": attempt.handover_seconds if self._first_seconds else None}
            line |= {kind: sum(getattr(flow, kind) for flow in moved.flows) for kind in ("kv_bytes", "state_bytes")}
        return line | {f"{name}_seconds": round(value, 6) for name, value in seconds.items() if value is not None}

    async def _next_attempt(self) -> Attempt:
        fleet, refused, deadline = self._fleet, self._refusals, time.monotonic() + WAIT_SECONDS
        recomputes = sum(context is None for context, _ in self._tried)

        def skip(context: Peer, generation: Peer) -> bool:
            return context in refused or generation in refused or (context, generation) in self._tried

        while recomputes < MAX_RECOMPUTES:
            if len(self._tried) < MAX_TRANSFERS and (pair := fleet.choose_pair(self._need, self._failures, skip)):
                return Attempt(pair.context, pair.generation)
            full = {peer.role: failure for peer, failure in refused.items() if failure.cause == "overloaded"}
            generation = fleet.choose_generation(self._need, self._failures, refused.__contains__)
            # If full context workers passed their prompts on, the generation workers would drown too.
            if "context" in full or (full and not generation):
                raise full.popitem()[1]
            if generation:
                if not self._fallbacks:
                    self._fallbacks.append({"cause": "no_pair"})
                return Attempt(None, generation)
            self._check_length()
            if time.monotonic() > deadline:
                raise Failure("no_worker", "no generation worker is ready; try again later")
            await asyncio.sleep(_POLL_SECONDS)
        assert self._last
        raise Failure(self._last.cause, f"{len(self._tried)} attempts failed, and the last because {self._last}")

    def _check_length(self) -> None:
        longest = max((peer.status.max_tokens for peer in self._fleet.usable("generation")), default=None)
        if longest is not None and self._need.prompt_tokens + self._need.max_tokens > longest:
            raise Failure(
                "too_long",
                f"a prompt of {self.prompt_tokens} tokens and {self._need.max_tokens} more is too long: "
                f"the workers' pools take {longest} together",
            )

    def _began(self, attempt: Attempt, timed: bool) -> None:
        self._first_seconds = time.monotonic() - self._arrived if timed else None
        self._metrics.first_token(attempt, self.prompt_tokens, self._first_seconds)
        if attempt.context:
            self._fleet.pair(attempt.context, attempt.generation).saw(attempt)

    def _failed(self, attempt: Attempt, failure: Failure) -> None:
        self._metrics.failures.labels(failure.cause).inc()
        peer, self._last = attempt.failed_at or attempt.generation, failure
        names = {"context": attempt.context and attempt.context.name, "generation": attempt.generation.name}
        self._fallbacks.append({"cause": failure.cause, "reported_by": peer.role, **names})
        if failure.cause in _REFUSALS:
            self._refusals[peer] = failure
        else:
            self._tried.append((attempt.context, attempt.generation))
            # Either end of a broken transfer may be the first to say so.
            self._failures.update([peer, *filter(None, (attempt.context, attempt.generation))])
