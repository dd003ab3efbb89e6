"""The NIXL baselines: READs of the same pools, from descriptor lists that are prepared before the clock starts.

`nixl-per-request` makes its READs inside the clock, as an engine must. The others post READs that are already made.
"""

import os
import threading
import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from disagg.bench.fragments import fragments
from disagg.bench.messages import Arm, Card, Open
from disagg.bench.movers import Mover, Setup, Task
from disagg.errors import DisaggError
from disagg.pool.pages import Paging
from transceiver import Shard, plan
from transceiver.memory.placement import Placement

# The user's own values win.
_ENVIRONMENT = {
    "UCX_MEMTYPE_CACHE": "n",
    "UCX_MM_ERROR_HANDLING": "y",  # Otherwise endpoints that report errors drop from shared memory to TCP.
    "UCX_TCP_TX_SEG_SIZE": "1M",
    "UCX_TCP_RX_SEG_SIZE": "1M",
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",  # Otherwise a READ within one GPU goes through the host.
    "UCX_WARN_UNUSED_ENV_VARS": "n",
    "UCX_LOG_FILE": "stderr",
    "UCX_NET_DEVICES": "lo",
    "NIXL_LOG_LEVEL": "ERROR",
}
_POOL_THREADS = 4


def variants(setup: Setup) -> list[Setup]:
    """The ways to run NIXL that are each tried, so that the fastest counts."""
    pooled = replace(setup, nixl_threads=min(_POOL_THREADS, len(os.sched_getaffinity(0))))
    if not setup.tcp:
        return [setup, pooled]
    return [setup, replace(setup, nixl_progress_thread=True), replace(pooled, nixl_progress_thread=True)]


class _Source(NamedTuple):
    """The prepared descriptor lists for one sending rank. They hold each request's runs in turn."""

    local: Any
    remote: Any
    edges: list[int]
    """Where each request's descriptors start, and where the last one's end."""


class Nixl(Mover):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        self._contents = task.contents()
        self._memory = "VRAM" if task.device.type == "cuda" else "DRAM"
        self._sources: list[_Source] = []
        self._per_request = False
        self._prepared_reads: list[Any] = []
        self._request_reads: list[Any] = []

    def open(self, message: Open) -> Card:
        from nixl_cu13 import nixl_agent, nixl_agent_config

        # The reader polls for itself, and a progress thread would only take a core from it.
        target = self.task.role == "context"
        progress_thread = target and self.task.setup.nixl_progress_thread
        config = nixl_agent_config(enable_prog_thread=progress_thread, num_threads=self.task.setup.nixl_threads)
        self._agent = nixl_agent(f"{self.task.role}-{self.task.shard.rank}", config)
        data = self._contents.pool.data
        self._agent.register_memory(data)
        if target and not progress_thread:
            threading.Thread(target=self._answer, daemon=True).start()
        tables = tuple(tuple(table.tobytes() for table in tables) for tables in self._contents.tables)
        return Card(
            metadata=self._agent.get_agent_metadata(),
            base=data.data_ptr(),
            device=data.device.index or 0,
            tables=tables,
        )

    def meet(self, senders: Sequence[Card]) -> None:
        workload, ours = self.task.workload, self._contents.pool.memory.placement
        for (source, destination), pieces in plan(workload.spec, workload.context, workload.generation).items():
            if destination != self.task.shard.rank:
                continue
            card = senders[source]
            paging = Paging(Shard(workload.spec, workload.context, source), self.task.setup.block_size)
            theirs = Placement(paging.shard, tuple(paging.regions(1)), (card.base,), (2**62,))
            requests = []
            for sent, tables in zip(card.tables, self._contents.tables, strict=True):
                their_tables = tuple(np.frombuffer(table, np.int32) for table in sent)
                requests.append(fragments(pieces, (theirs, their_tables), (ours, tables), workload.tokens))
            runs = np.concatenate(requests)
            peer = self._agent.add_remote_agent(card.metadata)
            local = self._prepare("NIXL_INIT_AGENT", runs[:, 1], runs[:, 2], self.task.device.index or 0)
            remote = self._prepare(peer, runs[:, 0], runs[:, 2], card.device)
            self._sources.append(_Source(local, remote, [0, *accumulate(map(len, requests))]))
        self._prepared_reads = [self._make_read(source, 0, source.edges[-1]) for source in self._sources]

    def arm(self, message: Arm) -> None:
        self._per_request = message.method == "nixl-per-request"
        while self._request_reads:
            self._agent.release_xfer_handle(self._request_reads.pop())
        if self.task.role == "generation":
            self._contents.poison()

    def move(self) -> float:
        if self._per_request:
            reads, states = self._request_reads, []
            for source in self._sources:
                for start, stop in pairwise(source.edges):
                    reads.append(self._make_read(source, start, stop))
                    states.append(self._agent.transfer(reads[-1]))
        else:
            reads = self._prepared_reads
            states = [self._agent.transfer(read) for read in reads]
        for read, state in zip(reads, states, strict=True):
            while state == "PROC":
                state = self._agent.check_xfer_state(read)
            if state != "DONE":
                raise DisaggError("a NIXL READ failed; set NIXL_LOG_LEVEL=DEBUG to see why")
        return time.monotonic()

    def intact(self) -> bool:
        return self._contents.intact()

    def _answer(self) -> None:
        """Over TCP the target sends the bytes of a READ. Otherwise it is needed only to connect."""
        while True:
            self._agent.get_new_notifs()
            if self.task.setup.tcp:
                os.sched_yield()
            else:
                time.sleep(0.005)

    def _make_read(self, source: _Source, start: int, stop: int) -> Any:
        """An engine derives the indices from two block tables. A range costs less, which errs in NIXL's favour."""
        indices = np.arange(start, stop, dtype=np.int32)
        return self._agent.make_prepped_xfer("READ", source.local, indices, source.remote, indices)

    def _prepare(self, agent: str, addresses: Any, lengths: Any, device: int) -> Any:
        descriptors = np.column_stack((addresses, lengths, np.full(len(lengths), device))).astype(np.uint64)
        return self._agent.prep_xfer_dlist(agent, self._agent.get_xfer_descs(descriptors, self._memory))
