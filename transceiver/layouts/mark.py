"""How much of a request's cache exists."""

from dataclasses import dataclass

Numbers = tuple[int, int, int]

PAST_THE_END = 1 << 62


# Never change a mark. It is not frozen only because that would triple the time that making one takes.
@dataclass(slots=True, unsafe_hash=True)
class Mark:
    """Every layer has its KV below `tokens`, and the first `layers` are ahead: they have their KV below `through`.

    Where `through` is past the request's end, those layers are complete, with their states. All the layers that follow
    the model's last count as one more layer.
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
        """Whether the other mark includes all that this one does."""
        return self.tokens <= other.tokens and self._is_overtaken(other.tokens, other)

    def join(self, other: "Mark") -> "Mark":
        """All of this mark, and as much of the other as one mark can say beside that."""
        tokens = self.tokens if self.tokens > other.tokens else other.tokens
        ahead = other if self._is_overtaken(tokens, other) else self
        return ahead if ahead.tokens == tokens else Mark(tokens, ahead.layers, ahead.through)

    def _is_overtaken(self, tokens: int, other: "Mark") -> bool:
        """Whether this mark's leading layers have nothing beyond `tokens`, or beyond the other's leading layers."""
        if not self.layers or self.through <= tokens:
            return True
        return self.layers <= other.layers and self.through <= other.through
