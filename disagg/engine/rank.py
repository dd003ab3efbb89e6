"""A rank's process: load the weights, open the pool and the transceiver, then take steps until it is told to stop."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue

import torch

from disagg.engine import messages as m
from disagg.engine import runner
from disagg.engine.context import ContextScheduler
from disagg.engine.executor import ContextExecutor, Executor, GenerationExecutor
from disagg.engine.generation import GenerationScheduler
from disagg.engine.host import free_bytes
from disagg.engine.options import Options
from disagg.engine.processes import Pipe
from disagg.engine.roles import Role
from disagg.engine.sampling import Sampling
from disagg.engine.scheduler import Scheduler
from disagg.engine.sizing import Sizing
from disagg.engine.watchdog import Watchdog
from disagg.errors import DisaggError
from disagg.models.checkpoint import Checkpoint
from disagg.models.decoder import Decoder, Model
from disagg.models.digest import check_unchanged
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights
from disagg.pool.batch import Row
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from disagg.pool.store import Store
from disagg.sizes import show_size
from transceiver.address import Address
from transceiver.layout import Shard
from transceiver.receiver import Receiver
from transceiver.sender import Sender
from transceiver.settings import Settings

_HEARTBEAT_SECONDS = 60
"""An idle rank 0 sends an empty step this often, so that the others' wait has a deadline."""


@dataclass(frozen=True)
class Seat:
    """A rank, and where it runs."""

    role: Role
    shard: Shard
    device: torch.device
    backend: str
    store: str | None
    threads: int
    interface: str
    """Through which it reaches its worker's other ranks."""
    first_host: str


@torch.inference_mode()
def run(pipe: Pipe, model: Model, options: Options, seat: Seat) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, seat.interface)
    torch.set_num_threads(seat.threads)
    if seat.device.type == "cuda":
        torch.cuda.set_device(seat.device)
    parallel = Parallel(seat.shard)
    parallel.join(seat.store, seat.backend)
    weights = Weights(Checkpoint(model.folder), getattr(torch, model.dtype), seat.device)
    decoder = Decoder(model, weights, parallel, partial(pipe.send, m.LoadedLayer()))
    check_unchanged(weights.checkpoint.files, model.stamps)
    del weights
    paging = Paging(seat.shard, options.block_size)
    watchdog = Watchdog(options.step_timeout, pipe.send)
    parallel.least(0)  # The wait for a rank that is still loading is no hang.
    with watchdog.timing("the warm-up step"):
        _warm_up(decoder, paging, parallel, seat, options)
        if seat.device.type == "cuda":
            torch.cuda.synchronize()
    torch.cuda.empty_cache()
    parallel.least(0)  # Ranks that another process has started share this host's memory too.
    pipe.send(m.Loaded())
    pipe.receive()
    pipe.send(m.Measured(free_bytes(seat.device)))

    pool_bytes = parallel.least(pipe.receive().pool_bytes)
    try:
        pool = Pool(paging, pool_bytes, seat.device)
    except torch.OutOfMemoryError as error:
        raise DisaggError(
            f"{seat.device} has no room for a pool of {show_size(pool_bytes)}; lower --pool-size"
        ) from error
    inbox: SimpleQueue[m.Command | None] = SimpleQueue()
    transceiver = _transceiver(seat, parallel, pool, _settings(model, options, seat.shard, pipe, inbox))
    sizing = Sizing(model.spec, seat.shard.layout, seat.role, options, pool_bytes)
    store = Store(pool, options.host_pool_bytes)

    executor: Executor
    scheduler: Scheduler
    padding = pool.reserve(1) if sizing.pads else ()
    if isinstance(transceiver, Sender):
        executor = ContextExecutor(runner.Runner(decoder, pool, parallel, padding), store, transceiver, options.overlap)
        scheduler = ContextScheduler(sizing, options, pipe.send, executor.transfers)
    else:
        states = [pool.reserve(0) for _ in range(sizing.scratch_states)]
        scratch = [states[row :: options.max_batch_size] for row in range(options.max_batch_size)]
        captures = options.cuda_graphs and runner.graphs_work(seat.device, parallel.tp)
        graphs = runner.Graphs(decoder, pool, padding) if captures else None
        forward = runner.Runner(decoder, pool, parallel, padding, graphs)
        executor = GenerationExecutor(forward, store, transceiver, scratch, partial(pipe.send, m.Connected()))
        scheduler = GenerationScheduler(sizing, options, pipe.send, executor.transfers)
    front = parallel.broadcast(Address(transceiver.control.host, options.port).endpoint.encode()).decode()
    pipe.send(m.Listening(transceiver.address, pool_bytes, front))
    inspect = partial(_inspect, sizing, transceiver)
    execute = watchdog.timing("a step")(executor.execute)
    threading.Thread(target=_listen, args=(pipe, inbox, inspect), name="commands", daemon=True).start()
    if seat.shard.rank == 0:
        _lead(scheduler, execute, parallel, inbox)
    else:
        while not (step := m.CODEC.decode(parallel.broadcast(b""))).stop:
            execute(step)
    parallel.least(0)
    pipe.send(m.Stopped())
    threading.Event().wait()


