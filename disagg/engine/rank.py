"""A rank's process: load the weights, open the pool and the transceiver, then take steps until it is told to stop."""

import gc
import logging
import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import torch

from disagg.engine import graphs, lines
from disagg.engine import messages as m
from disagg.engine.context import ContextScheduler
from disagg.engine.executor import ContextExecutor, Executor, GenerationExecutor
from disagg.engine.flags import RouteName
from disagg.engine.generation import GenerationScheduler
from disagg.engine.host import free_bytes
from disagg.engine.loop import Loop
from disagg.engine.options import Options
from disagg.engine.processes import Pipe
from disagg.engine.roles import Role
from disagg.engine.runner import Runner
from disagg.engine.scheduler import Scheduler
from disagg.engine.sizing import Sizing
from disagg.engine.watchdog import Watchdog
from disagg.errors import DisaggError
from disagg.models.checkpoint import Checkpoint
from disagg.models.decoder import Decoder, Model
from disagg.models.digest import check_unchanged
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights
from disagg.pool.index import Shape
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from disagg.pool.store import Store
from disagg.sizes import show_size
from transceiver import Address, Receiver, Sender, Settings, Shard, interface_of

SWITCH_SECONDS = 0.0005
"""How long a thread that has a token to pass on may wait for one that is busy in Python."""
_COLLECT_AFTER = 20_000
"""New objects between collections. By default a few long prompts start one that walks the whole prefix tree."""


@dataclass(frozen=True)
class Seat:
    """A rank, and where it runs."""

    role: Role
    shard: Shard
    device: torch.device
    backend: str
    store: str | None
    threads: int
    host: str
    """The address at which its worker's other ranks reach it."""
    first_host: str


@torch.inference_mode()
def run(pipe: Pipe, model: Model, options: Options, seat: Seat) -> None:
    _set_up_process(seat)
    parallel = _join(seat)
    watchdog = Watchdog(options.step_timeout, pipe.send)
    loop = Loop(seat.shard, seat.device, lines.connect(parallel, seat.host), watchdog)
    weights = Weights(Checkpoint(model.folder), getattr(torch, model.dtype), seat.device)
    decoder = Decoder(model, weights, parallel, partial(pipe.send, m.LoadedLayer()))
    check_unchanged(weights.checkpoint.files, model.stamps)
    del weights
    paging = Paging(seat.shard, options.block_size)
    largest = _largest_step(model, seat, options)
    parallel.least(0)  # The wait for a rank that is still loading is no hang.
    with watchdog.timing("the warm-up step"):
        _warm_up(Runner(decoder, Pool(paging, 0, seat.device), parallel, largest), largest, seat.device)
    torch.cuda.empty_cache()
    parallel.least(0)  # Ranks that another process has started share this host's memory too.
    pipe.send(m.Loaded())
    pipe.receive()
    pipe.send(m.Measured(free_bytes(seat.device)))

    pool_bytes = parallel.least(pipe.receive().pool_bytes)
    pool = _pool(paging, pool_bytes, seat.device)
    sizing = Sizing(model.spec, seat.shard.layout, seat.role, options, pool_bytes)
    runner = Runner(decoder, pool, parallel, largest)
    if options.cuda_graphs and graphs.can_capture(seat.device, parallel):
        with watchdog.timing("the warm-up step"):
            by_layer = seat.role == "context" and options.overlap
            runner.capture(graphs.shapes(largest), decoder.longest + sizing.drafts, by_layer)
    transceiver = _transceiver(seat, parallel, pool, _settings(model, options, seat.shard, pipe, loop.tell))
    store = Store(pool, options.host_pool_bytes)

    executor: Executor
    scheduler: Scheduler
    if isinstance(transceiver, Sender):
        executor = ContextExecutor(runner, store, transceiver, options.overlap)
        scheduler = ContextScheduler(sizing, options, pipe.send, executor.transfers)
    else:
        states = [pool.reserve(0) for _ in range(sizing.scratch_states)]
        scratch = [states[row :: options.max_batch_size] for row in range(options.max_batch_size)]
        executor = GenerationExecutor(runner, store, transceiver, scratch, partial(pipe.send, m.Connected()))
        scheduler = GenerationScheduler(sizing, options, pipe.send, executor.transfers)
    own_front = Address(Address.parse(transceiver.local_address).host, options.port)
    front = parallel.broadcast(own_front.endpoint.encode()).decode()
    pipe.send(m.Listening(transceiver.address, pool_bytes, front))
    inspect = partial(_inspect, sizing, transceiver)
    threading.Thread(target=_listen, args=(pipe, loop.tell, inspect), name="commands", daemon=True).start()
    loop.run(executor, scheduler)
    parallel.least(0)
    pipe.send(m.Stopped())
    threading.Event().wait()


