"""The NIXL baselines: READs of the same pools, with all that can be prepared done before the clock starts."""

import os
import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from disagg.bench.fragments import fragments
from disagg.bench.messages import Card, Open
from disagg.bench.movers import Mover, Task
from disagg.errors import DisaggError
from disagg.pool.pages import BLOCK_SIZE, Paging
from transceiver.layouts.layout import Shard
from transceiver.layouts.plan import plan
from transceiver.links.ucx import worker as ucx
from transceiver.memory.placement import Placement

THREADS = (0, 4)
"""Each is tried, and the better counts: READs posted by the caller, or by a pool of NIXL's threads."""


class Nixl(Mover):
    def __init__(self, task: Task) -> None:
        super().__init__(task)
        ucx.set_defaults()
        os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        self._block_size = task.workload.large_block_size() if task.method == "nixl-large-blocks" else BLOCK_SIZE
        self._contents = task.contents(self._block_size)
        self._memory = "VRAM" if task.device.type == "cuda" else "DRAM"
        self._reads: list[Any] = []

    def open(self, message: Open) -> Card:
        from nixl_cu13 import nixl_agent, nixl_agent_config

        # NIXL's progress thread spins, and takes a core from the reader, which polls for itself.
        threads = min(THREADS[message.variant], len(os.sched_getaffinity(0)))
        config = nixl_agent_config(enable_prog_thread=False, num_threads=threads)
        self._agent = nixl_agent(f"{self.task.role}-{self.task.shard.rank}", config)
        data = self._contents.pool.data
        self._agent.register_memory(data)
        if self.task.role == "context":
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
            card, paging = senders[source], Paging(Shard(workload.spec, workload.context, source), self._block_size)
            theirs = Placement(paging.shard, tuple(paging.regions(1)), (card.base,), (2**62,))
            runs = np.concatenate(
                [
                    fragments(
                        pieces,
                        (theirs, tuple(np.frombuffer(table, np.int32) for table in remote)),
                        (ours, local),
                        workload.tokens,
                    )
                    for remote, local in zip(card.tables, self._contents.tables, strict=True)
                ]
            )
            peer = self._agent.add_remote_agent(card.metadata)
            lists = [
                self._prepare("NIXL_INIT_AGENT", runs[:, 1], runs[:, 2], self.task.device.index or 0),
                self._prepare(peer, runs[:, 0], runs[:, 2], card.device),
            ]
            every = np.arange(len(runs), dtype=np.int32)
            self._reads.append((self._agent.make_prepped_xfer("READ", lists[0], every, lists[1], every), lists))

    def arm(self, round: int) -> None:
        if self.task.role == "generation":
            self._contents.poison()

    def move(self) -> None:
        states = [self._agent.transfer(read) for read, _ in self._reads]
        for (read, _), state in zip(self._reads, states, strict=True):
            while state == "PROC":
                state = self._agent.check_xfer_state(read)
            if state != "DONE":
                raise DisaggError("a NIXL READ failed; set NIXL_LOG_LEVEL=DEBUG to see why")

    def intact(self) -> bool:
        return self._contents.intact()

    def _answer(self) -> None:
        """On one host a READ needs its target only to connect."""
        while True:
            self._agent.get_new_notifs()
            time.sleep(0.005)

    def _prepare(self, agent: str, addresses: Any, lengths: Any, device: int) -> Any:
        descriptors = np.column_stack((addresses, lengths, np.full(len(lengths), device))).astype(np.uint64)
        return self._agent.prep_xfer_dlist(agent, self._agent.get_xfer_descs(descriptors, self._memory))
