"""A rank's part in each method but NIXL's: the product's own transceiver, and the plain copy."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from disagg.bench import waits
from disagg.bench.contents import Contents
from disagg.bench.messages import Arm, Card, Open
from disagg.bench.workloads import Workload
from disagg.engine.roles import Role
from transceiver import Incoming, Receiver, Sender, Settings, Shard
from transceiver.copy.cpu.copier import THREADS
from transceiver.links.interface import Linker
from transceiver.memory.buffer import TransferBuffer
from transceiver.parts import Parts
from transceiver.runtime.loop import Loop


@dataclass(frozen=True)
class Setup:
    """What a set of processes is started for. Methods that differ only inside the clock share one."""

    mover: str
    """`nixl` for all of NIXL's methods, and otherwise the method."""
    block_size: int
    tcp: bool
    buffer_bytes: int | None
    nixl_threads: int = 0
    """The size of NIXL's pool of threads that post READs. With none, the caller posts them."""
    nixl_progress_thread: bool = False
    """Whether the target of a READ runs NIXL's own progress thread."""


@dataclass(frozen=True)
class Task:
    workload: Workload
    setup: Setup
    role: Role
    shard: Shard
    device: torch.device

    def contents(self) -> Contents:
        sends = self.role == "context"
        contents = Contents(self.workload, self.shard, self.setup.block_size, self.device, 2 * self.shard.rank + sends)
        if sends:
            contents.fill()
        return contents


class Mover:
    """Only `move` is timed, and only on the generation side."""

    buffer_bytes = 0
    transport = ""

    def __init__(self, task: Task) -> None:
        self.task = task

    def open(self, message: Open) -> Card:
        return Card()

    def meet(self, senders: Sequence[Card]) -> None:
        pass

    def arm(self, message: Arm) -> None:
        raise NotImplementedError

    def move(self) -> float:
        """Gives the time at which the bytes were known to have arrived."""
        raise NotImplementedError

    def intact(self) -> bool:
        raise NotImplementedError


class _Unmapped(Parts):
    """UCX reads each chunk into the receiver's buffer, with the checksum, as it does between hosts."""

    def linkers(self, settings: Settings, loop: Loop, buffer: TransferBuffer, host: str) -> list[Linker]:
        # Otherwise UCX would map a GPU's buffer again for each read. Between hosts there is no such cost.
        os.environ.setdefault("UCX_CUDA_IPC_CACHE", "y")
        return super().linkers(settings, loop, buffer, host)[-1:]


class Transceiver(Mover):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._contents = task.contents()
        self._incoming: list[Incoming] = []
        self._waiter = waits.Block()
        self._waiters = {"block": self._waiter}

    def open(self, message: Open) -> Card:
        kind = Sender if self.task.role == "context" else Receiver
        settings = Settings(
            route="direct" if self.task.setup.mover == "direct" else "ucx",
            buffer_bytes=self.task.setup.buffer_bytes,
            timeout=300,
            checksum=True if self.task.setup.mover == "ucx-checksum" else None,
            changed=lambda: self._waiter.changed(),
        )
        parts = _Unmapped() if self.task.setup.mover == "ucx-unmapped" else Parts()
        self._rank: Sender | Receiver = kind(self._contents.pool.memory, settings, message.leader, parts=parts)
        self.buffer_bytes = self._rank.counters.buffer_bytes
        return Card(self._rank.address)

    def meet(self, senders: Sequence[Card]) -> None:
        assert isinstance(self._rank, Receiver)
        self._sender = senders[0].address
        self._rank.connect(self._sender)

    def arm(self, message: Arm) -> None:
        """Leave things as they stand in service when prefill ends: offered, and not yet asked for."""
        tokens = self.task.workload.tokens
        keys = [f"{message.round}.{n}" for n in range(self.task.workload.requests)]
        if isinstance(self._rank, Sender):
            for key, tables in zip(keys, self._contents.tables, strict=True):
                self._rank.offer(key, tokens, tables).seal()
            return
        self._contents.poison()
        self._incoming = [self._rank.expect(self._sender, key, tokens) for key in keys]
        while not all(incoming.offered or incoming.done for incoming in self._incoming):
            os.sched_yield()
        if message.wait not in self._waiters:
            self._waiters[message.wait] = waits.start(message.wait, self.task.shard.rank)
        self._waiter = self._waiters[message.wait]
        self._waiter.watch(self._incoming)

    def move(self) -> float:
        for incoming, tables in zip(self._incoming, self._contents.tables, strict=True):
            incoming.receive(tables)
        end = self._waiter.wait(self._incoming)
        for incoming in self._incoming:
            if incoming.error:
                raise incoming.error
        self.transport = "+".join(sorted({flow.transport for flow in self._incoming[0].receipt.flows}))
        return end

    def intact(self) -> bool:
        return self._contents.intact()


class PlainCopy(Mover):
    """One contiguous copy in one process. On the CPU it is memcpy, on as many threads as a direct transfer uses."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        words = torch.empty(-(-task.workload.nbytes // 8), dtype=torch.int64, device=task.device).random_()
        self._source = words.view(torch.uint8)[: task.workload.nbytes]
        self._destination = torch.zeros_like(self._source)
        self._threads = ThreadPoolExecutor(THREADS * task.workload.generation.ranks)
        if not words.is_cuda:
            threads = min(len(os.sched_getaffinity(0)), THREADS * task.workload.generation.ranks)
            self._parts = [np.array_split(side.numpy(), threads) for side in (self._destination, self._source)]

    def arm(self, message: Arm) -> None:
        self._destination.fill_(0xFF)

    def move(self) -> float:
        if self._source.is_cuda:
            self._destination.copy_(self._source)
            torch.cuda.synchronize()
        else:
            list(self._threads.map(np.copyto, *self._parts))
        return time.monotonic()

    def intact(self) -> bool:
        return torch.equal(self._source, self._destination)