def _set_up_process(seat: Seat) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, interface_of(seat.host))
    os.environ.setdefault("NCCL_DEBUG", "WARN")
    # Every rank would repeat fla's advice to take a newer Triton than PyTorch has. Its warnings of real faults stay.
    logging.getLogger("fla.utils.env").addFilter(lambda record: "or newer is recommended" not in record.getMessage())
    sys.setswitchinterval(SWITCH_SECONDS)
    gc.set_threshold(_COLLECT_AFTER)
    torch.set_num_threads(seat.threads)
    if seat.device.type == "cuda":
        torch.cuda.set_device(seat.device)


def _join(seat: Seat) -> Parallel:
    parallel = Parallel(seat.shard)
    parallel.join(seat.store, seat.backend)
    # gloo has finished its chatter on standard output, and NCCL will write its log there.
    os.dup2(2, 1)
    return parallel


def _largest_step(model: Model, seat: Seat, options: Options) -> Shape:
    sizing, rows = Sizing(model.spec, seat.shard.layout, seat.role, options, 0), options.max_batch_size
    answers = rows if seat.role == "generation" else 0
    answer_tokens = answers * (1 + sizing.drafts)
    # A prompt saves its own state, and snapshots at its last block, at a branch and at every interval.
    saves = 3 * rows + options.step_tokens // sizing.allocators[0].snapshot_interval
    return Shape(answer_tokens + options.step_tokens, answers, answer_tokens, rows, saves)


def _warm_up(runner: Runner, largest: Shape, device: torch.device) -> None:
    """On a GPU the largest step shows that its activations fit. PyTorch gives a single token strides of its own."""
    few = Shape(2, min(largest.answers, 1), min(largest.answers, 1), 1, 1)
    for shape in (largest, few, few._replace(tokens=1)) if device.type == "cuda" else (few,):
        runner.warm_up(shape)


def _pool(paging: Paging, size: int, device: torch.device) -> Pool:
    try:
        return Pool(paging, size, device)
    except torch.OutOfMemoryError as error:
        raise DisaggError(f"{device} has no room for a pool of {show_size(size)}; lower --pool-size") from error


def _listen(pipe: Pipe, tell: Callable[[m.Command], None], inspect: Callable[[], m.Inspected]) -> None:
    with suppress(EOFError, OSError):
        while True:
            if isinstance(command := pipe.receive(), m.Inspect):
                pipe.send(inspect())
            else:
                tell(command)


def _inspect(sizing: Sizing, transceiver: Sender | Receiver) -> m.Inspected:
    counters = transceiver.counters
    buffered = (counters.buffer_bytes, counters.buffer_used_bytes, counters.buffer_peak_bytes)
    return m.Inspected(sizing.live_bytes, sizing.cached_bytes, *buffered, counters.rejected_messages)


def _settings(model: Model, options: Options, shard: Shard, pipe: Pipe, changed: Callable[[], None]) -> Settings:
    return Settings(
        route=RouteName(options.route).value,
        buffer_bytes=options.buffer_cap(shard),
        timeout=options.transfer_timeout,
        host=options.host,
        advertise=options.advertise,
        ports=options.ports,
        secrets=options.secrets,
        transport=options.transport,
        checksum=options.checksum,
        identity=model.identity,
        changed=changed,
        # The step's thread may be waiting for the lost rank in a collective, so it cannot be the one to tell.
        broken=lambda error: pipe.send(m.Crashed(str(error), "")),
    )


def _transceiver(seat: Seat, parallel: Parallel, pool: Pool, settings: Settings) -> Sender | Receiver:
    kind = Sender if seat.role == "context" else Receiver
    if seat.shard.rank:
        return kind(pool.memory, settings, str(Address.parse(parallel.broadcast(b"").decode()).via(seat.first_host)))
    leader = kind(pool.memory, settings)
    parallel.broadcast(leader.local_address.encode())
    return leader
