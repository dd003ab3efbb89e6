"""Queues one copy on a GPU stream, in a single compiled call: its tasks and tables go up, then the kernel runs.

Through Triton's launcher the same steps add a third to the time of a small copy. Launching a kernel without it assumes
how Triton lays out the kernel's parameters, so each kernel is checked against the driver's account of them.
"""

import ctypes
from typing import Any

import numpy as np
from cuda.bindings import driver
from numpy.typing import NDArray

from transceiver.copy import jobs as j
from transceiver.copy.jobs import Cut
from transceiver.errors import SetupError
from transceiver.memory.tables import Ints
from transceiver.runtime import cuda, native
from transceiver.runtime.native import compiled

# A queue is an array of these: the driver's functions, and the handles and the scratch memory that they work on.
_FUNCTIONS = (
    "cuCtxPushCurrent_v2",
    "cuCtxPopCurrent_v2",
    "cuMemcpyHtoDAsync_v2",
    "cuLaunchKernel",
    "cuEventRecord",
    "cuStreamWaitEvent",
    "cuEventSynchronize",
)
PUSH, POP, UPLOAD, LAUNCH, RECORD, WAIT, SYNCHRONIZE, CONTEXT, STREAM, COLLECT, SUMS, SCRATCH, SCRATCH_BYTES = range(13)
# A program is an array of these: a compiled kernel, and the jobs that it is for, on the device.
FUNCTION, THREADS, SHARED_BYTES, JOBS, WIDTH, TILE = range(6)


def queue(stream: int, collect: Any, sums: int) -> Ints:
    """A queue for the current context. `collect` is that kernel, compiled for one warp."""
    library = ctypes.CDLL("libcuda.so.1")
    functions = [native.address_of(getattr(library, name)) for name in _FUNCTIONS]
    context = int(cuda.call(driver.cuCtxGetCurrent))
    assert collect.metadata.num_warps == 1 and not collect.metadata.shared
    return np.array([*functions, context, stream, _function(collect, [8, 8]), sums, 0, 0])


def program(kernel: Any, jobs: int, width: int, tile: int) -> Ints:
    function = _function(kernel, [8, 8, 8, 4])
    return np.array([function, 32 * kernel.metadata.num_warps, kernel.metadata.shared, jobs, width, tile])


def load(queue: Ints, event: int) -> None:
    """Load the compiled code now, and not in the first transfer."""
    status = start(queue, np.empty((0, TILE + 1), np.int64), j.nothing(), event, 0)
    cuda.check(status or follow(queue, queue[STREAM].item(), event) or wait(queue, event), "a trial launch")


def _function(kernel: Any, own_sizes: list[int]) -> int:
    """Triton adds two scratch pointers after a kernel's own parameters. Ours use none, so `_launch` passes zeros."""
    sizes: list[int] = []
    while not (found := driver.cuFuncGetParamInfo(kernel.function, len(sizes)))[0]:
        sizes.append(found[2])
    if sizes != [*own_sizes, 8, 8] or kernel.metadata.global_scratch_size or kernel.metadata.profile_scratch_size:
        raise SetupError(f"this Triton gives a kernel parameters of {sizes} bytes; install Triton 3.6 to 3.9")
    return kernel.function


@compiled()
def lay_out(cut: Cut, width: int, tile: int) -> tuple[NDArray[np.int32], int, int]:
    """The array that the kernel of that width reads (tasks, the tile at which each ends, tables), and two counts."""
    tasks, tables = j.tasks_and_tables(cut)
    tasks = tasks[cut[0][tasks[:, j.INDEX], j.WIDTH] == width]
    ends, tiles = np.empty(len(tasks), np.int32), 0
    for index, task in enumerate(tasks):
        if task[j.STOP] >= 2**31 * width:
            raise ValueError("one tensor of one layer has 2**31 words or more; send fewer tokens at a time")
        tiles += -((task[j.START] - task[j.STOP]) // (tile * width))
        ends[index] = tiles
    return np.concatenate((tasks.ravel().view(np.int32), ends, tables)), len(tasks), tiles


@compiled()
def start(queue: Ints, programs: Ints, cut: Cut, event: int, total: int) -> int:
    """Returns the driver's status, or minus the scratch bytes that it needs.

    `event` marks the copy's end. Its checksum is then at the pinned address `total`, unless that is 0.
    """
    launches = [lay_out(cut, program[WIDTH], program[TILE]) for program in programs]
    for array, _, _ in launches:
        if array.nbytes > queue[SCRATCH_BYTES]:
            return -array.nbytes
    popped, stream = np.empty(1, np.int64), queue[STREAM]

    status = native.call(queue[PUSH], (queue[CONTEXT],))
    for index, (array, tasks, tiles) in enumerate(launches):
        if tiles:
            program = programs[index]
            arguments = np.array([program[JOBS], queue[SCRATCH], queue[SUMS], tasks])
            shape = tiles, program[THREADS], program[SHARED_BYTES]
            # The driver has read pageable memory by the time that this returns.
            status = status or native.call(queue[UPLOAD], (queue[SCRATCH], array.ctypes.data, array.nbytes, stream))
            status = status or _launch(queue, program[FUNCTION], shape, arguments)
    # Even after a failure, the event must follow whatever was launched, and the sums must be cleared.
    collected = _launch(queue, queue[COLLECT], (1, 32, 0), np.array([queue[SUMS], total])) if total else 0
    recorded = native.call(queue[RECORD], (event, stream))
    status = status or collected or recorded
    native.call(queue[POP], (popped.ctypes.data,))
    _keep(launches, popped)
    return status


@compiled()
def _launch(queue: Ints, function: int, shape: tuple[int, int, int], arguments: Ints) -> int:
    blocks, threads, shared_bytes = shape
    values = np.concatenate((arguments, np.zeros(2, np.int64)))
    parameters = np.arange(len(values)) * 8 + np.int64(values.ctypes.data)
    grid = (blocks, 1, 1, threads, 1, 1, shared_bytes)
    status = native.call(queue[LAUNCH], (function, *grid, queue[STREAM], parameters.ctypes.data, 0))
    _keep(values, parameters)
    return status


@compiled()
def follow(queue: Ints, stream: int, event: int) -> int:
    """Make the queue's stream wait for what another stream holds now."""
    popped = np.empty(1, np.int64)
    status = native.call(queue[PUSH], (queue[CONTEXT],))
    status = status or native.call(queue[RECORD], (event, stream))
    status = status or native.call(queue[WAIT], (queue[STREAM], event, 0))
    native.call(queue[POP], (popped.ctypes.data,))
    _keep(popped)
    return status


@compiled(nogil=True)
def wait(queue: Ints, event: int) -> int:
    popped = np.empty(1, np.int64)
    status = native.call(queue[PUSH], (queue[CONTEXT],))
    status = status or native.call(queue[SYNCHRONIZE], (event,))
    native.call(queue[POP], (popped.ctypes.data,))
    _keep(popped)
    return status


@compiled()
def _keep(*arrays: Any) -> None:
    """numba frees an array after its last use, and handing out its address does not count as one."""
