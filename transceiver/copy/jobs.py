"""One pair of ranks' pieces, as the integer arrays that the copy kernels read.

Laid end to end, each in (unit, token, *shape) order, the pieces form a stream of bytes. Both ranks derive the same
stream from the plan, so a copy of any part of it is named by two marks and a byte range.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transceiver.memory import Placement, Tables
from transceiver.native import compiled
from transceiver.plan import Piece

Ints = NDArray[np.int64]
Marks = tuple[int, int, int, int, int]
Cut = tuple[Ints, Marks, int, int, int, Tables, int]
"""A `Copy` in the plain types that compiled code takes."""

# A job is a piece: UNITS x tokens x ROWS x COLUMNS runs of RUN contiguous bytes, and then its two sides.
LAYER, GROUP, PER_TOKEN, WINDOW, TOKEN_BYTES, ROWS, COLUMNS, RUN, SOURCE = range(9)
BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES, PAGES_PER_BLOCK, BLOCK_SIZE, UNIT, TOKEN, ROW, COLUMN, SIDE = range(11)
DESTINATION = SOURCE + SIDE
JOB = DESTINATION + SIDE
# A task is what one launch does of a job: bytes START to STOP of its TOKENS tokens from FIRST. Its byte 0 would lie at
# the address BUFFER, and its tables start at the two TABLE entries.
INDEX, FIRST, TOKENS, START, STOP, BUFFER, SOURCE_TABLE, DESTINATION_TABLE, TASK = range(9)

ALIGN = 16
"""The widest access of a kernel. A stream is cut only at multiples of it."""
_UNCUT = 2**31


@dataclass(frozen=True)
class Mark:
    """How much of a request exists: layers below `layers` are complete, and the rest have KV below `tokens`."""

    tokens: int = 0
    layers: int = 0

    def join(self, other: "Mark") -> "Mark":
        return Mark(max(self.tokens, other.tokens), max(self.layers, other.layers))

    def within(self, other: "Mark") -> bool:
        return self.tokens <= other.tokens and self.layers <= other.layers


class Span(NamedTuple):
    """Bytes `start` to `stop` of what a request of `tokens` gains from `since` to `until`."""

    tokens: int
    since: Mark
    until: Mark
    start: int
    stop: int


class Copy(NamedTuple):
    """One launch. A side with no tables is the transfer buffer at the address `buffer`."""

    jobs: "Jobs"
    span: Span
    source: Tables = ()
    destination: Tables = ()
    buffer: int = 0

    def cut(self) -> Cut:
        tokens, since, until, start, stop = self.span
        marks = (tokens, since.tokens, since.layers, until.tokens, until.layers)
        return self.jobs.array, marks, start, stop, self.buffer, self.source + self.destination, len(self.source)


class Jobs:
    """Pieces bound to their source, their destination or both. The side left out is a transfer buffer."""

    def __init__(self, pieces: Sequence[Piece], source: Placement | None, destination: Placement | None) -> None:
        self.packs, self.unpacks = destination is None, source is None
        self.array: Ints = np.array([_job(piece, source, destination) for piece in pieces], np.int64).reshape(-1, JOB)
        self._tables = sum(len(placement.regions) for placement in (source, destination) if placement)
        in_bytes = [side + c for side in (SOURCE, DESTINATION) for c in (BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES)]
        in_bytes += [side + c for side in (SOURCE, DESTINATION) for c in (UNIT, TOKEN, ROW, COLUMN)]
        self.width = gcd(ALIGN, int(np.gcd.reduce(self.array[:, [RUN, *in_bytes]], axis=None)))

    def span(self, tokens: int, since: Mark, until: Mark) -> Span:
        """All that lies between two marks."""
        size = _size(self.array, (tokens, since.tokens, since.layers, until.tokens, until.layers))
        return Span(tokens, since, until, 0, size)

    def nothing(self) -> Copy:
        """A copy of no bytes, which loads all the code that a real one runs."""
        return Copy(self, self.span(0, Mark(), Mark()), (np.empty(0, np.int32),) * self._tables)


def _job(piece: Piece, source: Placement | None, destination: Placement | None) -> list[int]:
    placements = [placement for placement in (source, destination) if placement]
    group = placements[0].shard.spec.groups[piece.group]
    component = group.components[piece.component]
    rows, columns = (1, *component.shape)[-2:]
    sides = [_side(piece, placement) if placement else [0] * SIDE for placement in (source, destination)]
    strided = [side for side, placement in zip(sides, (source, destination), strict=True) if placement]
    run = component.item_bytes
    if all(side[COLUMN] == run for side in strided) or columns == 1:
        run, columns = run * columns, 1
        if all(side[ROW] == run for side in strided):
            run, rows = run * rows, 1
    for side in strided:
        # The stride of an axis with one index must not narrow the kernel's accesses.
        side[ROW], side[COLUMN] = side[ROW] * (rows > 1), side[COLUMN] * (columns > 1)
    head = [
        piece.layer,
        piece.group,
        group.per_token,
        group.window,
        piece.units * component.unit_bytes,
        rows,
        columns,
        run,
    ]
    return head + sides[0] + sides[1]


def _side(piece: Piece, placement: Placement) -> list[int]:
    shard, region = placement.shard, placement.regions[piece.group]
    group = shard.spec.groups[piece.group]
    view = region.views[shard.layers_of(group).index(piece.layer)][piece.component]
    unit, token, *inner = view.strides
    skipped = piece.first - shard.units(group, group.components[piece.component]).start
    return [
        placement.addresses[view.arena] + view.base,
        view.page_stride,
        view.offset + skipped * unit,
        view.page_stride if region.pages_per_block > 1 else _UNCUT,
        region.pages_per_block,
        region.block_size,
        unit,
        token,
        *[0, *inner][-2:],
    ]


@compiled()
def _gained(job: Ints, marks: Marks) -> tuple[int, int]:
    """The first token and the count that a job gains between two marks. A state counts as one token."""
    tokens, since_tokens, since_layers, until_tokens, until_layers = marks
    whole = tokens if job[PER_TOKEN] else 1
    first = whole if job[LAYER] < since_layers else since_tokens * job[PER_TOKEN]
    last = whole if job[LAYER] < until_layers else until_tokens * job[PER_TOKEN]
    oldest = tokens - job[WINDOW] if job[WINDOW] else 0
    return max(first, oldest), max(last, oldest) - max(first, oldest)


@compiled()
def _size(jobs: Ints, marks: Marks) -> int:
    size = 0
    for job in jobs:
        size += _gained(job, marks)[1] * job[TOKEN_BYTES]
    return size


@compiled()
def tasks_and_tables(cut: Cut) -> tuple[Ints, NDArray[np.int32]]:
    """A task for each job that has bytes in the copy, and all the tables in one array."""
    jobs, marks, start, stop, buffer, tables, sources = cut
    starts = np.zeros(len(tables) + 1, np.int64)
    for index in range(len(tables)):
        starts[index + 1] = starts[index] + len(tables[index])
    joined = np.concatenate(tables)
    tasks = np.empty((len(jobs), TASK), np.int64)
    count = position = 0
    for index in range(len(jobs)):
        job, task = jobs[index], tasks[count]
        first, tokens = _gained(job, marks)
        size = tokens * job[TOKEN_BYTES]
        task[START], task[STOP] = max(start - position, 0), min(stop - position, size)
        if task[START] < task[STOP]:
            task[INDEX], task[FIRST], task[TOKENS], task[BUFFER] = index, first, tokens, buffer + position - start
            task[SOURCE_TABLE] = starts[job[GROUP]]
            task[DESTINATION_TABLE] = starts[min(sources + job[GROUP], len(starts) - 1)]
            count += 1
        position += size
    return tasks[:count], joined
