"""One pair of ranks' pieces, as the integer arrays that the copy kernels read.

Laid end to end, each in (unit, token, *shape) order, the pieces form a stream of bytes. Both ranks derive the same
stream from the plan, so a copy of any part of it is named by two marks and a byte range.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from transceiver.copy import checksum, convert
from transceiver.copy.checksum import Checksum
from transceiver.layouts.cache import CacheSpec, Component, Group
from transceiver.layouts.layout import EVERY_TOKEN
from transceiver.layouts.mark import Mark, Numbers
from transceiver.layouts.plan import Piece
from transceiver.memory.placement import ALIGN, Placement
from transceiver.memory.tables import NO_TABLES, FlatTables, Ints, Pages
from transceiver.runtime.native import compiled

Marks = tuple[int, Numbers, Numbers]
"""A request's tokens, and two marks."""
Cut = tuple[Ints, Marks, int, int, int, Pages, Ints, Pages, Ints]
"""A `Copy` in the plain types that compiled code takes. They are the same for every cache, so it is compiled once."""

# A job is a piece: UNITS x tokens x ROWS x COLUMNS runs of RUN contiguous bytes, and then its two sides. Its tokens are
# those of a `Deal`. An ITEM of bytes becomes a NEW_ITEM through the table at the address CONVERSION, if there is one.
# A GPU moves it WIDTH bytes at a time.
LAYER, PER_TOKEN, WINDOW, TOKEN_BYTES, WIDTH, ROWS, COLUMNS, RUN, PERIOD, PHASE, LENGTH = range(11)
SEED, ITEM, NEW_ITEM, CONVERSION, SHIFT, SOURCE = range(11, 17)
# On a side, the deal's n-th stretch of tokens starts at LOCAL_PHASE + n x LOCAL_PERIOD, and a run is LOCAL_RUN bytes.
BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES, PAGES_PER_BLOCK, BLOCK_SIZE, UNIT, TOKEN, ROW, COLUMN = range(10)
LOCAL_PERIOD, LOCAL_PHASE, LOCAL_RUN, GROUP, SIDE = range(10, 15)
DESTINATION = SOURCE + SIDE
JOB = DESTINATION + SIDE
# A task is what one launch does of a job: bytes START to STOP of its TOKENS tokens from FIRST. Its byte 0 would lie at
# the address BUFFER, and its tables start at the two TABLE entries.
INDEX, FIRST, TOKENS, START, STOP, BUFFER, SOURCE_TABLE, DESTINATION_TABLE, TASK = range(9)

_UNCUT = 2**31


class Span(NamedTuple):
    """Bytes `start` to `stop` of what a request of `tokens` gains from `since` to `until`."""

    tokens: int
    since: Mark
    until: Mark
    start: int
    stop: int

    def split(self, size: int) -> tuple["Span", "Span"]:
        """Its first `size` bytes, and the rest."""
        tokens, since, until, start, stop = self
        return Span(tokens, since, until, start, start + size), Span(tokens, since, until, start + size, stop)


class Copy(NamedTuple):
    """One launch. A side with no tables is the transfer buffer at the address `buffer`."""

    jobs: "Jobs"
    span: Span
    source: FlatTables = NO_TABLES
    destination: FlatTables = NO_TABLES
    buffer: int = 0
    checksum: Checksum | None = None

    def cut(self) -> Cut:
        tokens, since, until, start, stop = self.span
        marks = tokens, since.numbers, until.numbers
        return self.jobs.array, marks, start, stop, self.buffer, *self.source, *self.destination