def _warm_up(decoder: Decoder, paging: Paging, parallel: Parallel, seat: Seat, options: Options) -> None:
    """Run one step in a pool of its own, which loads the kernels. That pool is gone before the real one is sized."""
    tokens = 1
    if seat.role == "context":
        tokens = min(options.chunk_tokens, *options.expected_tokens, 2 if seat.device.type == "cpu" else 1 << 30)
    pagings = [Paging(shard, options.block_size) for shard in seat.shard.layout.shards(seat.shard.spec)]
    while tokens > 1 and options.pool_bytes and max(p.request_bytes(tokens) for p in pagings) > options.pool_bytes:
        tokens //= 2
    pool = Pool(paging, paging.request_bytes(tokens), seat.device)
    tables = pool.reserve(tokens)
    row = Row([0] * tokens, 0, tables, [tables])
    runner.Runner(decoder, pool, parallel).prefill(row, [tokens], Sampling(), lambda _: None)


def _lead(
    scheduler: Scheduler,
    execute: Callable[[m.Step], m.Samples],
    parallel: Parallel,
    inbox: SimpleQueue[m.Command | None],
) -> None:
    """The inbox gets each command, and None whenever a transfer has news."""
    idle = False
    while True:
        commands = []
        with suppress(Empty):
            commands.append(inbox.get(idle, _HEARTBEAT_SECONDS))
            while True:
                commands.append(inbox.get_nowait())
        if m.Stop() in commands:
            parallel.broadcast(m.CODEC.encode(m.Step(stop=True)))
            return
        for command in filter(None, commands):
            scheduler.submit(command)
        step, waited = scheduler.next_step(), idle and not commands
        idle = step == m.Step()
        if waited or not idle:
            parallel.broadcast(m.CODEC.encode(step))
            scheduler.ran(step, execute(step))


def _listen(pipe: Pipe, inbox: SimpleQueue[m.Command | None], inspect: Callable[[], m.Inspected]) -> None:
    with suppress(EOFError, OSError):
        while True:
            if isinstance(command := pipe.receive(), m.Inspect):
                pipe.send(inspect())
            else:
                inbox.put(command)


def _inspect(sizing: Sizing, transceiver: Sender | Receiver) -> m.Inspected:
    buffer = transceiver.buffer
    buffered = (buffer.data.nbytes, buffer.used_bytes, buffer.peak_bytes) if buffer else (0, 0, 0)
    return m.Inspected(sizing.live_bytes, sizing.cached_bytes, *buffered, transceiver.control.rejected)


def _settings(
    model: Model, options: Options, shard: Shard, pipe: Pipe, inbox: SimpleQueue[m.Command | None]
) -> Settings:
    return Settings(
        options.route,
        options.buffer_cap(shard),
        options.transfer_timeout,
        host=options.host,
        advertise=options.advertise,
        ports=options.ports,
        secrets=options.secrets,
        transport=options.transport,
        checksum=options.checksum,
        identity=model.identity,
        changed=partial(inbox.put, None) if shard.rank == 0 else lambda: None,
        # The step's thread may be waiting for the lost rank in a collective, so it cannot be the one to tell.
        broken=lambda error: pipe.send(m.Crashed(str(error), "")),
    )


def _transceiver(seat: Seat, parallel: Parallel, pool: Pool, settings: Settings) -> Sender | Receiver:
    kind = Sender if seat.role == "context" else Receiver
    if seat.shard.rank:
        return kind(pool.memory, settings, str(Address.parse(parallel.broadcast(b"").decode()).via(seat.first_host)))
    leader = kind(pool.memory, settings)
    parallel.broadcast(str(leader.control.address).encode())
    return leader
