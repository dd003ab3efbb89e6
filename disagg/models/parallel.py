"""The collectives of one worker, kept apart from the model's mathematics."""

from copy import copy
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from transceiver import Shard

TIMEOUT = timedelta(minutes=30)


class Parallel:
    """A rank's place in its worker. A worker of one rank never touches `torch.distributed`."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.tp, self.tp_rank = shard.layout.tp, shard.tp_rank
        self._stage: dist.ProcessGroup | None = None
        self._pipeline: dist.ProcessGroup | None = None
        self._replica: dist.ProcessGroup | None = None
        self._through_host = True

    @property
    def replica(self) -> "Parallel":
        """As a layer with a cache sees it: among only the ranks that share a request's heads."""
        inner = copy(self)
        if self.shard.layout.attention_dp > 1:
            inner.tp, inner._stage = self.shard.layout.cache_tp, self._replica
            inner.tp_rank = self.tp_rank % inner.tp
        return inner

    @property
    def capturable(self) -> bool:
        """Whether a CUDA graph can hold this stage's collectives. It cannot hold gloo's."""
        return self.tp == 1 or not self._through_host

    def join(self, store: str | None, backend: str) -> None:
        """Meet the others at the file `store`, or at `torchrun`'s. Activations use `backend`, and the rest gloo."""
        layout = self.shard.layout
        if layout.ranks == 1:
            return
        files = dist.FileStore(store, layout.ranks) if store else None
        dist.init_process_group("gloo", store=files, rank=self.shard.rank, world_size=layout.ranks, timeout=TIMEOUT)
        backend = backend if self.least(backend == "nccl") else "gloo"
        stages = [list(range(stage * layout.tp, (stage + 1) * layout.tp)) for stage in range(layout.pp)]
        pipelines = [list(ranks) for ranks in zip(*stages, strict=True)]
        if layout.tp > 1:
            self._stage = dist.new_subgroups_by_enumeration(stages, TIMEOUT, backend)[0]
        if 1 < layout.cache_tp < layout.tp:
            replicas = [
                list(range(first, first + layout.cache_tp)) for first in range(0, layout.ranks, layout.cache_tp)
            ]
            self._replica = dist.new_subgroups_by_enumeration(replicas, TIMEOUT, backend)[0]
        if layout.pp > 1:
            self._pipeline = dist.new_subgroups_by_enumeration(pipelines, TIMEOUT, backend)[0]
        self._through_host = backend == "gloo"

    def share(self, size: int) -> range:
        """This rank's part of an axis that need not divide evenly."""
        return range(size * self.tp_rank // self.tp, size * (self.tp_rank + 1) // self.tp)

    def sum(self, partial: Tensor) -> Tensor:
        if self.tp > 1:
            partial = partial.contiguous()
            dist.all_reduce(partial, group=self._stage)
        return partial

    def pass_on(self, hidden: Tensor) -> None:
        # gloo sends only host memory.
        hidden = hidden.cpu() if self._through_host else hidden
        dist.send(hidden.contiguous(), self.shard.rank + self.tp, self._pipeline)

    def take_over(self, hidden: Tensor) -> None:
        """Fill it with the previous stage's."""
        landing = torch.empty_like(hidden, device="cpu") if self._through_host and hidden.is_cuda else hidden
        dist.recv(landing, self.shard.rank - self.tp, self._pipeline)
        hidden.copy_(landing)

    def least(self, number: int) -> int:
        """The smallest of all the ranks' numbers. None returns before all have asked."""
        numbers = torch.tensor([number], dtype=torch.int64)
        if self.shard.layout.ranks > 1:
            dist.all_reduce(numbers, dist.ReduceOp.MIN)
        return int(numbers)

    def broadcast(self, data: bytes) -> bytes:
        """Rank 0's bytes, on every rank."""
        if self.shard.layout.ranks == 1:
            return data
        size = torch.tensor([len(data)])
        dist.broadcast(size, 0)
        buffer = bytearray(data if self.shard.rank == 0 else int(size))
        dist.broadcast(torch.frombuffer(buffer, dtype=torch.uint8), 0)
        return bytes(buffer)
