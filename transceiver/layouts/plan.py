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
    """Give every destination element exactly one source. The ranks are the first replica's, and stand for any's."""
    pieces: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    senders, receivers = source.shards(spec), destination.shards(spec)
    for g, group in enumerate(spec.groups):
        sending, receiving = _first_ranks(group, senders), _first_ranks(group, receivers)
        stages = [(first, list(layers)) for first, layers in groupby(group.layers, sending.__getitem__)]
        for (deal, *sides), (c, component) in product(_deals(group, senders, receivers), enumerate(group.components)):
            for (first, layers), (units, holders, readers) in product(stages, _spans(group, component, *sides)):
                # Holders take equal, consecutive shares of the work, so equal layouts pair rank with rank.
                work = list(product(readers, layers))
                for index, (reader, layer) in enumerate(work):
                    pair = (first + holders[index * len(holders) // len(work)], receiving[layer] + reader)
                    pieces[pair].append(Piece(layer, g, c, units.start, len(units), deal))
    return {pair: tuple(sorted(pieces[pair])) for pair in sorted(pieces)}


def _first_ranks(group: Group, shards: Sequence[Shard]) -> dict[int, int]:
    """For each of the group's layers, the first rank of the stage that holds it."""
    return {layer: shard.rank for shard in shards[:: shards[0].layout.width] for layer in shard.layers_of(group)}


def _deals(
    group: Group, senders: Sequence[Shard], receivers: Sequence[Shard]
) -> Iterator[tuple[Deal, list[Shard], list[Shard]]]:
    """Cut the tokens wherever a deal begins or ends; name the first stage's ranks that hold each cut, on each side."""
    sides = [[shard for shard in side[: side[0].layout.width] if not shard.replica] for side in (senders, receivers)]
    deals = {side[0].deal(group) for side in sides} - {EVERY_TOKEN}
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
    """How many bytes some pieces have, for a request of any length."""

    def __init__(self, spec: CacheSpec, pieces: Sequence[Piece]) -> None:
        self._state_bytes = 0
        token_bytes = Counter[tuple[int, Deal]]()
        for piece in pieces:
            group = spec.groups[piece.group]
            size = piece.units * group.components[piece.component].unit_bytes
            if group.per_token:
                token_bytes[group.window, piece.deal] += size
            else:
                self._state_bytes += size
        self._every_token_bytes = token_bytes.pop((0, EVERY_TOKEN), 0)
        self._some_tokens = [(window, deal, size) for (window, deal), size in token_bytes.items()]

    def __call__(self, tokens: int, have: int = 0) -> tuple[int, int]:
        """KV bytes and state bytes, for a receiver that has the first `have` tokens."""
        kv_bytes = self._every_token_bytes * (tokens - have)
        for window, deal, size in self._some_tokens:
            first = max(have, tokens - window) if window else have
            kv_bytes += size * (deal.below(tokens) - deal.below(first))
        return kv_bytes, self._state_bytes
