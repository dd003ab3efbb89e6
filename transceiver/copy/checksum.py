"""The checksum of a copy: the sum of its 32-bit words, each times a key that comes from its place in the whole cache.

A row is one unit of one component at one token. Its key depends on the layer, the component, the unit and the token,
all in global coordinates, and rises by `STEP` with each word. So the sum does not depend on layouts, chunks or the
width of a kernel's accesses, and bytes in the wrong place change it as damaged ones do. Keys are odd, so damage within
one word always shows. It guards against faults, and is no signature.
"""

import zlib
from dataclasses import dataclass
from typing import Any

import numba
import numpy as np
from numba import uint32, uint64

from transceiver.runtime.native import compiled, pointer

PER_UNIT, PER_TOKEN, STEP = 0x27D4EB2F, 0x165667B1, 0x3C6EF372
MIX = (0x2C1B3C6D, 0x297A2D39)
_WORD = 0xFFFFFFFF


@dataclass
class Checksum:
    """A running sum. A copier adds a copy's part to it before it reports that copy done."""

    value: int = 0

    def add(self, value: int) -> None:
        self.value = (self.value + int(value)) % (1 << 64)


def seed(layer: int, group: str, component: str, first_unit: int) -> int:
    return (zlib.crc32(repr((layer, group, component)).encode()) + first_unit * PER_UNIT) & _WORD


@compiled(inline="always")
def row_key(seed: int, unit: int, token: int) -> int:
    """`unit` counts from the first unit of the seed."""
    key = (seed + unit * PER_UNIT + token * PER_TOKEN) & _WORD
    key = (key ^ key >> 15) * MIX[0] & _WORD
    key = (key ^ key >> 12) * MIX[1] & _WORD
    return key ^ key >> 15 | 1


@compiled(inline="always")
def of_bytes(address: int, offset: int, size: int, key: int) -> Any:
    """The checksum of part of a row, which starts `offset` bytes into it."""
    head, total = min(-offset % 8, size), uint64(0)
    pairs, low = pointer(address + head, numba.uint64), uint64(key + (offset + head) // 4 * STEP)
    count, high = (size - head) // 8, low + uint64(STEP)
    # In this form LLVM needs one multiplication for each vector of words.
    for index in range(count):
        pair = pairs[index]
        total += uint64(uint32(pair)) * uint64(uint32(low)) + (pair >> uint64(32)) * uint64(uint32(high))
        low, high = low + uint64(2 * STEP), high + uint64(2 * STEP)
    for odd in range(size - 8 * count):
        at = odd if odd < head else odd + 8 * count
        word, byte = divmod(offset + at, 4)
        total += uint64(np.int64(pointer(address, numba.uint8)[at]) << 8 * byte) * uint64(key + word * STEP & _WORD)
    return total
