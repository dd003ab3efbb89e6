"""Who sends what to whom: the intersection of the two layouts' shards."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import groupby, pairwise, product
from math import lcm
from typing import NamedTuple

from transceiver.errors import SetupError
from transceiver.layouts.cache import CacheSpec, Component, Group
from transceiver.layouts.layout import EVERY_TOKEN, Deal, Layout, Shard

MAX_DEALS = 1024


class Piece(NamedTuple):
    """A range of one component's units in one layer, at some of the tokens. `group` and `component` are indexes."""

    layer: int
    group: int
    component: int
    first: int
    units: int
    deal: Deal = EVERY_TOKEN


Plan = Mapping[tuple[int, int], tuple[Piece, ...]]
"""The pieces for each (source rank, destination rank) that has any, in layer order."""


@lru_cache(maxsize=64)
def plan(spec: CacheSpec, source: Layout, destination: Layout) -> Plan:
    """Give every destination element exactly one source. It is for the first replicas, and serves any two."""
    pieces: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    senders, receivers = source.shards(spec), destination.shards(spec)
    for g, group in enumerate(spec.groups):
        sending, receiving = (
            {layer: shard.rank for shard in side[:: side[0].layout.width] for layer in shard.layers_of(group)}
            for side in (senders, receivers)
        )
        stages = [(first, list(layers)) for first, layers in groupby(group.layers, sending.__getitem__)]
        for (deal, *sides), (c, component) in product(_deals(group, senders, receivers), enumerate(group.components)):
            for (first, layers), (units, holders, readers) in product(stages, _spans(group, component, *sides)):
                # Copies take equal, consecutive shares of the work, so equal layouts pair rank with rank.
                work = list(product(readers, layers))
                for index, (reader, layer) in enumerate(work):
                    pair = (first + holders[index * len(holders) // len(work)], receiving[layer] + reader)
                    pieces[pair].append(Piece(layer, g, c, units.start, len(units), deal))
    return {pair: tuple(sorted(pieces[pair])) for pair in sorted(pieces)}


def _deals(
    group: Group, senders: Sequence[Shard], receivers: Sequence[Shard]
) -> Iterator[tuple[Deal, list[Shard], list[Shard]]]:
    """Cut the tokens wherever a deal begins or ends; name the first stage's ranks that hold each cut, on each side."""
    sides = [[shard for shard in side[: side[0].layout.width] if not shard.replica] for side in (senders, receivers)]
    deals = [deal for side in sides if (deal := side[0].deal(group)) != EVERY_TOKEN]
    if not deals:
        yield EVERY_TOKEN, sides[0], sides[1]
        return
    period = lcm(*(deal.period for deal in deals))
    if period // min(deal.length for deal in deals) > MAX_DEALS:
        raise SetupError(
            f"the two sides' blocks line up only every {period} tokens; choose a cp_block nearer the other"
        )
    for start, stop in pairwise(sorted({edge for deal in deals for edge in range(0, period + 1, deal.length)})):
        holders, readers = ([shard for shard in side if shard.deal(group).has(start)] for side in sides)
        yield Deal(period, start, stop - start), holders, readers


def _spans(
    group: Group, component: Component, senders: Sequence[Shard], receivers: Sequence[Shard]
) -> Iterator[tuple[range, list[int], list[int]]]:
    """Cut the units wherever a shard begins or ends; name the ranks that hold and that read each span."""
    held, read = ({shard.rank: shard.units(group, component) for shard in side} for side in (senders, receivers))
    edges = {edge for units in (*held.values(), *read.values()) for edge in (units.start, units.stop)}
    for start, stop in pairwise(sorted(edges)):
        holders, readers = ([rank for rank, units in side.items() if start in units] for side in (held, read))
        yield range(start, stop), holders, readers


class Volume:
    """The size of some pieces."""

    def __init__(self, spec: CacheSpec, pieces: Sequence[Piece]) -> None:
        sizes = Counter[tuple[int, Deal]]()
        for piece in pieces:
            component = spec.groups[piece.group].components[piece.component]
            sizes[piece.group, piece.deal] += piece.units * component.unit_bytes
        self._sizes = [(spec.groups[g], deal, size) for (g, deal), size in sizes.items()]

    def __call__(self, tokens: int, have: int = 0) -> tuple[int, int]:
        """KV bytes and state bytes, for a receiver that has the first `have` tokens."""
        total = [0, 0]
        for group, deal, size in self._sizes:
            total[not group.per_token] += size * deal.share(group, tokens, have)
        return total[0], total[1]
