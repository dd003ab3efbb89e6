"""A rank's settings. Each is checked when it is given, since one of the wrong type could be read as something else."""

import inspect
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Annotated, Any, Literal, get_args

from transceiver.control.secret import MAX_SECRETS, Secret
from transceiver.errors import SetupError, TransferError, integer, items, require_type
from transceiver.layouts.cache import DTYPES
from transceiver.links.network import TRANSPORTS

Route = Literal["auto", "ucx", "direct"]
# zmq counts its heartbeats, a tenth of the liveness apart, in whole milliseconds and 32 bits.
_LIVENESS_SECONDS = (0.01, 1_000_000)


def _one_of(choices: Collection[str]) -> Callable[[str, Any], str]:
    def read(name: str, value: Any) -> str:
        if not isinstance(value, str) or value not in choices:
            raise SetupError(f"there is no {name} {value!r:.60}; use one of {', '.join(choices)}")
        return value

    return read


def seconds(name: str, value: Any) -> float:
    """The value as a positive number of seconds. Otherwise a `SetupError` names `name`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise SetupError(f"{name} is of type {type(value).__name__}; give a number of seconds")
    if not float(value) > 0:
        raise SetupError(f"a {name} of {value} seconds is impossible; give a positive one")
    return float(value)


def _liveness(name: str, value: Any) -> float:
    least, most = _LIVENESS_SECONDS
    if not least <= (given := seconds(name, value)) <= most:
        raise SetupError(f"a {name} of {given:g} seconds is impossible; give {least} to {most}")
    return given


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


@dataclass(frozen=True)
class Settings:
    """Each field is annotated with the function that checks a given value, and returns it in its usual form."""

    route: Annotated[Route, _one_of(get_args(Route))] = "auto"
    buffer_bytes: Annotated[int | None, integer] = None
    """The transfer buffer's cap; by default it suits the device."""
    timeout: Annotated[float, seconds] = 60.0
    """A transfer fails after this many seconds without progress."""
    lease: Annotated[float, seconds] = 60.0
    """An offer that no receiver renews lapses this many seconds after its last progress."""
    liveness: Annotated[float, _liveness] = 5.0
    """A dead or frozen peer is noticed within this many seconds."""
    host: Annotated[str, _host] = "127.0.0.1"
    """Where to listen. Beyond loopback that needs a secret."""
    advertise: Annotated[str | None, _host] = None
    """The host at which peers reach this rank, if it is not `host`."""
    ports: Annotated[range | None, _ports] = None
    secrets: Annotated[tuple[Secret, ...], _secrets] = ()
    """Two ranks talk if they have one of these in common."""
    transport: Annotated[str | None, _one_of(TRANSPORTS)] = None
    """Refuse a link that is slower than this one of `network.TRANSPORTS`."""
    checksum: Annotated[bool | None, _switch] = None
    """By default the UCX route has one unless its bytes stay on the host. One side can force it, and both drop it."""
    lossy: Annotated[tuple[str, ...], _conversions] = ()
    """The conversions that may round what this rank receives, each named like `float32->bfloat16`."""
    identity: Annotated[dict[str, str], _facts] = field(default_factory=dict)
    """Facts about the model that must be equal on both sides, such as a digest of its weights."""
    changed: Annotated[Callable[[], None], _function] = lambda: None
    """Called when an offer arrives or a transfer ends, on any thread. It must not block."""
    broken: Annotated[Callable[[TransferError], None], _function] = lambda error: None
    """Called, likewise, when this rank fails or another rank of its worker is lost. This rank then serves no more."""
    clock: Annotated[Callable[[], float], _function] = time.monotonic

    def __post_init__(self) -> None:
        for setting in fields(self):
            value = getattr(self, setting.name)
            if value is not None or setting.default is not None:
                _, read = get_args(setting.type)
                object.__setattr__(self, setting.name, read(setting.name, value))
