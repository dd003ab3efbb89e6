"""msgpack for dataclasses. Decoding checks every value against its annotation, and builds nothing else."""

import dataclasses
import types
import typing
from collections.abc import Callable
from functools import cache
from typing import Any

import msgpack

from transceiver.errors import Incompatible, ProtocolError

Reader = Callable[[Any], Any]
_TOO_SHORT_TO_MATTER = _LONGEST = 1 << 14


class Codec:
    """Encodes a message as [version, class name, fields]. The version comes first in every release.

    With `max_items`, a message may have only that many values, since each takes far more memory than bytes. It can nest
    only as deep as its annotations do.
    """

    def __init__(self, version: int, kinds: Any, max_items: int | None = None) -> None:
        self._version = version
        self._max_items = max_items
        self._kinds = {kind.__name__: kind for kind in typing.get_args(kinds) or [kinds]}

    def encode(self, message: Any) -> bytes:
        # The packer's usual buffer of 256 KiB takes longer to allocate than a message takes to pack.
        packer = msgpack.Packer(default=_fields, buf_size=1024)
        return packer.pack((self._version, type(message).__name__, message))

    def decode(self, data: bytes) -> Any:
        try:
            version, *rest = _expect(list, self._unpack(data))
            if _expect(int, version) != self._version:
                raise Incompatible(f"protocol version differs: {self._version} here, {version} at the peer")
            name, fields = rest
            return _reader(self._kinds[_expect(str, name)[:99]])(fields)
        except (ValueError, TypeError, KeyError, msgpack.UnpackException) as error:
            raise ProtocolError(f"malformed message ({type(error).__name__}: {str(error)[:200]})") from error

    def _unpack(self, data: bytes) -> Any:
        left = self._max_items or 0
        if not left or len(data) <= _TOO_SHORT_TO_MATTER:
            return msgpack.unpackb(data)

        def count(items: Any) -> Any:
            nonlocal left
            if (left := left - len(items) - 1) < 0:
                raise ValueError(f"it has over {self._max_items} values")
            return items

        return msgpack.unpackb(data, list_hook=count, object_hook=count, max_array_len=_LONGEST, max_map_len=_LONGEST)


def _fields(message: Any) -> list[Any]:
    return [getattr(message, name) for name in message.__dataclass_fields__]


def _expect(kind: type, value: Any) -> Any:
    if type(value) is not kind:
        raise TypeError(f"expected {kind.__name__}, not {type(value).__name__}")
    return value


def _integers(value: Any) -> tuple[int, ...]:
    """A prompt has too many integers to check each with a call."""
    if not set(map(type, _expect(list, value))) <= {int}:
        raise TypeError("expected only integers")
    return tuple(value)


def _dataclass_reader(kind: type) -> Reader:
    hints = list(typing.get_type_hints(kind).values())
    readers = [_reader(hint) for hint in hints]

    def read(fields: Any) -> Any:
        if len(_expect(list, fields)) != len(hints):
            raise TypeError(f"{kind.__name__} has {len(hints)} fields, not {len(fields)}")
        for index, field in enumerate(fields):
            # Most fields are numbers, text or bytes, which need no call.
            if type(field) is not hints[index]:
                fields[index] = readers[index](field)
        return kind(*fields)

    return read


@cache
def _reader(kind: Any) -> Reader:
    origin, parameters = typing.get_origin(kind), typing.get_args(kind)
    if isinstance(kind, type) and dataclasses.is_dataclass(kind):
        return _dataclass_reader(kind)
    if origin in (types.UnionType, typing.Union):
        present = _reader(parameters[0])
        return lambda value: None if value is None else present(value)
    if origin is tuple:
        if parameters[0] is int:
            return _integers
        element = _reader(parameters[0])
        return lambda value: tuple(map(element, _expect(list, value)))
    if origin is dict:
        key, item = map(_reader, parameters)
        return lambda value: {key(k): item(v) for k, v in _expect(dict, value).items()}
    return lambda value: _expect(kind, value)
