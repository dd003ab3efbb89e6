"""Finds the highest rate of requests that keeps limits on the first token and on the time between tokens."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from disagg.bench.serving.figures import Answer, Figures, percentile, summarize
from disagg.bench.serving.load import AT_ONCE, ONE_AT_A_TIME

_PRECISION = 1.05
"""The search ends when a rate that fails is within this factor of one that does not."""
_MOST_DOUBLINGS = 10
_LEAST_BUSY = 1 / 16
"""Below this share of what the server does one at a time, requests seldom meet, and a lower rate only takes longer."""


@dataclass(frozen=True)
class Trial:
    """Its two times are at the limits' percentile. It has no figures if the server turned a request away."""

    rate: float
    kept: bool
    first_token_seconds: float | None = None
    between_tokens_seconds: float | None = None
    figures: Figures | None = None


@dataclass(frozen=True)
class Limits:
    first_token_seconds: float | None
    between_tokens_seconds: float | None
    percentile: float
    """Of the requests. Each limit is held to it separately."""

    def judge(self, rate: float, answers: Sequence[Answer]) -> Trial:
        first = percentile([answer.first_token_seconds for answer in answers], self.percentile)
        between = percentile([answer.between_tokens_seconds for answer in answers], self.percentile)
        kept = first <= (self.first_token_seconds or math.inf) and between <= (self.between_tokens_seconds or math.inf)
        return Trial(rate, kept, first, between, summarize(answers))


async def highest_rate(attempt: Callable[[float], Awaitable[Trial]]) -> Trial | None:
    """The best trial that kept the limits, which may be `AT_ONCE` or `ONE_AT_A_TIME`. None if no trial did."""
    burst = await attempt(AT_ONCE)
    if burst.kept:
        return burst
    best = await attempt(ONE_AT_A_TIME)
    if not best.kept or not best.figures:
        return None
    lowest = _LEAST_BUSY * best.figures.requests_per_second
    rate = max((burst.figures or best.figures).requests_per_second, lowest)
    highest, failed = rate * 2**_MOST_DOUBLINGS, AT_ONCE
    while lowest <= rate <= highest and failed > _PRECISION * best.rate:
        trial = await attempt(rate)
        if trial.kept:
            best = trial
        else:
            failed = rate
        rate = _between(best.rate, failed)
    return best


def _between(kept: float, failed: float) -> float:
    if failed == AT_ONCE:
        return 2 * kept
    if kept == ONE_AT_A_TIME:
        return failed / 2
    return math.sqrt(kept * failed)
