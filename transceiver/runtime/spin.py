"""A short busy wait that does not hold the GIL.

On a GPU a chunk is copied in less time than a sleeping thread takes to wake, so the loop must poll. Polling in Python
would take the GIL from the model's thread at every turn.
"""

import ctypes
import select
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from transceiver.runtime.native import address_of, call, compiled

_LIBC = ctypes.CDLL(None)
_MONOTONIC = 1


class Probe(NamedTuple):
    """A C function that returns `idle` for these arguments until it has news."""

    function: int
    idle: int
    first: int
    second: int = 0
    third: int = 0


class Spinner:
    def __init__(self, descriptor: int) -> None:
        """Every wait also ends when `descriptor` is readable."""
        self._pollfd = np.array([descriptor, select.POLLIN], np.int32)
        self._readable = Probe(address_of(_LIBC.poll), 0, self._pollfd.ctypes.data, 1)
        self._clock = address_of(_LIBC.clock_gettime)
        self.wait([], 0)

    def wait(self, probes: Sequence[Probe], seconds: float) -> bool:
        """Whether there was news in that time."""
        return _spin(np.array([*probes, self._readable], np.int64), self._clock, int(seconds * 1e9))


@compiled(nogil=True)
def _spin(probes: NDArray[np.int64], clock: int, nanoseconds: int) -> bool:
    now, deadline = np.zeros(2, np.int64), 0
    while True:
        for probe in probes:
            if call(probe[0], (probe[2], probe[3], probe[4])) != probe[1]:
                return True
        call(clock, (_MONOTONIC, now.ctypes.data))
        time = now[0] * 1_000_000_000 + now[1]
        deadline = deadline or time + nanoseconds
        if time >= deadline:
            return False
