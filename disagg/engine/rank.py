"""A rank's process: load the weights, open the pool and the transceiver, then take steps until it is killed."""

import os
import threading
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
from disagg.engine.options import Options, Role
from disagg.engine.processes import Pipe
from disagg.engine.scheduler import Scheduler
from disagg.engine.sizing import Sizing
from disagg.errors import DisaggError
from disagg.models.checkpoint import Checkpoint
from disagg.models.decoder import Decoder, Model
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights
from disagg.pool.batch import Row
from disagg.pool.pages import Paging
from disagg.pool.pool import Pool
from disagg.pool.store import Store
from disagg.sizes import show_size
from transceiver.layout import Shard
from transceiver.receiver import Receiver
from transceiver.sender import Sender
from transceiver.transfer import Settings

_HEARTBEAT_SECONDS = 60
"""An idle rank 0 sends an empty step this often, so that the others' wait has a deadline."""


@dataclass(frozen=True)
class Seat:
    """A rank, and where it runs."""

    role: Role
    shard: Shard
    device: torch.device
    backend: str
    store: str
    threads: int


@torch.inference_mode()
def run(pipe: Pipe, model: Model, options: Options, seat: Seat) -> None:
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        os.environ.setdefault(name, "lo")
    torch.set_num_threads(seat.threads)
    if seat.device.type == "cuda":
        torch.cuda.set_device(seat.device)
    parallel = Parallel(seat.shard)
    parallel.join(seat.store, seat.backend)
    weights = Weights(Checkpoint(model.folder), getattr(torch, model.dtype), seat.device)
    decoder = Decoder(model, weights, parallel, partial(pipe.send, m.LoadedLayer()))
    del weights
    paging = Paging(seat.shard, options.block_size)
    _warm_up(decoder, paging, parallel, seat, options)
    torch.cuda.empty_cache()
    pipe.send(m.Loaded())
    pipe.receive()
    pipe.send(m.Measured(free_bytes(seat.device)))

    pool_bytes = pipe.receive().pool_bytes
    try:
        pool = Pool(paging, pool_bytes, seat.device)
    except torch.OutOfMemoryError as error:
        raise DisaggError(
            f"{seat.device} has no room for a pool of {show_size(pool_bytes)}; lower --pool-size"
        ) from error
    inbox: SimpleQueue[m.Command | None] = SimpleQueue()
    transceiver = _transceiver(seat, parallel, pool, _settings(model, options, seat.shard, inbox))
    sizing = Sizing(model.spec, seat.shard.layout, seat.role, options, pool_bytes)
    store = Store(pool, options.host_pool_bytes)

    executor: Executor
    scheduler: Scheduler
    if isinstance(transceiver, Sender):
        executor = ContextExecutor(runner.Runner(decoder, pool, parallel), store, transceiver, options.overlap)
        scheduler = ContextScheduler(sizing, options, pipe.send, executor.transfers)
    else:
        padding, states = pool.reserve(1), [pool.reserve(0) for _ in range(sizing.scratch_states)]
        scratch = [states[row :: options.max_batch_size] for row in range(options.max_batch_size)]
        captures = options.cuda_graphs and runner.graphs_work(seat.device, parallel.tp)
        forward = runner.Runner(decoder, pool, parallel, runner.Graphs(decoder, pool, padding) if captures else None)
        executor = GenerationExecutor(forward, store, transceiver, scratch, partial(pipe.send, m.Connected()))
        scheduler = GenerationScheduler(sizing, options, pipe.send, executor.transfers)
    pipe.send(m.Listening(transceiver.address))
    if seat.shard.rank == 0:
        threading.Thread(target=_listen, args=(pipe, inbox), name="commands", daemon=True).start()
        _lead(scheduler, executor, parallel, inbox)
    while True:
        executor.execute(m.CODEC.decode(parallel.broadcast(b"")))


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
    runner.Runner(decoder, pool, parallel)([Row([0] * tokens, 0, tables, [tables])], [tokens], 1)


def _lead(scheduler: Scheduler, executor: Executor, parallel: Parallel, inbox: SimpleQueue[m.Command | None]) -> None:
    """The inbox gets each command, and None whenever a transfer has news."""
    while True:
        while not inbox.empty():
            if command := inbox.get():
                scheduler.submit(command)
        step = scheduler.next_step()
        if step == m.Step():
            with suppress(Empty):
                if command := inbox.get(timeout=_HEARTBEAT_SECONDS):
                    scheduler.submit(command)
                continue
        parallel.broadcast(m.CODEC.encode(step))
        scheduler.ran(step, executor.execute(step))


def _listen(pipe: Pipe, inbox: SimpleQueue[m.Command | None]) -> None:
    with suppress(EOFError, OSError):
        while True:
            inbox.put(pipe.receive())


def _settings(model: Model, options: Options, shard: Shard, inbox: SimpleQueue[m.Command | None]) -> Settings:
    buffer_bytes = options.buffer_cap(shard)
    changed = partial(inbox.put, None) if shard.rank == 0 else lambda: None
    return Settings(options.route, buffer_bytes, options.transfer_timeout, identity=model.identity, changed=changed)


def _transceiver(seat: Seat, parallel: Parallel, pool: Pool, settings: Settings) -> Sender | Receiver:
    kind = Sender if seat.role == "context" else Receiver
    if seat.shard.rank:
        return kind(pool.memory, settings, parallel.broadcast(b"").decode())
    leader = kind(pool.memory, settings)
    parallel.broadcast(leader.address.encode())
    return leader
