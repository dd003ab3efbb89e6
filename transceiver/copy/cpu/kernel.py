"""The copy loop for host memory. It runs without the GIL."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from transceiver.copy import checksum
from transceiver.copy import jobs as j
from transceiver.copy.jobs import Copy, Cut
from transceiver.memory.tables import Ints
from transceiver.runtime.native import compiled, pointer

_LINE, _PAGE = 64, 4096
_STREAMS = 2
_AHEAD = 3


def load() -> None:
    """Compile the loop, or read it from the disk's cache. It is the same for all jobs."""
    _run(j.nothing(), False, False, False)


def run(copy: Copy) -> int:
    """Gives the checksum, if its jobs ask for one. One side must then be the buffer."""
    jobs = copy.jobs
    return _run(copy.cut(), jobs.packs, jobs.unpacks, jobs.checks)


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
def _locate(
    job: Ints, side: int, tables: NDArray[np.int32], table: int, index: tuple[int, int, int, int, int]
) -> tuple[int, int, int, int]:
    """A byte's address, and how many bytes of the stream follow it contiguously, in that side's dtype.

    Then the step to the next run along the innermost axis that is cut, and how many such runs its page has room for.
    """
    unit, token, row, column, byte = index
    turn, into = (0, token) if token < job[j.LENGTH] else divmod(token, job[j.LENGTH])
    token = turn * job[side + j.LOCAL_PERIOD] + job[side + j.LOCAL_PHASE] + into
    block, token = divmod(token, job[side + j.BLOCK_SIZE])
    inner = job[side + j.OFFSET] + unit * job[side + j.UNIT] + token * job[side + j.TOKEN]
    inner += row * job[side + j.ROW] + column * job[side + j.COLUMN] + byte
    page, inner = divmod(inner, job[side + j.PAGE_BYTES])
    page = tables[table + block * job[side + j.PAGES_PER_BLOCK] + page]
    runs = 1
    if job[side + j.TOKEN] == job[side + j.LOCAL_RUN] and job[j.ROWS] * job[j.COLUMNS] == 1:
        runs = min(job[side + j.BLOCK_SIZE] - token, job[j.LENGTH] - into)
    room = min(runs * job[side + j.LOCAL_RUN] - byte, job[side + j.PAGE_BYTES] - inner)
    step, left = job[side + (j.COLUMN if job[j.COLUMNS] > 1 else j.ROW)], job[side + j.PAGE_BYTES] - inner
    repeats = 1 + (left - job[side + j.LOCAL_RUN]) // step if step else 1
    return job[side + j.BASE] + page * job[side + j.PAGE_STRIDE] + inner, room, step, repeats


@compiled(inline="always")
def _move(destination: int, source: int, size: int, packs: bool) -> None:
    # A packed chunk is read again at once. The pool's bytes are not.
    if packs or (destination | size) % _LINE:
        return _memcpy(destination, source, size)
    # The processor reads further ahead on several streams than on one.
    part = size // (_STREAMS * _LINE) * _LINE
    for line in range(0, part, _LINE):
        for stream in range(_STREAMS):
            _stream_line(destination + stream * part + line, source + stream * part + line)
    for line in range(_STREAMS * part, size, _LINE):
        _stream_line(destination + line, source + line)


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
def _sum(job: Ints, task: Ints, position: int, address: int, size: int, upcoming: int) -> Any:
    """The checksum of the task's bytes from `position` on, which all belong to one unit.

    They are in the processor's cache, so memory is free to fetch the `upcoming` run meanwhile. That may be any address.
    """
    row_bytes, total = job[j.ROWS] * job[j.COLUMNS] * job[j.RUN], numba.uint64(0)
    row, offset = divmod(position, row_bytes)
    unit, token = divmod(row, task[j.TOKENS])
    turn, into = divmod(task[j.FIRST] + token, job[j.LENGTH])
    while size:
        count = min(size, row_bytes - offset)
        for line in range(0, min(count, 16 * _PAGE), _LINE):
            _prefetch(upcoming + line)
        key = checksum.row_key(job[j.SEED], unit, turn * job[j.PERIOD] + job[j.PHASE] + into)
        total += checksum.of_bytes(address, offset, count, key)
        turn, into = (turn + 1, 0) if into + 1 == job[j.LENGTH] else (turn, into + 1)
        address, upcoming, size, offset = address + count, upcoming + count, size - count, 0
    return total


@compiled(error_model="numpy", nogil=True)
def _run(cut: Cut, packs: bool, unpacks: bool, checks: bool) -> Any:
    jobs = cut[0]
    tasks, tables = j.tasks_and_tables(cut)
    total = numba.uint64(0)
    # Blocks lie far apart, so a run is copied only once the next few are known and on their way from memory.
    queued = np.zeros((_AHEAD, 7), np.int64)
    for task in tasks:
        job = jobs[task[j.INDEX]]
        unit_bytes = task[j.TOKENS] * job[j.ROWS] * job[j.COLUMNS] * job[j.RUN]
        position, found, copied = task[j.START], 0, 0
        while position < task[j.STOP] or copied < found:
            if position == task[j.STOP] or found - copied == _AHEAD:
                destination, source, size, start, count, to_step, from_step = queued[copied % _AHEAD]
                if job[j.CONVERSION]:
                    for index in range(count):
                        _convert(job, destination + index * to_step, source + index * from_step, size)
                elif count > 1:
                    _move_each(destination, source, size, count, to_step, from_step)
                else:
                    _move(destination, source, size, packs)
                if checks:
                    upcoming = queued[(copied + 1) % _AHEAD, 1]
                    total += _sum(job, task, start, destination if packs else source, size * count, upcoming)
                copied += 1
                continue
            unit, within = divmod(position, unit_bytes)
            rest, byte = divmod(within, job[j.RUN])
            rest, column = divmod(rest, job[j.COLUMNS])
            token, row = divmod(rest, job[j.ROWS])
            token += task[j.FIRST]
            source = destination = task[j.BUFFER] + position
            size = min(task[j.STOP] - position, unit_bytes - within)
            count = job[j.COLUMNS] - column if job[j.COLUMNS] > 1 else job[j.ROWS] - row
            to_step = from_step = job[j.RUN]
            if not unpacks:
                place = (unit, token, row, column, byte)
                source, room, from_step, repeats = _locate(job, j.SOURCE, tables, task[j.SOURCE_TABLE], place)
                size, count = min(size, room), min(count, repeats)
            if not packs:
                place = (unit, token, row, column, byte * job[j.NEW_ITEM] // job[j.ITEM] if byte else 0)
                destination, room, to_step, repeats = _locate(
                    job, j.DESTINATION, tables, task[j.DESTINATION_TABLE], place
                )
                size = min(size, room // job[j.NEW_ITEM] * job[j.ITEM] if job[j.CONVERSION] else room)
                count = min(count, repeats)
            count = min(count, (task[j.STOP] - position) // size) if count > 1 and size == job[j.RUN] else 1
            for page in range(0, min(size, 2 * _PAGE), _PAGE):
                for line in range(0, 4 * _LINE, _LINE):
                    _prefetch(source + page + line)
            entry = queued[found % _AHEAD]
            entry[0], entry[1], entry[2], entry[3] = destination, source, size, position
            entry[4], entry[5], entry[6] = count, to_step, from_step
            position, found = position + size * count, found + 1
    _fence()
    return total
