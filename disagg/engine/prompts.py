"""The prompts that a worker is computing, and how they share a step's budget of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import starmap, takewhile
from operator import eq

from disagg.engine import messages as m


@dataclass(eq=False)
class Prompt:
    request: m.Prefill | m.Generate
    scheduled: int
    """How many of its tokens are cached, or in steps so far."""
    started: float = 0.0
    _shared: dict[str, int] = field(default_factory=dict)
    """For each waiting request, how many tokens of whole blocks the two begin with alike."""

    @property
    def left(self) -> int:
        return len(self.request.prompt) - self.scheduled

    def will_cache_for(self, other: m.Prefill | m.Generate, block_size: int) -> bool:
        """Whether it is still computing a prefix that is over half of the other's prompt, which should then wait.

        The other waits only while the tokens that the two share are computed, as it would on its own.
        """
        if other.key not in self._shared:
            pairs = zip(self.request.prompt, other.prompt if other.salt == self.request.salt else (), strict=False)
            tokens = min(sum(takewhile(bool, starmap(eq, pairs))), len(other.prompt) - 1)
            self._shared[other.key] = tokens // block_size * block_size
        return self._shared[other.key] > max(self.scheduled, len(other.prompt) // 2)


def share(prompts: Iterable[Prompt], budget: int, most: int) -> Sequence[tuple[Prompt, int]]:
    """How many tokens each gets in a step of at most that many prompts. They are given oldest first.

    The oldest is sure of half the budget, so it never starves. The rest goes to those with the least left, so a short
    prompt never waits for a long one.
    """
    waiting = [prompt for prompt in prompts if prompt.left]
    counts = {oldest: min(oldest.left, -(-budget // 2)) for oldest in waiting[:1]}
    budget -= sum(counts.values())
    for prompt in sorted(waiting, key=lambda prompt: prompt.left):
        if budget and (prompt in counts or len(counts) < most):
            more = min(prompt.left - counts.get(prompt, 0), budget)
            counts[prompt] = counts.get(prompt, 0) + more
            budget -= more
    return list(counts.items())
