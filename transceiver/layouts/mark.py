"""How much of a request's cache exists."""

from dataclasses import dataclass

Numbers = tuple[int, int, int]

PAST_THE_END = 1 << 62


@dataclass(frozen=True)
class Mark:
    """Every layer has its KV below `tokens`, and the first `layers` are ahead: they have theirs below `through`.

    Where `through` is past the request's end, those layers are complete, with their states. Layers that follow the
    model's last count as one more.
    """

    tokens: int = 0
    layers: int = 0
    through: int = PAST_THE_END

    @property
    def numbers(self) -> Numbers:
        return self.tokens, self.layers, self.through

    def fits(self, length: int) -> bool:
        """Whether a request of that many tokens can have this mark."""
        return 0 <= self.tokens <= length and 0 <= self.layers <= PAST_THE_END and 0 <= self.through <= PAST_THE_END

    def within(self, other: "Mark") -> bool:
        return self.tokens <= other.tokens and self._is_overtaken(other.tokens, other)

    def join(self, other: "Mark") -> "Mark":
        """All of this mark, and as much of the other as one mark can say beside that."""
        tokens = max(self.tokens, other.tokens)
        ahead = other if self._is_overtaken(tokens, other) else self
        return Mark(tokens, ahead.layers, ahead.through)

    def _is_overtaken(self, tokens: int, other: "Mark") -> bool:
        """Whether our layers that are ahead have nothing beyond those tokens, or beyond the other's that are ahead."""
        behind_its_layers = self.layers <= other.layers and self.through <= other.through
        return not self.layers or self.through <= tokens or behind_its_layers
