"""Who sends what to whom: the intersection of the two layouts' shards."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, pairwise, product
from typing import NamedTuple

from transceiver.cache import CacheSpec, Component, Group
from transceiver.layout import Layout, Shard


class Piece(NamedTuple):
    """A range of one component's units in one layer. `group` and `component` index the description."""

    layer: int
    group: int
    component: int
    first: int
    units: int


Plan = Mapping[tuple[int, int], tuple[Piece, ...]]
"""The pieces for each (source rank, destination rank) that has any, in layer order."""


@lru_cache(maxsize=64)
def plan(spec: CacheSpec, source: Layout, destination: Layout) -> Plan:
    """Give every destination element exactly one source."""
    pieces: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    senders, receivers = source.shards(spec), destination.shards(spec)
    sending = {layer: shard.stage for shard in senders[:: source.tp] for layer in shard.layers}
    receiving = {layer: shard.stage for shard in receivers[:: destination.tp] for layer in shard.layers}
    for g, group in enumerate(spec.groups):
        for c, component in enumerate(group.components):
            spans = list(_spans(group, component, senders[: source.tp], receivers[: destination.tp]))
            stages = groupby(group.layers, sending.__getitem__)
            for (stage, layers), (units, holders, readers) in product([(s, list(ls)) for s, ls in stages], spans):
                # Replicas take equal, consecutive shares of the work, so equal layouts pair rank with rank.
                work = list(product(readers, layers))
                for index, (reader, layer) in enumerate(work):
                    holder = holders[index * len(holders) // len(work)]
                    pair = (stage * source.tp + holder, receiving[layer] * destination.tp + reader)
                    pieces[pair].append(Piece(layer, g, c, units.start, len(units)))
    return {pair: tuple(sorted(pieces[pair])) for pair in sorted(pieces)}


def _spans(
    group: Group, component: Component, senders: Sequence[Shard], receivers: Sequence[Shard]
) -> Iterator[tuple[range, list[int], list[int]]]:
    """Cut the units wherever a shard begins or ends; name the TP ranks that hold and that read each span."""
    held = [shard.units(group, component) for shard in senders]
    read = [shard.units(group, component) for shard in receivers]
    for start, stop in pairwise(sorted({edge for units in held + read for edge in (units.start, units.stop)})):
        holders = [rank for rank, units in enumerate(held) if start in units]
        readers = [rank for rank, units in enumerate(read) if start in units]
        yield range(start, stop), holders, readers


class Volume:
    """The size of some pieces."""

    def __init__(self, spec: CacheSpec, pieces: Sequence[Piece]) -> None:
        self._groups, self._bytes = spec.groups, [0] * len(spec.groups)
        for piece in pieces:
            self._bytes[piece.group] += piece.units * spec.groups[piece.group].components[piece.component].unit_bytes

    def __call__(self, tokens: int, have: int = 0) -> tuple[int, int]:
        """KV bytes and state bytes, for a receiver that has the first `have` tokens."""
        total = [0, 0]
        for group, size in zip(self._groups, self._bytes, strict=True):
            total[not group.per_token] += size * group.count(tokens, have)
        return total[0], total[1]
