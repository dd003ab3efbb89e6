"""Which requests are sent, and when."""

import math
import random
import re
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self

import numpy as np

from disagg.errors import DisaggError

AT_ONCE, ONE_AT_A_TIME = math.inf, 0.0
"""The two ends of the scale of rates."""
WARM_UP_REQUESTS = 4
_LONGEST_PROMPT = 1 << 24
_SPECIAL_IDS = 16
"""Many vocabularies begin with markers, such as an image's, that a plain prompt must not have."""


@dataclass(frozen=True)
class Load:
    """The seed fixes lengths and arrivals, so that servers can be compared. It does not fix the prompts' tokens."""

    rate: float
    requests: int
    prompt_tokens: int
    answer_tokens: int
    longest_prompt_tokens: int | None = None
    """With this, lengths are log-uniform from `prompt_tokens` up to it."""
    seed: int = 0

    def lengths(self) -> list[int]:
        rng = random.Random(f"lengths {self.seed}")
        ratio = (self.longest_prompt_tokens or self.prompt_tokens) / self.prompt_tokens
        return [round(self.prompt_tokens * ratio ** rng.random()) for _ in range(self.requests)]

    def arrivals(self) -> list[float]:
        """Seconds from the start. Every rate has the same pattern, stretched."""
        rng = random.Random(f"arrivals {self.seed}")
        return [0.0, *accumulate(rng.expovariate(1) / self.rate for _ in range(self.requests - 1))]

    def warm_up(self) -> Self:
        return replace(self, rate=AT_ONCE, requests=WARM_UP_REQUESTS)


def fresh_prompt(tokens: int, vocab_size: int) -> list[int]:
    """It is drawn from the system's entropy, so no earlier round or run has left it in a prefix cache."""
    return np.random.default_rng().integers(min(_SPECIAL_IDS, vocab_size // 2), vocab_size, tokens).tolist()


def parse_lengths(text: str) -> tuple[int, int | None]:
    """The shortest length, and the longest if it is a range."""
    if match := re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", text.strip()):
        shortest, longest = int(match[1]), int(match[2] or match[1])
        if 1 <= shortest <= longest <= _LONGEST_PROMPT:
            return shortest, longest if longest > shortest else None
    raise DisaggError(
        f"--tokens {text[:40]!r} is not a length from 1 to {_LONGEST_PROMPT}, or a rising range of them; "
        "give one like 512 or 100-16000"
    )
