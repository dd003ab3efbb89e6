"""N-gram drafts: guess that the text goes on as it did after the last time that it ended this way."""

from array import array
from collections.abc import Sequence

_LONGEST, _SHORTEST = 4, 2


class Text:
    """A request's tokens so far."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self._tokens = array("I", tokens)

    def append(self, token: int) -> None:
        self._tokens.append(token)

    def draft(self, count: int) -> list[int]:
        data, width = self._tokens.tobytes(), self._tokens.itemsize
        for length in range(_LONGEST, _SHORTEST - 1, -1):
            ending, end = data[-length * width :], len(data) - width
            while (found := data.rfind(ending, 0, max(end, 0))) >= 0:
                if found % width == 0:
                    # A short period repeats, so a loop of two tokens still gives a whole draft.
                    after = self._tokens[found // width + length :][:count]
                    return [after[index % len(after)] for index in range(count)]
                end = found + len(ending) - 1
        return []
