"""From the moments at which tokens came to the figures that are reported."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np


@dataclass(frozen=True)
class Answer:
    """Its times are `time.monotonic()`'s."""

    due: float
    """When the request was to be sent, so that a late client hides no wait."""
    times: Sequence[float]
    """When each chunk that held tokens came."""
    tokens: int

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.due

    @property
    def between_tokens_seconds(self) -> float:
        return (self.times[-1] - self.times[0]) / max(self.tokens - 1, 1)


@dataclass(frozen=True)
class Figures:
    first_token_seconds: float
    first_token_p99_seconds: float
    between_tokens_seconds: float
    """The median of the requests' own means."""
    between_tokens_p99_seconds: float
    """Of all the gaps between chunks, where a stall shows that a mean would hide."""
    median_gap_seconds: float
    all_done_seconds: float
    requests_per_second: float
    tokens_per_second: float


def summarize(answers: Sequence[Answer]) -> Figures:
    firsts = [answer.first_token_seconds for answer in answers]
    gaps = [later - earlier for answer in answers for earlier, later in pairwise(answer.times)] or [0.0]
    seconds = max(answer.times[-1] for answer in answers) - min(answer.due for answer in answers)
    return Figures(
        first_token_seconds=percentile(firsts, 50),
        first_token_p99_seconds=percentile(firsts, 99),
        between_tokens_seconds=percentile([answer.between_tokens_seconds for answer in answers], 50),
        between_tokens_p99_seconds=percentile(gaps, 99),
        median_gap_seconds=percentile(gaps, 50),
        all_done_seconds=seconds,
        requests_per_second=len(answers) / seconds,
        tokens_per_second=sum(answer.tokens for answer in answers) / seconds,
    )


def percentile(values: Sequence[float], percent: float) -> float:
    return float(np.percentile(values, percent))
