"""A rank's settings. Each is checked when it is given, since one of the wrong type could be read as something else."""

import inspect
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal, get_args

from transceiver.control.secret import MAX_SECRETS, Secret
from transceiver.errors import SetupError, TransferError, integer, items, require_type
from transceiver.layouts.cache import DTYPES
from transceiver.links.network import TRANSPORTS

Route = Literal["auto", "ucx", "direct"]
# zmq counts its heartbeats, a tenth of the liveness apart, in whole milliseconds and 32 bits.
_LIVENESS_SECONDS = (0.01, 1_000_000)


@dataclass(frozen=True)
class Settings:
    route: Route = "auto"
    buffer_bytes: int | None = None
    """The transfer buffer's cap; by default it suits the device."""
    timeout: float = 60.0
    """A transfer fails after this many seconds without progress."""
    lease: float = 60.0
    """An offer that no receiver renews lapses this many seconds after its last progress."""
    liveness: float = 5.0
    """A dead or frozen peer is noticed within this many seconds."""
    host: str = "127.0.0.1"
    """Where to listen. Beyond loopback that needs a secret."""
    advertise: str | None = None
    """The host at which peers reach this rank, if it is not `host`."""
    ports: range | None = None
    secrets: tuple[Secret, ...] = ()
    """Two ranks talk if they have one of these in common."""
    transport: str | None = None
    """Refuse a link that is slower than this one of `network.TRANSPORTS`."""
    checksum: bool | None = None
    """By default the UCX route has one unless its bytes stay on the host. One side can force it, and both drop it."""
    lossy: tuple[str, ...] = ()
    """The conversions that may round what this rank receives, each named like `float32->bfloat16`."""
    identity: dict[str, str] = field(default_factory=dict)
    """Facts about the model that must be equal on both sides, such as a digest of its weights."""
    changed: Callable[[], None] = lambda: None
    """Called when an offer arrives or a transfer ends, on any thread. It must not block."""
    broken: Callable[[TransferError], None] = lambda error: None
    """Called, likewise, when this rank fails or another rank of its worker is lost. This rank then serves no more."""
    clock: Callable[[], float] = time.monotonic

    def __post_init__(self) -> None:
        for name in self.__dataclass_fields__:
            read, optional = _READERS[name], self.__dataclass_fields__[name].default is None
            if (value := getattr(self, name)) is not None or not optional:
                object.__setattr__(self, name, read(name, value))


def _one_of(choices: Collection[str]) -> Callable[[str, Any], str]:
    def read(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise SetupError(f"there is no {name} {value!r:.60}; use one of {', '.join(choices)}")
        return value

    return read


def _seconds(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise SetupError(f"{name} is of type {type(value).__name__}; give a number of seconds")
    if not float(value) > 0:
        raise SetupError(f"a {name} of {value} seconds is impossible; give a positive one")
    return float(value)


def _liveness(name: str, value: Any) -> float:
    least, most = _LIVENESS_SECONDS
    if not least <= (seconds := _seconds(name, value)) <= most:
        raise SetupError(f"a {name} of {seconds:g} seconds is impossible; give {least} to {most}")
    return seconds


def _host(name: str, value: Any) -> str:
    if not require_type(name, value, str, "a host's name or address"):
        raise SetupError(f"{name} is empty; give a host's name or address")
    return value


def _ports(name: str, value: Any) -> range:
    """UCX takes only a first and a last port, so a pair or a list with gaps would mean two things."""
    remedy = "consecutive ports from 1 to 65535, like range(9100, 9111)"
    if isinstance(require_type(name, value, range | list | tuple, remedy), range):
        value = value[:65537]
    ports = [integer(name, port) for port in value]
    if not ports or ports != list(range(ports[0], ports[0] + len(ports))) or not 0 < ports[0] <= ports[-1] <= 65535:
        raise SetupError(f"{name} is {value!r:.60}; give {remedy}")
    return range(ports[0], ports[-1] + 1)


def _secrets(name: str, value: Any) -> tuple[Secret, ...]:
    remedy = "a tuple like (Secret(text),)"
    given = (value,) if isinstance(value, Secret) else items(name, value, remedy)
    if len(given) > MAX_SECRETS:
        raise SetupError(f"there are {len(given)} secrets; give one, or two while they rotate")
    return tuple(require_type(f"one of the {name}", each, Secret, remedy) for each in given)


def _switch(name: str, value: Any) -> bool:
    return require_type(name, value, bool, "True, False or None")


def _conversions(name: str, value: Any) -> tuple[str, ...]:
    remedy = "a tuple like ('float32->bfloat16',)"
    for each in (given := items(name, value, remedy)):
        if not isinstance(each, str) or each.count("->") != 1 or not set(each.split("->")) <= DTYPES.keys():
            raise SetupError(f"there is no conversion {each!r:.60}; give {name} {remedy}")
    return given


def _facts(name: str, value: Any) -> dict[str, str]:
    facts = dict(require_type(name, value, Mapping, "a dict"))
    if not all(type(each) is str for fact in facts.items() for each in fact):
        raise SetupError(f"the names and values of `{name}` must be of type str")
    return facts


def _function(name: str, value: Any) -> Callable[..., Any]:
    if not callable(value) or inspect.iscoroutinefunction(value):
        raise SetupError(f"{name} is called on the transceiver's threads; give a plain function, not an async one")
    return value


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "route": _one_of(get_args(Route)),
    "buffer_bytes": integer,
    "timeout": _seconds,
    "lease": _seconds,
    "liveness": _liveness,
    "host": _host,
    "advertise": _host,
    "ports": _ports,
    "secrets": _secrets,
    "transport": _one_of(TRANSPORTS),
    "checksum": _switch,
    "lossy": _conversions,
    "identity": _facts,
    "changed": _function,
    "broken": _function,
    "clock": _function,
}
