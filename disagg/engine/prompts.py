"""The prompts that a worker is computing, and how they share a step's budget of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from operator import eq

from disagg.engine import messages as m


@dataclass(eq=False)
class Prompt:
    request: m.Prefill | m.Generate
    scheduled: int
    """How many of its tokens are cached, or in steps so far. Until it is admitted, this is a guess."""
    started: float = 0.0
    _shared: dict[str, int] = field(default_factory=dict)
    """For each waiting request, how many tokens of whole blocks the two begin with alike."""

    @property
    def left(self) -> int:
        return len(self.request.prompt) - self.scheduled

    def will_cache_for(self, other: "Prompt", block_size: int) -> bool:
        """Whether it is still computing a prefix that is over half of the other, which should then wait.

        The other never waits for a prompt that is much longer, since that may get no tokens for a long time.
        """
        ours, theirs = self.request, other.request
        if ours.salt != theirs.salt or self.left > 2 * len(theirs.prompt):
            return False
        if theirs.key not in self._shared:
            tokens = sum(takewhile(bool, map(eq, ours.prompt, theirs.prompt[:-1])))
            self._shared[theirs.key] = tokens // block_size * block_size
        return self._shared[theirs.key] > max(self.scheduled, len(theirs.prompt) // 2)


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
