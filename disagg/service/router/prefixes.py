"""Which prompts a worker has been sent, and so may have cached. This only steers: a worker compares the tokens."""

from bisect import bisect_left
from collections.abc import Sequence

_BLOCK_TOKENS, _REMEMBERED_BLOCKS = 16, 1 << 16


def prefix_hashes(prompt: tuple[int, ...] | bytes, salt: str = "", block: int = _BLOCK_TOKENS) -> list[int]:
    """One for each whole block of tokens or of text, and all that comes before it."""
    hashes = [hash(salt)]
    for start in range(0, len(prompt) - block + 1, block):
        hashes.append(hash((hashes[-1], prompt[start : start + block])))
    return hashes[1:]


class Prefixes:
    """At least the last `capacity` blocks. It forgets its older half at once, so that it need keep no order."""

    def __init__(self, capacity: int = _REMEMBERED_BLOCKS) -> None:
        self._capacity = capacity
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, hashes: Sequence[int]) -> None:
        if len(self._newer) >= self._capacity:
            self._older, self._newer = self._newer, set()
        self._newer.update(hashes)

    def share(self, hashes: Sequence[int]) -> float:
        """How much of a prompt is known, from 0 to 1."""
        # Prompts are kept and forgotten whole, so the known blocks come first.
        known = bisect_left(hashes, True, key=lambda each: each not in self._newer and each not in self._older)
        return known / max(len(hashes), 1)
