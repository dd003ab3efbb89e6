"""A rank's part in each method but NIXL's: the product's own transceiver, and the plain copy."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import torch

from disagg.bench.contents import Contents
from disagg.bench.messages import Card, Open
from disagg.bench.workloads import Workload
from disagg.engine.roles import Role
from disagg.pool.pages import BLOCK_SIZE
from transceiver.copy.cpu import copier as host
from transceiver.layouts.layout import Shard
from transceiver.receiving.incoming import Incoming
from transceiver.receiving.receiver import Receiver
from transceiver.sending.sender import Sender
from transceiver.settings import Settings


@dataclass(frozen=True)
class Task:
    workload: Workload
    method: str
    role: Role
    shard: Shard
    device: torch.device
    buffer_bytes: int | None

    def contents(self, block_size: int = BLOCK_SIZE) -> Contents:
        sends = self.role == "context"
        contents = Contents(self.workload, self.shard, block_size, self.device, 2 * self.shard.rank + sends)
        if sends:
            contents.fill()
        return contents


class Mover:
    """Only `move` is timed, and only on the generation side."""

    buffer_bytes = 0

    def __init__(self, task: Task) -> None:
        self.task = task

    def open(self, message: Open) -> Card:
        return Card()

    def meet(self, senders: Sequence[Card]) -> None:
        pass

    def arm(self, round: int) -> None:
        raise NotImplementedError

    def move(self) -> None:
        raise NotImplementedError

    def intact(self) -> bool:
        raise NotImplementedError


class Transceiver(Mover):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self._contents = task.contents()
        self._incoming: list[Incoming] = []

    def open(self, message: Open) -> Card:
        kind = Sender if self.task.role == "context" else Receiver
        method, checksum = self.task.method, self.task.method == "ucx-checksum" or None
        settings = Settings("direct" if method == "direct" else "ucx", self.task.buffer_bytes, 300, checksum=checksum)
        self._rank: Sender | Receiver = kind(self._contents.pool.memory, settings, message.leader)
        self.buffer_bytes = self._rank.buffer.data.nbytes if self._rank.buffer else 0
        return Card(self._rank.address)

    def meet(self, senders: Sequence[Card]) -> None:
        assert isinstance(self._rank, Receiver)
        self._sender = senders[0].address
        self._rank.connect(self._sender)

    def arm(self, round: int) -> None:
        """Leave things as they stand in service when prefill ends: offered, and not yet asked for."""
        tokens, keys = self.task.workload.tokens, [f"{round}.{n}" for n in range(self.task.workload.requests)]
        if isinstance(self._rank, Sender):
            for key, tables in zip(keys, self._contents.tables, strict=True):
                self._rank.offer(key, tokens, tables).seal()
            return
        self._contents.poison()
        self._incoming = [self._rank.expect(self._sender, key, tokens) for key in keys]
        while not all(incoming.offered or incoming.done for incoming in self._incoming):
            os.sched_yield()

    def move(self) -> None:
        for incoming, tables in zip(self._incoming, self._contents.tables, strict=True):
            incoming.receive(tables)
        for incoming in self._incoming:
            incoming.wait()

    def intact(self) -> bool:
        return self._contents.intact()


class PlainCopy(Mover):
    """One contiguous copy in one process. On the CPU it is memcpy, on as many threads as a direct transfer uses."""

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        words = torch.empty(-(-task.workload.nbytes // 8), dtype=torch.int64, device=task.device).random_()
        self._source = words.view(torch.uint8)[: task.workload.nbytes]
        self._destination = torch.zeros_like(self._source)
        self._threads = ThreadPoolExecutor(host.THREADS * task.workload.generation.ranks)
        if not words.is_cuda:
            threads = min(len(os.sched_getaffinity(0)), host.THREADS * task.workload.generation.ranks)
            self._parts = [np.array_split(side.numpy(), threads) for side in (self._destination, self._source)]

    def arm(self, round: int) -> None:
        self._destination.fill_(0xFF)

    def move(self) -> None:
        if self._source.is_cuda:
            self._destination.copy_(self._source)
            torch.cuda.synchronize()
        else:
            list(self._threads.map(np.copyto, *self._parts))

    def intact(self) -> bool:
        return torch.equal(self._source, self._destination)