class Jobs:
    """Pieces of `spec` bound to their source, their destination or both. The side left out is a transfer buffer.

    The stream has the dtypes of `spec`, which are the source's. A destination with others converts them on `device`.
    """

    def __init__(
        self,
        spec: CacheSpec,
        pieces: Sequence[Piece],
        source: Placement | None,
        destination: Placement | None,
        device: torch.device,
        checks: bool = False,
    ) -> None:
        """With `checks`, their copies compute a checksum."""
        self.packs = destination is None
        self.unpacks = source is None
        self.checks = checks
        self.prepared: Any = None
        """What a copier has made ready for these jobs."""
        # With the widest elements first, no cut of the stream falls inside one.
        pieces = sorted(pieces, key=lambda piece: -spec.groups[piece.group].components[piece.component].item_bytes)
        # The array holds only the addresses of these tables, so they must live as long as it does.
        self._conversions = cache(partial(convert.table, device=device))
        jobs = [job for piece in pieces for job in _jobs(spec, piece, (source, destination), self._conversions)]
        self.array: Ints = np.array(jobs, np.int64).reshape(-1, JOB)
        self.array[:, WIDTH] = _widths(self.array)
        self.widths = set(self.array[:, WIDTH].tolist())
        self.converts = bool(self.array[:, CONVERSION].any())
        self.deals = any(piece.deal != EVERY_TOKEN for piece in pieces)
        own = destination or source
        assert own
        self.most_tasks = max(len(jobs), sum(len(views) for region in own.regions for views in region.views))
        """As many as this rank has views, so that one kernel serves peers of any layout."""

    def span(self, tokens: int, since: Mark, until: Mark) -> Span:
        """All that lies between two marks."""
        size = size_between(self.array, (tokens, since.numbers, until.numbers))
        return Span(tokens, since, until, 0, size)


def nothing() -> Cut:
    """A copy of no bytes, which loads all the compiled code that a real one runs."""
    jobs, marks = np.empty((0, JOB), np.int64), (0, Mark().numbers, Mark().numbers)
    return jobs, marks, 0, size_between(jobs, marks), 0, *NO_TABLES, *NO_TABLES


def _widths(jobs: Ints) -> Ints:
    """`ALIGN` for the jobs that allow it, and one narrower width for all the others.

    A transposed conv window moves element by element, and must not slow the KV down with it.
    """
    strides = (BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES, UNIT, TOKEN, ROW, COLUMN)
    own = jobs[:, [RUN, *(side + column for side in (SOURCE, DESTINATION) for column in strides)]]
    converted = np.where(jobs[:, [CONVERSION]], jobs[:, [ITEM, NEW_ITEM]], 0)
    # In a transfer buffer, a job starts where those before it end.
    start = np.gcd.accumulate(jobs[:, [TOKEN_BYTES]])
    widths = np.gcd(np.gcd.reduce(np.hstack((own, converted, start)), axis=1), ALIGN)
    return np.where(widths == ALIGN, ALIGN, widths.min(initial=ALIGN))


def _jobs(
    spec: CacheSpec,
    piece: Piece,
    placements: tuple[Placement | None, Placement | None],
    conversions: Callable[[str, str], torch.Tensor],
) -> list[list[int]]:
    """A piece is one job, unless its units lie too far apart for a kernel's 32 bits."""
    group = spec.groups[piece.group]
    component = group.components[piece.component]
    bound = {end: _side(group, piece, placement) for end, placement in enumerate(placements) if placement}
    rows, columns = (1, *component.shape)[-2:]
    run = 1
    extents = [
        side[OFFSET]
        + piece.units * side[UNIT]
        + side[BLOCK_SIZE] * side[TOKEN]
        + rows * side[ROW]
        + columns * side[COLUMN]
        for side, _ in bound.values()
    ]
    if piece.units > 1 and max(extents) >= _UNCUT:
        units = [piece._replace(first=piece.first + unit, units=1) for unit in range(piece.units)]
        return [job for unit in units for job in _jobs(spec, unit, placements, conversions)]
    if all(side[COLUMN] == held.item_bytes for side, held in bound.values()) or columns == 1:
        run, columns = columns, 1
        if all(side[ROW] == run * held.item_bytes for side, held in bound.values()):
            run, rows = run * rows, 1
    for side, held in bound.values():
        # The stride of an axis with one index must not narrow the kernel's accesses.
        side[ROW] = side[ROW] if rows > 1 else 0
        side[COLUMN] = side[COLUMN] if columns > 1 else 0
        side[LOCAL_RUN] = run * held.item_bytes
    new = bound[1][1] if 1 in bound else component
    conversion = [0, 0]
    if new.dtype != component.dtype:
        dtypes = component.dtype, new.dtype
        conversion = [conversions(*dtypes).data_ptr(), convert.shift(*dtypes)]
    head = [min(piece.layer, spec.layers), group.per_token, group.window, piece.units * component.unit_bytes]
    head += [ALIGN, rows, columns, run * component.item_bytes, *piece.deal]
    head += [checksum.seed(piece.layer, group.name, component.name, piece.first), component.item_bytes, new.item_bytes]
    return [head + conversion + [n for end in (0, 1) for n in (bound[end][0] if end in bound else [0] * SIDE)]]


