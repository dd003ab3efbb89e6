"""The Triton copy kernel. One launch runs every task of one width, and each program moves one tile of one task.

It counts in words of WIDTH bytes, so that its divisions are 32-bit.
"""

import torch
import triton
import triton.language as tl

from transceiver.copy import checksum
from transceiver.copy import jobs as j
from transceiver.copy.jobs import Jobs

TILE = 512
WARPS = 4
# Tiles add their checksums to many words, each in a cache line of its own. At one word they would wait in line.
SUMS, LINE = tl.constexpr(32), tl.constexpr(16)

# A kernel may read only those globals that are marked constant.
ROWS, COLUMNS, RUN, PERIOD, PHASE, LENGTH, SEED, ITEM, NEW_ITEM, CONVERSION, SHIFT, SOURCE = map(
    tl.constexpr, range(j.ROWS, j.SOURCE + 1)
)
BASE, PAGE_STRIDE, OFFSET, PAGE_BYTES, PAGES_PER_BLOCK, BLOCK_SIZE, UNIT, TOKEN, ROW, COLUMN = map(
    tl.constexpr, range(j.COLUMN + 1)
)
LOCAL_PERIOD, LOCAL_PHASE, DESTINATION, JOB = map(tl.constexpr, (j.LOCAL_PERIOD, j.LOCAL_PHASE, j.DESTINATION, j.JOB))
INDEX, FIRST, TOKENS, START, STOP, BUFFER, SOURCE_TABLE, DESTINATION_TABLE, TASK = map(tl.constexpr, range(j.TASK + 1))
PER_UNIT, PER_TOKEN, STEP, MIX_1, MIX_2 = map(
    tl.constexpr, (checksum.PER_UNIT, checksum.PER_TOKEN, checksum.STEP, *checksum.MIX)
)


def constants(jobs: Jobs, width: int) -> tuple[int, ...]:
    """The compile-time arguments: one kernel is built for each distinct result."""
    tasks = max(32, triton.next_power_of_2(jobs.most_tasks))
    return jobs.packs, jobs.unpacks, jobs.deals, jobs.converts, jobs.checks, width, tasks, TILE


def new_sums(device: torch.device) -> torch.Tensor:
    return torch.zeros(SUMS.value * LINE.value, dtype=torch.int64, device=device)


@triton.jit
def _words(address: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return (tl.load(address) // WIDTH).to(tl.uint32)


@triton.jit
def _each(address: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    """One value in every lane. Triton's interpreter cannot make a mask from a scalar."""
    return tl.zeros([TILE], tl.int64) + tl.load(address)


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


@triton.jit
def _dealt(job: tl.tensor, period: tl.tensor, phase: tl.tensor, token: tl.tensor, DEALS: tl.constexpr) -> tl.tensor:
    """From the job's own count of its tokens to a side's, or to the request's."""
    if DEALS:
        length = _words(job + LENGTH, 1)
        turn = token // length
        token = turn * _words(period, 1) + _words(phase, 1) + (token - turn * length)
    return token


@triton.jit
def _checksum(
    job: tl.tensor, data: tl.tensor, unit: tl.tensor, token: tl.tensor, word: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    """`word` counts from the start of its row."""
    key = _words(job + SEED, 1) + unit * PER_UNIT + token * PER_TOKEN
    key = (key ^ (key >> 15)) * MIX_1
    key = (key ^ (key >> 12)) * MIX_2
    key = (key ^ (key >> 15)) | 1
    if WIDTH >= 4:
        index = word[:, None] * (WIDTH // 4) + tl.arange(0, WIDTH // 4)[None, :].to(tl.uint32)
        value = data.to(tl.uint32, bitcast=True)
    else:
        byte = word[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :].to(tl.uint32)
        index = byte // 4
        value = data.to(tl.uint8, bitcast=True).to(tl.uint32) << (byte % 4 * 8)
    return tl.sum(value.to(tl.uint64) * (key[:, None] + index * STEP).to(tl.uint64)).to(tl.int64, bitcast=True)


@triton.jit
def _convert(job: tl.tensor, source: tl.tensor, destination: tl.tensor, live: tl.tensor, TILE: tl.constexpr) -> None:
    item, new, shift = _each(job + ITEM, TILE), _each(job + NEW_ITEM, TILE), _words(job + SHIFT, 1)
    bits = tl.load(source.to(tl.pointer_type(tl.uint8)), mask=live & (item == 1), other=0).to(tl.uint32)
    bits |= tl.load(source.to(tl.pointer_type(tl.uint16)), mask=live & (item == 2), other=0).to(tl.uint32)
    bits |= tl.load(source.to(tl.pointer_type(tl.uint32)), mask=live & (item == 4), other=0)
    index = (bits >> shift) | (bits >> shift << shift != bits).to(tl.uint32)
    value = tl.load(tl.load(job + CONVERSION).to(tl.pointer_type(tl.int32)) + index.to(tl.int32), mask=live, other=0)
    tl.store(destination.to(tl.pointer_type(tl.int8)), value.to(tl.int8), mask=live & (new == 1))
    tl.store(destination.to(tl.pointer_type(tl.int16)), value.to(tl.int16), mask=live & (new == 2))
    tl.store(destination.to(tl.pointer_type(tl.int32)), value, mask=live & (new == 4))


@triton.jit(do_not_specialize=["count"])
def move(
    jobs: tl.tensor,
    launch: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    PACKS: tl.constexpr,
    UNPACKS: tl.constexpr,
    DEALS: tl.constexpr,
    CONVERTS: tl.constexpr,
    CHECKS: tl.constexpr,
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
            side, table = job + SOURCE, tables + tl.load(task + SOURCE_TABLE)
            held = _dealt(job, side + LOCAL_PERIOD, side + LOCAL_PHASE, token, DEALS)
            source = _locate(side, table, unit, held, row, column, word, WIDTH)
        live, new_word = wanted < stop, word
        plain = live
        if CONVERTS:
            # An element is one word or more, and the lane of its first converts it.
            item = tl.maximum(_words(job + ITEM, WIDTH), 1).to(tl.uint32)
            converts = _each(job + CONVERSION, TILE) != 0
            new_word = tl.where(converts, word // item * _words(job + NEW_ITEM, WIDTH), word)
            plain = live & (_each(job + CONVERSION, TILE) == 0)
        if not PACKS:
            side, table = job + DESTINATION, tables + tl.load(task + DESTINATION_TABLE)
            held = _dealt(job, side + LOCAL_PERIOD, side + LOCAL_PHASE, token, DEALS)
            destination = _locate(side, table, unit, held, row, column, new_word, WIDTH)
        data = tl.load(_pointers(source, WIDTH), mask=live[:, None], other=0)
        tl.store(_pointers(destination, WIDTH), data, mask=plain[:, None])
        if CHECKS:
            whole = _dealt(job, job + PERIOD, job + PHASE, token, DEALS)
            total = _checksum(job, data, unit, whole, (row * columns + column) * run + word, WIDTH)
            tl.atomic_add(sums + tl.program_id(0) % SUMS * LINE, total, sem="relaxed")
        if CONVERTS:
            _convert(job, source, destination, live & converts & (word % item == 0), TILE)


@triton.jit(do_not_specialize_on_alignment=["total"])
def collect(sums: tl.tensor, total: tl.tensor) -> None:
    """Write the checksum of the last `move` to pinned host memory, and clear its words for the next."""
    words = sums + tl.arange(0, SUMS) * LINE
    tl.store(total, tl.sum(tl.atomic_xchg(words, 0, sem="relaxed")))
