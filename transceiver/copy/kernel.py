"""The Triton copy kernel. One launch runs every task, and each program moves one tile of one task.

It counts in words of WIDTH bytes, so that its divisions are 32-bit.
"""

import triton
import triton.language as tl

from transceiver.copy import jobs as j
from transceiver.copy.jobs import Jobs

TILE = 512
WARPS = 4

# A kernel may read only those globals that are marked constant.
JOB, ROWS, COLUMNS, RUN, SOURCE, DESTINATION = map(
    tl.constexpr, (j.JOB, j.ROWS, j.COLUMNS, j.RUN, j.SOURCE, j.DESTINATION)
)
BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES, PAGES_PER_BLOCK, BLOCK_SIZE, UNIT, TOKEN, ROW, COLUMN = map(
    tl.constexpr, range(j.SIDE)
)
INDEX, FIRST, TOKENS, START, STOP, BUFFER, SOURCE_TABLE, DESTINATION_TABLE, TASK = map(tl.constexpr, range(j.TASK + 1))


def constants(jobs: Jobs) -> tuple[bool, bool, int, int, int]:
    """The compile-time arguments: one kernel is built for each distinct result."""
    return jobs.packs, jobs.unpacks, jobs.width, max(32, triton.next_power_of_2(len(jobs.array))), TILE


@triton.jit
def _words(address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.load(address) // WIDTH).to(tl.uint32)


@triton.jit
def _locate(
    side: tl.tensor,
    table: tl.tensor,
    unit: tl.tensor,
    token: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    word: tl.tensor,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    block_size, page_words = _words(side + BLOCK_SIZE, 1), _words(side + PAGE_BYTES, WIDTH)
    block = token // block_size
    inner = _words(side + OFFSET, WIDTH) + unit * _words(side + UNIT, WIDTH) + word
    inner += (token - block * block_size) * _words(side + TOKEN, WIDTH)
    inner += row * _words(side + ROW, WIDTH) + column * _words(side + COLUMN, WIDTH)
    page = inner // page_words
    number = tl.load(table + block * _words(side + PAGES_PER_BLOCK, 1) + page).to(tl.int64)
    return (
        tl.load(side + BASE) + number * tl.load(side + PAGE_STRIDE) + (inner - page * page_words).to(tl.int64) * WIDTH
    )


@triton.jit
def _pointers(address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    if WIDTH >= 4:
        first = tl.multiple_of(address.to(tl.pointer_type(tl.int32)), WIDTH)
        pointers = first[:, None] + tl.arange(0, WIDTH // 4)[None, :]
    else:
        first = tl.multiple_of(address.to(tl.pointer_type(tl.int8)), WIDTH)
        pointers = first[:, None] + tl.arange(0, WIDTH)[None, :]
    return pointers


@triton.jit(do_not_specialize=["count"])
def move(
    jobs: tl.tensor,
    launch: tl.tensor,
    count: tl.tensor,
    PACKS: tl.constexpr,
    UNPACKS: tl.constexpr,
    WIDTH: tl.constexpr,
    MAX_TASKS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    tile = tl.program_id(0)
    ends = launch + count * (2 * TASK)
    tables = ends + count
    every = tl.arange(0, MAX_TASKS)
    number = tl.sum((tl.load(ends + every, mask=every < count, other=2**31 - 1) <= tile).to(tl.int32))
    if number < count:
        tile -= tl.load(ends + number - 1, mask=number > 0, other=0)
        task = launch.to(tl.pointer_type(tl.int64)) + number * TASK
        job = jobs + tl.load(task + INDEX) * JOB

        stop = _words(task + STOP, WIDTH)
        wanted = _words(task + START, WIDTH) + (tile * TILE + tl.arange(0, TILE)).to(tl.uint32)
        # Lanes past the end look up the last word, so that the table reads need no mask.
        position = tl.minimum(wanted, stop - 1)
        run, tokens = _words(job + RUN, WIDTH), _words(task + TOKENS, 1)
        rows, columns = _words(job + ROWS, 1), _words(job + COLUMNS, 1)
        rest = position // run
        word = position - rest * run
        row = tl.zeros([TILE], tl.uint32)
        column = tl.zeros([TILE], tl.uint32)
        if rows * columns > 1:
            column = rest % columns
            row = rest // columns % rows
            rest = rest // columns // rows
        unit = rest // tokens
        token = _words(task + FIRST, 1) + (rest - unit * tokens)

        source = tl.load(task + BUFFER) + position.to(tl.int64) * WIDTH
        destination = source
        if not UNPACKS:
            table = tables + tl.load(task + SOURCE_TABLE)
            source = _locate(job + SOURCE, table, unit, token, row, column, word, WIDTH)
        if not PACKS:
            table = tables + tl.load(task + DESTINATION_TABLE)
            destination = _locate(job + DESTINATION, table, unit, token, row, column, word, WIDTH)
        live = (wanted < stop)[:, None]
        tl.store(_pointers(destination, WIDTH), tl.load(_pointers(source, WIDTH), mask=live), mask=live)