def _side(sent: Group, piece: Piece, placement: Placement) -> tuple[list[int], Component]:
    """One side of a piece's job, and the piece's component as that side holds it."""
    shard = placement.shard
    index, position = shard.place(sent.wire_name, piece.layer)
    group, region = shard.spec.groups[index], placement.regions[index]
    component, view = group.components[piece.component], region.views[position][piece.component]
    unit, token, *inner = view.strides
    skipped = (piece.first - shard.units(group, component).start) * unit
    deal = shard.deal(group)

    side = [0] * SIDE
    side[BASE] = placement.addresses[view.arena] + view.base
    side[PAGE_STRIDE] = view.page_stride
    side[OFFSET] = view.offset
    # Where a block is several pages, the units that are skipped may cross from one page to the next.
    side[OFFSET if region.pages_per_block > 1 else BASE] += skipped
    side[PAGE_BYTES] = view.page_stride if region.pages_per_block > 1 else _UNCUT
    side[PAGES_PER_BLOCK] = region.pages_per_block
    side[BLOCK_SIZE] = region.block_size
    side[UNIT] = unit if piece.units > 1 else 0
    side[TOKEN] = token
    side[ROW], side[COLUMN] = [0, *inner][-2:]
    side[LOCAL_PERIOD] = deal.below(piece.deal.period)
    side[LOCAL_PHASE] = deal.below(piece.deal.phase)
    side[GROUP] = index
    return side, component


@compiled(inline="always")
def _below(job: Ints, token: int) -> int:
    return token // job[PERIOD] * job[LENGTH] + min(max(token % job[PERIOD] - job[PHASE], 0), job[LENGTH])


@compiled(inline="always")
def _reached(job: Ints, length: int, mark: Numbers) -> int:
    """How many of a request's tokens the mark includes for a job. A state counts as one token."""
    tokens, layers, through = mark
    ahead = through if job[LAYER] < layers else 0
    return min(max(tokens, ahead), length) if job[PER_TOKEN] else int(ahead > length)


@compiled()
def _gained(job: Ints, marks: Marks) -> tuple[int, int]:
    """The first of its own tokens that a job gains between two marks, and how many."""
    tokens, since, until = marks
    first, last = _reached(job, tokens, since), _reached(job, tokens, until)
    oldest = tokens - job[WINDOW] if job[WINDOW] else 0
    first, last = _below(job, max(first, oldest)), _below(job, max(last, oldest))
    return first, last - first


@compiled()
def size_between(jobs: Ints, marks: Marks) -> int:
    size = 0
    for job in jobs:
        size += _gained(job, marks)[1] * job[TOKEN_BYTES]
    return size


@compiled()
def tasks_and_tables(cut: Cut) -> tuple[Ints, Pages]:
    """A task for each job that has bytes in the copy, and all the tables in one array."""
    jobs, marks, start, stop, buffer, source, source_bounds, destination, destination_bounds = cut
    tasks = np.zeros((len(jobs), TASK), np.int64)
    count = position = 0
    for index in range(len(jobs)):
        job, task = jobs[index], tasks[count]
        first, tokens = _gained(job, marks)
        size = tokens * job[TOKEN_BYTES]
        task[START], task[STOP] = max(start - position, 0), min(stop - position, size)
        if task[START] < task[STOP]:
            task[INDEX], task[FIRST], task[TOKENS], task[BUFFER] = index, first, tokens, buffer + position - start
            task[SOURCE_TABLE] = source_bounds[job[SOURCE + GROUP]]
            task[DESTINATION_TABLE] = len(source) + destination_bounds[job[DESTINATION + GROUP]]
            count += 1
        position += size
    return tasks[:count], np.concatenate((source, destination))
