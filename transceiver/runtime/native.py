"""Compiled code, and calls from it to C, for the few paths on which the interpreter costs more than the work."""

import ctypes
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

_SHARED = (Path(__file__), *(Path(__file__).parent.parent / "copy" / name for name in ("jobs.py", "checksum.py")))
_DIGEST = zlib.crc32(b"".join(path.read_bytes() for path in _SHARED))


def compiled(**options: object) -> Callable[[Any], Any]:
    """`numba.njit`, cached on disk.

    numba notices a change only in a function's own file, yet builds in what that takes from others. A stale kernel
    would copy the wrong bytes, so the name that it is cached under carries a digest of all the files it can draw on.
    """

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_DIGEST}"
        return numba.njit(cache=True, **options)(function)

    return decorate


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@intrinsic
def pointer(typing: Any, address: Any, kind: Any) -> Any:
    """The address as an array of that type, with no bounds."""
    result = numba.types.CPointer(kind.instance_type)

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(numba.int64, kind), generate


@intrinsic
def call(typing: Any, function: Any, arguments: Any) -> Any:
    """Call the function at an address. It takes integers and pointers, given as a tuple, and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = zip(cgutils.unpack_tuple(builder, values[1]), arguments, strict=True)
        words = [context.cast(builder, value, kind, numba.int64) for value, kind in given]
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return numba.int32(numba.int64, arguments), generate
