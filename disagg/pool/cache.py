"""Every block and state of a worker, as rank 0 sees them: who holds each, which are cached, and where."""

from itertools import count

from disagg.pool import orders as o
from disagg.pool.capacity import Counts, Fits
from disagg.pool.tier import Tier
from disagg.pool.tree import Item, Node
from transceiver import CacheSpec


class Cache:
    """`fixed` is what the ranks keep for themselves. With `snapshots`, KV is useless unless a snapshot follows it."""

    def __init__(
        self, spec: CacheSpec, block_size: int, device: Fits, host: Fits, fixed: Counts, snapshots: bool
    ) -> None:
        self.root = Node()
        self.orders = o.Orders()
        self.device, self.host = Tier(device, fixed), Tier(host, [0] * len(fixed))
        self.live = [0] * len(fixed)
        self.shared = [0] * len(fixed)
        """The holds beyond each item's first."""
        self._groups, self._block_size = spec.groups, block_size
        self._states = [g for g, group in enumerate(spec.groups) if snapshots and not group.per_token]
        self._fresh = [count() for _ in fixed]
        self._spare: list[list[int]] = [[] for _ in fixed]

    def take(self, group: int, number: int = 1) -> list[Item]:
        """New items, held once. The caller has made sure that evicting can make room."""
        self._make_room(group, number)
        spare, fresh = self._spare[group], self._fresh[group]
        items = [Item(group, spare.pop() if spare else next(fresh), holders=1) for _ in range(number)]
        self.device.used[group] += number
        self.live[group] += number
        self.orders.add(o.TAKE, group, *(item.number for item in items))
        return items

    def hold(self, items: list[Item]) -> None:
        """Hold cached items, and bring back those on the host."""
        for item in items:
            (self.shared if item.holders else self.live)[item.group] += 1
            item.holders += 1
            self._tier(item).withdraw(item)
        away = [item for item in items if item.on_host]
        for group in {item.group for item in away}:
            returning = [item for item in away if item.group == group]
            self._make_room(group, len(returning))
            for item in returning:
                self._move(item, o.RESTORE)

    def let_go(self, item: Item, worth: float = 1.0) -> None:
        item.holders -= 1
        item.worth = worth
        (self.shared if item.holders else self.live)[item.group] -= 1
        if item.holders:
            return
        if item.node:
            self.device.offer(item)
        else:
            self._free(item)

    def attach(self, item: Item, node: Node) -> None:
        """Cache an item whose bytes have been written. It replaces any twin."""
        if twin := node.items.get(item.group):
            self.detach(twin)
        item.node, node.items[item.group] = node, item

    def detach(self, item: Item) -> None:
        assert item.node
        del item.node.items[item.group]
        item.node = None
        if not item.holders:
            self._free(item)

    def prune(self, node: Node | None) -> None:
        """Drop the end of a path for as long as no hit could end there."""
        while node and node.parent and not node.children and not node.growing:
            if node.items and all(group in node.items for group in self._states):
                return
            node = self._cut(node)

    def _tier(self, item: Item) -> Tier:
        return self.host if item.on_host else self.device

    def _make_room(self, group: int, number: int) -> None:
        while not self.device.has_room(group, number):
            victim = self.device.victim()
            assert victim, "admission promised memory that the pool does not have"
            self._evict(victim)

    def _evict(self, item: Item) -> None:
        """To the host if it can be made to fit there. Making room there may drop the item's own prefix."""
        if self.host.fits([group == item.group for group in range(len(self._groups))]):
            while item.node and not self.host.has_room(item.group, 1) and (victim := self.host.victim()):
                self._drop(victim)
        if item.node and self.host.has_room(item.group, 1):
            self._move(item, o.OFFLOAD)
            self.host.offer(item)
        elif item.node:
            self._drop(item)

    def _drop(self, item: Item) -> None:
        node, group = item.node, self._groups[item.group]
        assert node
        if group.per_token and not group.window:
            # Nothing after a missing block can be hit, snapshots included.
            self.prune(self._cut(node))
        else:
            self.detach(item)
            # A snapshot is no use without the window before it.
            reach = node.below(-(-group.window // self._block_size)) if self._states else []
            for later in reach:
                for snapshot in [later.items[g] for g in self._states if g in later.items]:
                    self.detach(snapshot)
            for each in (*reversed(reach), node):
                self.prune(each)

    def _cut(self, top: Node) -> Node | None:
        """Returns its parent."""
        parent = top.parent
        for node in top.cut():
            for item in list(node.items.values()):
                self.detach(item)
        return parent

    def _move(self, item: Item, action: int) -> None:
        self._tier(item).used[item.group] -= 1
        item.on_host = action == o.OFFLOAD
        self._tier(item).used[item.group] += 1
        self.orders.add(action, item.group, item.number)

    def _free(self, item: Item) -> None:
        self._tier(item).withdraw(item)
        self._tier(item).used[item.group] -= 1
        self._spare[item.group].append(item.number)
        self.orders.add(o.FORGET if item.on_host else o.FREE, item.group, item.number)
