"""The copy loop for host memory. It runs without the GIL, and finds a batch of runs before it copies them."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from transceiver.copy import checksum
from transceiver.copy import jobs as j
from transceiver.copy.jobs import Copy, Cut
from transceiver.memory.tables import Ints, Pages
from transceiver.runtime.native import borrow, compiled, pointer

_LINE, _SHORT_RUN = 64, 256
_BATCH, _LEAST_TILE = 256, 16
_LONGEST_RUN = 16 << 10
"""A run is still in the processor's first cache when its checksum is taken."""
# A run is a row of these: COUNT pieces of SIZE bytes, which begin at POSITION in the task's stream.
_TASK, _POSITION, _SIZE, _COUNT, _TO, _TO_STEP, _FROM, _FROM_STEP, _RUN = range(9)


def load() -> None:
    """Compile the loop, or read it from the disk's cache. It is the same for all jobs."""
    _run(j.nothing(), False, False, False, 0, 1)


def run(copy: Copy, part: int = 0, parts: int = 1) -> int:
    """Make one of that many parts of a copy. It gives the part's checksum, if the jobs ask for one."""
    jobs = copy.jobs
    return _run(copy.cut(), jobs.packs, jobs.unpacks, jobs.checks, part, parts)


@intrinsic
def _memcpy(typing: Any, destination: Any, source: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointers = [builder.inttoptr(address, ir.IntType(8).as_pointer()) for address in arguments[:2]]
        cgutils.raw_memcpy(builder, *pointers, arguments[2], 1)

    return numba.void(numba.int64, numba.int64, numba.int64), generate


@intrinsic
def _stream_line(typing: Any, destination: Any, source: Any) -> Any:
    """Copy one line to an aligned address, past the processor's cache, so that the line is not read first."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        line = ir.VectorType(ir.IntType(64), _LINE // 8)
        to, origin = (builder.inttoptr(address, line.as_pointer()) for address in arguments)
        store = builder.store(builder.load(origin, align=1, typ=line), to, align=_LINE)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return numba.void(numba.int64, numba.int64), generate


@intrinsic
def _prefetch(typing: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer, flag = ir.IntType(8).as_pointer(), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # For reading, into every level of the cache, as data.
        builder.call(function, [builder.inttoptr(arguments[0], pointer), flag(0), flag(3), flag(1)])

    return numba.void(numba.int64), generate


@intrinsic
def _fence(typing: Any) -> Any:
    """Streamed lines are not ordered with later stores until this."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.fence("seq_cst")

    return numba.void(), generate


@compiled(error_model="numpy", inline="always")
def _divide(number: int, divisor: int) -> tuple[int, int]:
    """`divmod` for numbers that are not negative. Most divisions here are trivial, and the rest are slow."""
    if number < divisor:
        return 0, number
    quotient = number if divisor == 1 else np.int64(np.uint64(number) // np.uint64(divisor))
    return quotient, number - quotient * divisor  # type: ignore[return-value]


@compiled(error_model="numpy", inline="always")
def _locate(
    job: Ints, side: int, tables: Pages, table: int, index: tuple[int, int, int, int, int]
) -> tuple[int, int, int, int]:
    """A byte's address, and how many bytes of the stream follow it contiguously, in that side's dtype.

    Then the step to the next run along the innermost axis that is cut, and how many such runs its page has room for.
    """
    unit, token, row, column, byte = index
    turn, into = _divide(token, job[j.LENGTH])
    token = turn * job[side + j.LOCAL_PERIOD] + job[side + j.LOCAL_PHASE] + into
    block, token = _divide(token, job[side + j.BLOCK_SIZE])
    inner = job[side + j.OFFSET] + unit * job[side + j.UNIT] + token * job[side + j.TOKEN]
    inner += row * job[side + j.ROW] + column * job[side + j.COLUMN] + byte
    page, inner = _divide(inner, job[side + j.PAGE_BYTES])
    page = tables[table + block * job[side + j.PAGES_PER_BLOCK] + page]
    runs = 1
    if job[side + j.TOKEN] == job[side + j.LOCAL_RUN] and job[j.ROWS] * job[j.COLUMNS] == 1:
        runs = min(job[side + j.BLOCK_SIZE] - token, job[j.LENGTH] - into)
    room = min(runs * job[side + j.LOCAL_RUN] - byte, job[side + j.PAGE_BYTES] - inner)
    step, left = job[side + (j.COLUMN if job[j.COLUMNS] > 1 else j.ROW)], job[side + j.PAGE_BYTES] - inner
    repeats = 1 + (left - job[side + j.LOCAL_RUN]) // step if step else 1
    return job[side + j.BASE] + page * job[side + j.PAGE_STRIDE] + inner, room, step, repeats


@compiled(inline="always")
def _move(destination: int, source: int, size: int, upcoming: int, packs: bool) -> None:
    """Runs lie far apart, so the `upcoming` one is fetched from memory while this one is copied.

    The lines go in order, and never through a long `memcpy`. On an AMD EPYC, both that and a loop over several
    streams are many times slower if the destination lies a little further into its page than the source does.
    """
    if size < _SHORT_RUN:
        return _memcpy(destination, source, size)
    first = -destination % _LINE
    last = size - (size - first) % _LINE
    if first:
        _memcpy(destination, source, first)
    for offset in range(first, last, _LINE):
        _prefetch(upcoming + offset)
        # A packed chunk is read again at once. The pool's bytes are not.
        if packs:
            _memcpy(destination + offset, source + offset, _LINE)
        else:
            _stream_line(destination + offset, source + offset)
    if last < size:
        _memcpy(destination + last, source + last, size - last)


@compiled()
def _move_each(destination: int, source: int, size: int, count: int, to_step: int, from_step: int) -> None:
    """Short runs, as of a transposed tensor. With its size known, such a copy is one instruction or two."""
    for index in range(count):
        to, origin = destination + index * to_step, source + index * from_step
        if size == _LINE:
            _memcpy(to, origin, _LINE)
        elif size == 4:
            _memcpy(to, origin, 4)
        elif size == 2:
            _memcpy(to, origin, 2)
        else:
            _memcpy(to, origin, size)


@compiled(error_model="numpy")
def _convert(job: Ints, destination: int, source: int, size: int) -> None:
    table, shift, item, new = pointer(job[j.CONVERSION], numba.int32), job[j.SHIFT], job[j.ITEM], job[j.NEW_ITEM]
    for at in range(size // item):
        if item == 1:
            bits = np.int64(pointer(source, numba.uint8)[at])
        else:
            bits = np.int64(pointer(source, numba.uint16)[at] if item == 2 else pointer(source, numba.uint32)[at])
        value = table[bits >> shift | (bits & (1 << shift) - 1 != 0)]
        if new == 1:
            pointer(destination, numba.uint8)[at] = value
        elif new == 2:
            pointer(destination, numba.uint16)[at] = value
        else:
            pointer(destination, numba.int32)[at] = value


@compiled(error_model="numpy")
def _sum(job: Ints, task: Ints, position: int, address: int, size: int) -> Any:
    """The checksum of the task's bytes from `position` on, which all belong to one unit."""
    row_bytes, total = job[j.ROWS] * job[j.COLUMNS] * job[j.RUN], numba.uint64(0)
    row, offset = _divide(position, row_bytes)
    unit, token = _divide(row, task[j.TOKENS])
    turn, into = _divide(task[j.FIRST] + token, job[j.LENGTH])
    while size:
        count = min(size, row_bytes - offset)
        key = checksum.row_key(job[j.SEED], unit, turn * job[j.PERIOD] + job[j.PHASE] + into)
        total += checksum.of_bytes(address, offset, count, key)
        turn, into = (turn + 1, 0) if into + 1 == job[j.LENGTH] else (turn, into + 1)
        address += count
        size -= count
        offset = 0
    return total


@compiled(error_model="numpy", inline="always")
def _find(
    job: Ints, task: Ints, tables: Pages, position: int, stop: int, packs: bool, unpacks: bool, run: Ints
) -> None:
    """Describe the longest run that starts at this position of the task and ends by `stop`, within one unit."""
    unit, within = _divide(position, task[j.TOKENS] * job[j.ROWS] * job[j.COLUMNS] * job[j.RUN])
    rest, byte = _divide(within, job[j.RUN])
    rest, column = _divide(rest, job[j.COLUMNS])
    token, row = _divide(rest, job[j.ROWS])
    token += task[j.FIRST]
    size = min(stop - position, _LONGEST_RUN)
    count = job[j.COLUMNS] - column if job[j.COLUMNS] > 1 else job[j.ROWS] - row
    run[_FROM] = run[_TO] = task[j.BUFFER] + position
    run[_FROM_STEP] = run[_TO_STEP] = job[j.RUN]
    if not unpacks:
        place = (unit, token, row, column, byte)
        run[_FROM], room, run[_FROM_STEP], repeats = _locate(job, j.SOURCE, tables, task[j.SOURCE_TABLE], place)
        size, count = min(size, room), min(count, repeats)
    if not packs:
        place = (unit, token, row, column, byte * job[j.NEW_ITEM] // job[j.ITEM] if byte else 0)
        run[_TO], room, run[_TO_STEP], repeats = _locate(job, j.DESTINATION, tables, task[j.DESTINATION_TABLE], place)
        size = min(size, room // job[j.NEW_ITEM] * job[j.ITEM] if job[j.CONVERSION] else room)
        count = min(count, repeats)
    run[_POSITION] = position
    run[_SIZE] = size
    run[_COUNT] = min(count, (stop - position) // size) if count > 1 and size == job[j.RUN] else 1


@compiled(error_model="numpy")
def _copy(jobs: Ints, tasks: Ints, runs: Ints, packs: bool, checks: bool) -> Any:
    total = numba.uint64(0)
    for index in range(len(runs)):
        number, position, size, count, destination, to_step, source, from_step = runs[index]
        task = tasks[number]
        job = jobs[task[j.INDEX]]
        if job[j.CONVERSION]:
            for piece in range(count):
                _convert(job, destination + piece * to_step, source + piece * from_step, size)
        elif count > 1:
            _move_each(destination, source, size, count, to_step, from_step)
        else:
            _move(destination, source, size, runs[min(index + 1, len(runs) - 1), _FROM], packs)
        if checks:
            total += _sum(job, task, position, destination if packs else source, size * count)
    return total


@compiled(error_model="numpy", inline="always")
def _tiles(jobs: Ints, tasks: Ints) -> tuple[int, int]:
    """How many tokens a tile has, which is a block or more on both sides, and how many tiles the tasks have."""
    size, tokens = _LEAST_TILE, 0
    for task in tasks:
        job = jobs[task[j.INDEX]]
        size = max(size, job[j.SOURCE + j.BLOCK_SIZE], job[j.DESTINATION + j.BLOCK_SIZE])
        tokens = max(tokens, task[j.TOKENS])
    return size, -(-tokens // size)


@compiled(error_model="numpy")
def _run_part(
    arrays: tuple[Ints, Ints, Pages, Ints],
    is_whole: bool,
    packs: bool,
    unpacks: bool,
    checks: bool,
    part: int,
    parts: int,
) -> Any:
    """A pool keeps a block's layers together, so this takes a tile of tokens through all the tasks before the next.

    Tasks that are not tiled, such as a state's, go in a first turn, in which each part takes its share of their bytes.
    """
    jobs, tasks, tables, runs = borrow(arrays[0]), borrow(arrays[1]), borrow(arrays[2]), borrow(arrays[3])
    tile_tokens, tiles = _tiles(jobs, tasks)
    if not is_whole or tiles < 4 * parts:
        tiles = 0
    first_tile, found, total = part * tiles // parts, 0, numba.uint64(0)
    for turn in range(1 + (part + 1) * tiles // parts - first_tile):
        for number, task in enumerate(tasks):
            job = jobs[task[j.INDEX]]
            if (turn > 0) != (tiles > 0 and job[j.PER_TOKEN] != 0):
                continue
            token_bytes = job[j.ROWS] * job[j.COLUMNS] * job[j.RUN]
            unit_bytes = task[j.TOKENS] * token_bytes
            # This turn copies bytes `low` to `high` of each unit, as far as they lie between `start` and `stop`.
            start, stop, low, high = task[j.START], task[j.STOP], 0, unit_bytes
            if turn:
                low = (first_tile + turn - 1) * tile_tokens * token_bytes
                high = min(low + tile_tokens * token_bytes, unit_bytes)
            else:
                share = -((start - stop) // (parts * _LINE)) * _LINE
                start, stop = start + part * share, min(start + (part + 1) * share, stop)
            unit = start - _divide(start, unit_bytes)[1]
            while unit < stop:
                position, end = max(start, unit + low), min(stop, unit + high)
                while position < end:
                    runs[found, _TASK] = number
                    _find(job, task, tables, position, end, packs, unpacks, runs[found])
                    position += runs[found, _SIZE] * runs[found, _COUNT]
                    found += 1
                    if found == _BATCH:
                        total += _copy(jobs, tasks, runs, packs, checks)
                        found = 0
                unit += unit_bytes
    return total + _copy(jobs, tasks, runs[:found], packs, checks)


@compiled(nogil=True)
def _run(cut: Cut, packs: bool, unpacks: bool, checks: bool, part: int, parts: int) -> Any:
    jobs, marks, start, stop = cut[:4]
    tasks, tables = j.tasks_and_tables(cut)
    is_whole = start == 0 and stop == j.size_between(jobs, marks)
    arrays = jobs, tasks, tables, np.empty((_BATCH, _RUN), np.int64)
    total = _run_part(arrays, is_whole, packs, unpacks, checks, part, parts)
    _fence()
    return total
