"""One forward pass across a worker's stages: eagerly, or for decode by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from disagg.engine.messages import Samples
from disagg.models.decoder import Decoder
from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch, Row, Shape, indexes
from disagg.pool.pool import Pool
from transceiver.memory import Tables

_SHORTEST_GRAPH = 256


class _Graph(NamedTuple):
    """Its inputs keep their addresses."""

    indexes: Tensor
    hidden: Tensor | None
    replay: Callable[[], Tensor]


class Graphs:
    """Captures a graph when a shape first occurs. Rows and lengths are rounded up to powers of two, so shapes are few.

    Every padding row, at every draft length, reads and writes one slot that no request can own.
    """

    def __init__(self, decoder: Decoder, pool: Pool, padding: Tables) -> None:
        self._decoder, self._pool, self._padding = decoder, pool, padding
        self._graphs: dict[Shape, _Graph] = {}
        self._memory = torch.cuda.graph_pool_handle() if pool.data.is_cuda else None

    def prepare(self, rows: Sequence[Row], cuts: Sequence[int]) -> _Graph:
        """Unless the shape is new, this does not wait for the GPU."""
        exact = Shape.of(rows, cuts)
        shape = Shape(
            _power_of_two(exact.rows), exact.cuts, _power_of_two(max(exact.longest, _SHORTEST_GRAPH)), ragged=True
        )
        if shape not in self._graphs:
            self._graphs[shape] = self._record(shape)
        self._graphs[shape].indexes.copy_(self._indexes(shape, rows), non_blocking=True)
        return self._graphs[shape]

    def _indexes(self, shape: Shape, rows: Sequence[Row]) -> Tensor:
        length = shape.cuts[-1]
        padding = Row([0] * length, 0, tuple(np.tile(t, length) for t in self._padding), [self._padding] * length)
        return indexes(
            self._pool.paging, shape, [*rows, *[padding] * (shape.rows - len(rows))], self._pool.data.is_cuda
        )

    def _record(self, shape: Shape) -> _Graph:
        device, length = self._pool.data.device, shape.cuts[-1]
        inputs, hidden = self._indexes(shape, []).to(device), None
        if self._pool.paging.shard.stage:
            hidden = torch.zeros(shape.rows, length, self._decoder.width, dtype=self._decoder.dtype, device=device)
        return _Graph(
            inputs, hidden, self._capture(lambda: self._decoder(Batch(self._pool, shape, inputs), hidden, length))
        )

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # Libraries set themselves up on first use, which a capture forbids. All the rows are padding.
        graph = torch.cuda.CUDAGraph()
        # The transceiver's thread goes on using the GPU meanwhile.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class Runner:
    def __init__(self, decoder: Decoder, pool: Pool, parallel: Parallel, graphs: Graphs | None = None) -> None:
        self._decoder, self._pool, self._parallel, self._graphs = decoder, pool, parallel, graphs

    def __call__(
        self, rows: Sequence[Row], cuts: Sequence[int], sample: int, layer_done: Callable[[int], None] = lambda _: None
    ) -> Samples:
        """On rank 0, each row's best token and its log-probability after each of the last `sample` positions."""
        shard, count = self._parallel.shard, len(rows)
        prepared = self._graphs.prepare(rows, cuts) if self._graphs else Batch.of(self._pool, rows, cuts)
        hidden = None
        if shard.stage:
            shape = (count, cuts[-1], self._decoder.width)
            hidden = self._parallel.take_over(shape, self._decoder.dtype, self._pool.data.device)
        if isinstance(prepared, Batch):
            output = self._decoder(prepared, hidden, sample, layer_done)
        else:
            if prepared.hidden is not None and hidden is not None:
                prepared.hidden[:count] = hidden
            output = prepared.replay()

        best = torch.empty(2, count, sample, dtype=torch.float64)
        if shard.stage < shard.layout.pp - 1:
            self._parallel.pass_on(output[:count])
        elif sample:
            best.copy_(output[:, :count])
        if not sample:
            return []
        logprobs, ids = self._parallel.to_leader(best).tolist()
        if shard.rank:
            return []
        return [list(zip(map(int, row), values, strict=True)) for row, values in zip(ids, logprobs, strict=True)]


def graphs_work(device: torch.device, tp: int) -> bool:
    """gloo's collectives cannot be captured, and NCCL's have not been tried. A stage of one rank has none."""
    return device.type == "cuda" and tp == 1


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
