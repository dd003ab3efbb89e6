"""Compiled code, and calls from it to C, for the few paths on which the interpreter costs more than the work."""

import ctypes
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numba
from llvmlite import ir
from numba.extending import intrinsic


def compiled(**options: object) -> Callable[[Any], Any]:
    """`numba.njit`, cached on disk wherever numba finds a folder that it can write to.

    numba notices a change only in a function's own file, yet builds in what the function takes from other files. A
    stale kernel would copy the wrong bytes, so its name in the cache carries a digest of those files.
    """

    def decorate(function: Any) -> Any:
        function.__qualname__ += f"_{_digest()}"
        try:
            return numba.njit(cache=True, **options)(function)
        except RuntimeError:  # The install and HOME are both read-only, so each start compiles the function.
            return numba.njit(**options)(function)

    return decorate


@cache
def _digest() -> int:
    """Of every file of this package that defines compiled code."""
    sources = (path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py")))
    return zlib.crc32(b"".join(source for source in sources if b"@compiled(" in source or b"@intrinsic" in source))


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
    """Call the C function at an address. It takes integers and pointers, given as a tuple, and returns an int."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        given = [builder.extract_value(values[1], index) for index in range(len(arguments))]
        words = [context.cast(builder, value, kind, numba.int64) for value, kind in zip(given, arguments, strict=True)]
        kind = ir.FunctionType(ir.IntType(32), [ir.IntType(64)] * len(words))
        return builder.call(builder.inttoptr(values[0], kind.as_pointer()), words)

    return numba.int32(numba.int64, arguments), generate


@compiled(inline="always")
def borrow(array: Any) -> Any:
    """The array without its reference count, whose atomic updates stall a copy. Its owner must outlive this view."""
    return numba.carray(pointer(array.ctypes.data, array.dtype.type), array.shape)
