"""What rank 0 tells every rank to do with its pages. A block or a state is named by its group and a number."""

from dataclasses import dataclass

TAKE, FREE, OFFLOAD, RESTORE, FORGET, COPY, BIND = range(7)


@dataclass(frozen=True)
class Order:
    """TAKE and FREE pages; OFFLOAD to the host, RESTORE from it and FORGET there; COPY the first to the second.

    BIND makes them the blocks of the request `key`, from its block `first` on.
    """

    action: int
    group: int
    numbers: tuple[int, ...]
    key: str = ""
    first: int = 0


class Orders:
    """Keeps orders in sequence, and joins neighbours of one kind so that they take one operation."""

    def __init__(self) -> None:
        self._orders: list[tuple[tuple[int, int, str], int, list[int]]] = []
        self._leaving: set[int] = set()
        """The numbers in the last order, if that is an OFFLOAD."""

    def add(self, action: int, group: int, *numbers: int, key: str = "", first: int = 0) -> None:
        at = len(self._orders)
        # With the host full, every offload follows a drop. The drops go first, so that the offloads stay one launch.
        if action in (FREE, FORGET) and at and self._orders[-1][0][0] == OFFLOAD and self._leaving.isdisjoint(numbers):
            at -= 1
        kind, start, joined = self._orders[at - 1] if at else (None, 0, [])
        if kind == (action, group, key) and action != COPY and (action != BIND or start + len(joined) == first):
            joined.extend(numbers)
        else:
            self._orders.insert(at, ((action, group, key), first, list(numbers)))
            if action == OFFLOAD:
                self._leaving = set()
        if action == OFFLOAD:
            self._leaving.update(numbers)

    def drain(self) -> tuple[Order, ...]:
        orders, self._orders = self._orders, []
        return tuple(
            Order(action, group, tuple(numbers), key, first) for (action, group, key), first, numbers in orders
        )
