"""What the command says to a worker, what the worker answers, and what rank 0 tells the other ranks."""

from dataclasses import dataclass

from disagg.engine.sampling import GREEDY, Sampling
from disagg.pool.orders import Order
from transceiver import Codec, Flow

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
    """The state that a row left in that scratch, at that position, becomes the request's own."""

    key: str
    scratch: int
    position: int


@dataclass(frozen=True)
class Snapshot:
    tokens: int
    states: tuple[int, ...]


@dataclass(frozen=True)
class Row:
    """A chunk of a prompt, or an answer's last token and any draft."""

    key: str
    start: int
    ids: tuple[int, ...]
    """A negative id counts from the end of the previous step's samples."""
    sampling: Sampling = GREEDY
    prompt: bool = False
    samples: int = 1
    """The next token is wanted after that many of its last ones."""
    snapshots: tuple[Snapshot, ...] = ()
    scratch: int | None = None
    """With a draft: which of the scratch states take the row's."""


@dataclass(frozen=True)
class Step:
    """What every rank does next. Among the rows, the answers come before the prompts."""

    connect: tuple[Connect, ...] = ()
    committed: tuple[str, ...] = ()
    """A rank may get this step before it hears of those commits, and must wait for them before it frees a block."""
    release: tuple[str, ...] = ()
    accept: tuple[Accept, ...] = ()
    expect: tuple[Expect, ...] = ()
    orders: tuple[tuple[Order, ...], ...] = ()
    """For each replica, or none at all."""
    admit: tuple[Admit, ...] = ()
    rows: tuple[Row, ...] = ()
    stop: bool = False


# To rank 0.


@dataclass(frozen=True)
class Sample:
    id: int
    logprob: float
    top_ids: tuple[int, ...] = ()
    top_logprobs: tuple[float, ...] = ()

    def token(self, key: str, batch_size: int = 1, drafted: bool = False) -> Token:
        return Token(key, self.id, self.logprob, self.top_ids, self.top_logprobs, batch_size, drafted)


@dataclass(frozen=True)
class Ran:
    """The last stage has finished the oldest step that has rows."""

    samples: tuple[Sample, ...]


Command = Measure | Allocate | Connect | Prefill | Generate | Abort | Inspect | Stop
Event = (LoadedLayer | Loaded | Measured | Listening | Connected | Inspected | Stopped | Crashed) | (
    Prefilled | Committed | Token | Ended
)
CODEC = Codec(VERSION, Command | Event | Step | Ran)
