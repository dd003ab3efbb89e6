"""The copy loop for host memory. It runs without the GIL."""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from transceiver.copy import jobs as j
from transceiver.copy.jobs import Copy, Cut, Ints
from transceiver.native import compiled

_LINE, _PAGE = 64, 4096
_STREAMS = 2
_AHEAD = 2


def run(copy: Copy) -> None:
    _run(copy.cut(), copy.jobs.packs, copy.jobs.unpacks)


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
) -> tuple[int, int]:
    """A byte's address, and how many bytes of the stream follow it contiguously."""
    unit, token, row, column, byte = index
    block, token = divmod(token, job[side + j.BLOCK_SIZE])
    inner = job[side + j.OFFSET] + unit * job[side + j.UNIT] + token * job[side + j.TOKEN]
    inner += row * job[side + j.ROW] + column * job[side + j.COLUMN] + byte
    page, inner = divmod(inner, job[side + j.PAGE_BYTES])
    page = tables[table + block * job[side + j.PAGES_PER_BLOCK] + page]
    runs = 1
    if job[side + j.TOKEN] == job[j.RUN] and job[j.ROWS] * job[j.COLUMNS] == 1:
        runs = job[side + j.BLOCK_SIZE] - token
    room = min(runs * job[j.RUN] - byte, job[side + j.PAGE_BYTES] - inner)
    return job[side + j.BASE] + page * job[side + j.PAGE_STRIDE] + inner, room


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


@compiled(error_model="numpy", nogil=True)
def _run(cut: Cut, packs: bool, unpacks: bool) -> None:
    jobs, (tasks, tables) = cut[0], j.tasks_and_tables(cut)
    # Blocks lie far apart, so a run is copied only once the next few are known and on their way from memory.
    queued, count = np.zeros((_AHEAD, 3), np.int64), 0
    for task in tasks:
        job = jobs[task[j.INDEX]]
        unit_bytes = task[j.TOKENS] * job[j.ROWS] * job[j.COLUMNS] * job[j.RUN]
        position = task[j.START]
        while position < task[j.STOP]:
            unit, within = divmod(position, unit_bytes)
            rest, byte = divmod(within, job[j.RUN])
            rest, column = divmod(rest, job[j.COLUMNS])
            token, row = divmod(rest, job[j.ROWS])
            index = (unit, task[j.FIRST] + token, row, column, byte)
            source = destination = task[j.BUFFER] + position
            size = min(task[j.STOP] - position, unit_bytes - within)
            if not unpacks:
                source, room = _locate(job, j.SOURCE, tables, task[j.SOURCE_TABLE], index)
                size = min(size, room)
            if not packs:
                destination, room = _locate(job, j.DESTINATION, tables, task[j.DESTINATION_TABLE], index)
                size = min(size, room)
            for page in range(0, min(size, 2 * _PAGE), _PAGE):
                for line in range(0, 4 * _LINE, _LINE):
                    _prefetch(source + page + line)
            oldest = queued[count % _AHEAD]
            _move(oldest[0], oldest[1], oldest[2], packs)
            oldest[0], oldest[1], oldest[2] = destination, source, size
            position, count = position + size, count + 1
    for run in queued:
        _move(run[0], run[1], run[2], packs)
    _fence()
