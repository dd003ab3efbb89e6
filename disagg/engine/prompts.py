"""The prompts that a worker is computing, and how they share a step's budget of tokens."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from disagg.engine import messages as m


@dataclass(eq=False)
class Prompt:
    request: m.Prefill | m.Generate
    scheduled: int
    """How many of its tokens are cached, or in steps so far."""
    started: float = 0.0

    @property
    def left(self) -> int:
        return len(self.request.prompt) - self.scheduled

    def will_cache_for(self, other: m.Prefill | m.Generate, block_size: int) -> bool:
        """Whether it has yet to compute at least half of the other's prompt, which that should then wait for.

        The other waits only while the tokens that the two share are computed, as it would on its own.
        """
        ours, theirs = self.request.prompt, other.prompt
        reach = -(-max(len(theirs) // 2, self.scheduled + 1) // block_size) * block_size
        if self.request.salt != other.salt or reach >= len(theirs) or ours[:block_size] != theirs[:block_size]:
            return False
        return ours[:reach] == theirs[:reach]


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
