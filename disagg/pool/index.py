"""The rows of a forward pass, and the tables that lead kernels from their tokens to their pages."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from disagg.pool.pages import Paging
from transceiver import Tables

A = TypeVar("A", Tensor, NDArray[np.int32])

TILE = 64
"""Kernels take a prompt's tokens this many at a time."""
FIRST, COUNT, START, FIRST_SAVE, STOP_SAVE, FIRST_CHUNK, TABLES = range(7)
"""The columns of `Index.rows`."""
ALIGN = 4
"""Each table starts at a multiple of 16 bytes, since Triton compiles a kernel anew for any other address."""


class Save(NamedTuple):
    """After that many of a row's tokens, its state is written to those tables."""

    tokens: int
    tables: Tables


class Row(NamedTuple):
    """A request that gains `ids` after its first `start` tokens. A request of another replica has no tables here."""

    ids: Sequence[int]
    start: int
    tables: Tables
    saves: Sequence[Save]
    """In order. Only the last may write to the row's own tables. An answer has one for each token."""
    prompt: bool
    """It is part of a prompt. Otherwise it is an answer's last token and any draft, and comes before every prompt."""
    samples: int = 0
    """The next token is wanted after that many of its last ones."""


class Shape(NamedTuple):
    """What a pass has room for. It alone decides which kernels are launched; a pass with less in it is padded."""

    tokens: int
    answers: int = 0
    answer_tokens: int = 0
    prompts: int = 0
    prompt_saves: int = 0

    @classmethod
    def of(cls, rows: Sequence[Row]) -> "Shape":
        answers = [len(row.ids) for row in rows if not row.prompt]
        saves = [len(row.saves) for row in rows if row.prompt]
        return cls(sum(len(row.ids) for row in rows), len(answers), sum(answers), len(saves), sum(saves))

    def holds(self, other: "Shape") -> bool:
        return all(room >= need for room, need in zip(self, other, strict=True))


class Index(NamedTuple, Generic[A]):
    """The tables of a pass, which lie in one array. Padding is -1 wherever a row or a save is named, and 0 elsewhere.

    With attention DP, `ids`, `sampled` and `own` count all the stage's tokens, and the others only this replica's.
    """

    ids: A
    sampled: A
    """The tokens whose successors are wanted."""
    own: A
    """For each token of this replica, its place among the stage's. Padding has the place after the last."""
    positions: A
    owners: A
    """Each token's row."""
    rows: A
    """The answers and then, from `Shape.answers` on, the prompts.

    A row has its first token here, their count, its start, its saves, its first chunk, and where in `pages` its table
    for each group begins.
    """
    saves: A
    """The prompts' and then the answers'. Each has its tokens, and where its table for each group begins."""
    singles: A
    """For each token of an answer: its row, and its place in that row."""
    tiles: A
    """The same for each `TILE` tokens of a prompt."""
    bounds: A
    """A prompt's saves cut it into segments, which are numbered as those saves are. This has each one's first token."""
    chunks: A
    """For each `TILE` tokens of a segment: that segment, and its own number within it."""
    pages: A


