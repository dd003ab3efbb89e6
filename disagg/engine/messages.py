"""What the command says to a worker, what the worker answers, and what rank 0 tells the other ranks."""

from dataclasses import dataclass

from disagg.engine.sampling import GREEDY, Sampling
from disagg.pool.orders import Order
from transceiver.codec import Codec
from transceiver.messages import Flow

VERSION = 1

# To a worker.


@dataclass(frozen=True)
class Measure:
    """To every rank, once all that share the host have loaded their weights and warmed up."""


@dataclass(frozen=True)
class Allocate:
    pool_bytes: int


@dataclass(frozen=True)
class Connect:
    sender: str


@dataclass(frozen=True)
class Prefill:
    key: str
    prompt: tuple[int, ...]
    salt: str
    """Only requests with the same salt share cached blocks."""
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Generate:
    """With no `sender`, the generation worker computes the prompt itself."""

    key: str
    sender: str
    prompt: tuple[int, ...]
    salt: str
    max_tokens: int
    stop_tokens: tuple[int, ...]
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Abort:
    key: str


@dataclass(frozen=True)
class Inspect:
    """To any rank. It answers at once, even in the middle of a step."""


@dataclass(frozen=True)
class Stop:
    pass


# From a worker. Times are `time.monotonic`, which the processes of one host share.


@dataclass(frozen=True)
class LoadedLayer:
    pass


@dataclass(frozen=True)
class Loaded:
    pass


@dataclass(frozen=True)
class Measured:
    free_bytes: int


@dataclass(frozen=True)
class Listening:
    address: str
    pool_bytes: int
    front: str
    """Where rank 0's host serves the worker's API."""


@dataclass(frozen=True)
class Inspected:
    """Only rank 0 knows what the pools hold."""

    live_bytes: int
    cached_bytes: int
    buffer_bytes: int
    buffer_used_bytes: int
    buffer_peak_bytes: int
    rejected: int


@dataclass(frozen=True)
class Stopped:
    pass


@dataclass(frozen=True)
class Connected:
    pass


@dataclass(frozen=True)
class Crashed:
    reason: str
    traceback: str


@dataclass(frozen=True)
class Prefilled:
    key: str
    cached_tokens: int
    started: float
    ended: float


@dataclass(frozen=True)
class Committed:
    key: str
    kept_tokens: int
    flows: tuple[Flow, ...]
    seconds: float
    at: float


@dataclass(frozen=True)
class Token:
    """The first one is also the note that the context worker seals its offer with."""

    key: str
    id: int
    logprob: float
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()
    batch_size: int = 1
    drafted: bool = False
    finish_reason: str = ""
    """On the last token, `stop` or `length`."""


@dataclass(frozen=True)
class Ended:
    """The worker has released the request. `live_bytes` is what requests still hold on its fullest rank."""

    key: str
    error: str | None
    live_bytes: int
    cause: str = ""
    """The kind of error, as one word."""


# From rank 0.


@dataclass(frozen=True)
class Admit:
    key: str
    prompt_tokens: int
    have: int
    replica: int = 0


@dataclass(frozen=True)
class Expect:
    key: str
    sender: str
    prompt_tokens: int


@dataclass(frozen=True)
class Accept:
    """The last step's state at that row and position becomes the request's own."""

    key: str
    row: int
    position: int


@dataclass(frozen=True)
class Snapshot:
    tokens: int
    states: tuple[int, ...]


@dataclass(frozen=True)
class Row:
    key: str
    start: int
    ids: tuple[int, ...]
    sampling: Sampling = GREEDY


@dataclass(frozen=True)
class Step:
    """What every rank does next. The rows are equally long, and `sample` asks for their next tokens."""

    connect: tuple[Connect, ...] = ()
    release: tuple[str, ...] = ()
    seal: tuple[Token, ...] = ()
    accept: tuple[Accept, ...] = ()
    expect: tuple[Expect, ...] = ()
    orders: tuple[tuple[Order, ...], ...] = ()
    """For each replica, or none at all."""
    admit: tuple[Admit, ...] = ()
    rows: tuple[Row, ...] = ()
    snapshots: tuple[Snapshot, ...] = ()
    sample: bool = False
    prefill: bool = False
    """The one row is a chunk of a prompt."""
    stop: bool = False


Samples = list[list[tuple[int, float, tuple[int, ...], tuple[float, ...]]]]
"""A step's result on rank 0: for each row and sampled position, the fields of a `Token` after its key."""

Command = Measure | Allocate | Connect | Prefill | Generate | Abort | Inspect | Stop
Event = (LoadedLayer | Loaded | Measured | Listening | Connected | Inspected | Stopped | Crashed) | (
    Prefilled | Committed | Token | Ended
)
CODEC = Codec(VERSION, Command | Event | Step)
