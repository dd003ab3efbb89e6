"""A transfer as plain (source, destination, length) runs, which is what NIXL takes."""

from collections.abc import Sequence

import numpy as np

from transceiver.layouts.plan import Piece
from transceiver.memory.placement import Placement
from transceiver.memory.tables import Ints, Tables

Side = tuple[Placement, Tables]


def fragments(pieces: Sequence[Piece], source: Side, destination: Side, tokens: int) -> Ints:
    """The fewest runs that move these pieces between two of our pools with equal block sizes."""
    runs = np.concatenate([_runs(piece, source, destination, tokens) for piece in pieces])
    runs = runs[np.argsort(runs[:, 1], kind="stable")]
    joined = (runs[1:, :2] == runs[:-1, :2] + runs[:-1, 2:]).all(1)
    firsts = np.flatnonzero(np.concatenate(([True], ~joined)))
    return np.column_stack((runs[firsts, :2], np.add.reduceat(runs[:, 2], firsts)))


def _runs(piece: Piece, source: Side, destination: Side, tokens: int) -> Ints:
    group = source[0].shard.spec.groups[piece.group]
    component, block_size = group.components[piece.component], source[0].regions[piece.group].block_size
    first, last = (group.first_token(tokens), tokens) if group.per_token else (0, 1)
    blocks = np.arange(first // block_size, -(-last // block_size))
    skipped = np.maximum(first - blocks * block_size, 0) * component.unit_bytes
    lengths = np.minimum(block_size, last - blocks * block_size) * component.unit_bytes - skipped
    sides = []
    for placement, tables in (source, destination):
        shard, region = placement.shard, placement.regions[piece.group]
        view = region.views[shard.layers_of(group).index(piece.layer)][piece.component]
        units = piece.first - shard.units(group, component).start + np.arange(piece.units)
        starts = blocks * region.pages_per_block * view.page_stride + (view.offset + units * view.strides[0])[:, None]
        sides.append(
            ((starts + skipped).ravel(), view.page_stride, tables[piece.group].astype(np.int64), placement.addresses[0])
        )

    # Lay the units' runs end to end, and cut wherever one of them crosses a page on either side.
    lengths = np.tile(lengths, piece.units)
    begins = np.cumsum(lengths) - lengths
    cuts = [begins]
    for starts, page, _, _ in sides:
        for crossing in range(1, int(lengths.max()) // page + 2):
            into = crossing * page - starts % page
            cuts.append((begins + into)[into < lengths])
    edges = np.unique(np.concatenate(cuts))
    run = np.searchsorted(begins, edges, "right") - 1
    addresses = []
    for starts, page, table, base in sides:
        number, inner = np.divmod(starts[run] + edges - begins[run], page)
        addresses.append(base + table[number] * page + inner)
    return np.column_stack((*addresses, np.diff(edges, append=lengths.sum())))