@cache
def layout(shape: Shape, groups: int) -> tuple[list[tuple[int, ...]], list[int]]:
    """The shape of each table but `pages`, and where each starts."""
    tokens, whole_tiles = (shape.tokens,), shape.tokens // TILE if shape.prompts else 0
    shapes = [
        *(tokens, (shape.answer_tokens + shape.prompts,), tokens, tokens, tokens),
        (shape.answers + shape.prompts, TABLES + groups),
        (shape.prompt_saves + shape.answer_tokens, 1 + groups),
        (shape.answer_tokens, 2),
        (whole_tiles + shape.prompts, 2),
        (shape.prompt_saves + 1,),
        (whole_tiles + shape.prompt_saves, 2),
    ]
    return shapes, list(accumulate((-(-prod(each) // ALIGN) * ALIGN for each in shapes), initial=0))


def tables_in(array: A, shape: Shape, groups: int) -> Index[A]:
    shapes, starts = layout(shape, groups)
    tables = [array[start : start + prod(each)].reshape(each) for each, start in zip(shapes, starts, strict=False)]
    tables.append(array[starts[-1] :])
    return Index(*tables)


class Writer:
    """Fills the tables of a pass on the host."""

    def __init__(self, paging: Paging, shape: Shape) -> None:
        self._paging, self._shape = paging, shape
        self._groups = paging.shard.spec.groups
        self._pages: list[NDArray[np.int32]] = []
        self._used = 0

    def write(self, rows: Sequence[Row]) -> list[NDArray[np.int32]]:
        """The array, in pieces."""
        head = np.zeros(layout(self._shape, len(self._groups))[1][-1], np.int32)
        index = tables_in(head, self._shape, len(self._groups))
        index.own[:] = self._shape.tokens
        for table in (index.owners, index.singles, index.tiles, index.chunks):
            table[:] = -1
        stops = list(accumulate(len(row.ids) for row in rows))
        _put(index.ids, [token for row in rows for token in row.ids])
        _put(index.sampled, [t for row, stop in zip(rows, stops, strict=True) for t in range(stop - row.samples, stop)])
        if mine := [(row, stop) for row, stop in zip(rows, stops, strict=True) if row.tables]:
            self._rows(index, *zip(*mine, strict=True))
        return [head, *self._pages]

    def _rows(self, index: Index[NDArray[np.int32]], rows: Sequence[Row], stage_stops: Sequence[int]) -> None:
        shape, answers = self._shape, sum(not row.prompt for row in rows)
        numbers = [*range(answers), *range(shape.answers, shape.answers + len(rows) - answers)]
        lines, singles, tiles, bounds = [], [], [], []
        chunks: list[tuple[int, int]] = []
        saves: dict[bool, list[list[int]]] = {False: [], True: []}
        first = 0
        for number, row in zip(numbers, rows, strict=True):
            count, tables = len(row.ids), self._add(row.tables, row.start + len(row.ids))
            save = len(saves[row.prompt]) + (0 if row.prompt else shape.prompt_saves)
            lines.append([first, count, row.start, save, save + len(row.saves), len(chunks), *tables])
            for each in row.saves:
                saves[row.prompt].append(
                    [each.tokens, *(tables if each.tables is row.tables else self._add(each.tables))]
                )
            if row.prompt:
                tiles += [(number, place) for place in range(0, count, TILE)]
                for segment, (start, stop) in enumerate(pairwise([0, *(each.tokens for each in row.saves)]), save):
                    bounds.append(first + start)
                    chunks += [(segment, chunk) for chunk in range(-(-(stop - start) // TILE))]
            else:
                singles += [(number, place) for place in range(count)]
            first += count
        index.rows[numbers] = lines
        index.bounds[:] = first
        for table, values in (index.singles, singles), (index.tiles, tiles), (index.bounds, bounds):
            _put(table, values)
        _put(index.chunks, chunks)
        _put(index.saves, saves[True])
        _put(index.saves[shape.prompt_saves :], saves[False])
        firsts, counts, starts = index.rows[numbers, :FIRST_SAVE].T
        places = np.arange(first) - np.repeat(firsts, counts)
        index.owners[:first] = np.repeat(numbers, counts)
        index.positions[:first] = np.repeat(starts, counts) + places
        index.own[:first] = np.repeat(stage_stops - counts, counts) + places

    def _add(self, tables: Tables, tokens: int = 0) -> list[int]:
        """Where each group's table will begin in `pages`."""
        starts = []
        for table, count in zip(tables, self._paging.pages(tokens), strict=True):
            starts.append(self._used)
            self._pages.append(table[:count])
            self._used += len(self._pages[-1])
        return starts


def _put(table: NDArray[np.int32], values: Sequence[Any]) -> None:
    if values:
        table[: len(values)] = values
