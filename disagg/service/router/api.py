"""What the router needs of the API that it serves, which differs with the engine behind it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from disagg.service.errors import Failure
from disagg.service.router.dispatch import Dispatch, Job
from disagg.service.router.exchange import Exchange, Outcome


@dataclass(frozen=True)
class Limits:
    max_requests: int = 256
    max_body_bytes: int = 8 << 20
    max_prompt_tokens: int | None = None
    """By default what the model's context allows."""
    max_output_tokens: int = 8192
    drain_timeout: float = 60.0


Dispatcher = Callable[[Job], Dispatch]


class Asked(NamedTuple):
    """A request that has been read. `answer` sends any stream but its end, and gives what is left to send."""

    choices: int
    answer: Callable[[Exchange, Dispatcher], Awaitable[Outcome]]


class Api(Protocol):
    name: str
    paths: list[str]

    def models(self) -> list[str]:
        """The names that a request may give."""

    def read(self, path: str, body: bytes) -> Asked:
        """Raises `Failure`. It is quick, since the request has not been admitted yet."""


def unknown_model(name: str) -> Failure:
    return Failure("model_not_found", f"there is no such model; this router serves {name!r}", "model")
