"""A short busy wait that does not hold the GIL.

On a GPU a chunk is copied in less time than a sleeping thread takes to wake, so the loop stays awake between a
transfer's messages. Doing that in Python would take the GIL from the model's thread at every turn.
"""

import ctypes
import select
import time

import numpy as np

from transceiver.runtime.native import address_of, call, compiled

_LIBC = ctypes.CDLL(None)
_POLL = address_of(_LIBC.poll)
_CLOCK = address_of(_LIBC.clock_gettime)


def until_readable(descriptor: int, seconds: float) -> None:
    _spin(_POLL, _CLOCK, descriptor, time.monotonic_ns() + int(seconds * 1e9))


@compiled(nogil=True)
def _spin(poll: int, clock: int, descriptor: int, deadline: int) -> None:
    watched = np.array([descriptor, select.POLLIN], np.int32)
    now = np.zeros(2, np.int64)
    while now[0] * 1_000_000_000 + now[1] < deadline and not call(poll, (watched.ctypes.data, 1, 0)):
        call(clock, (time.CLOCK_MONOTONIC, now.ctypes.data))
