"""One forward pass across a worker's stages: eagerly, or for decode by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.engine.messages import Samples
from disagg.engine.sampling import Sampling, choose
from disagg.models.decoder import Decoder
from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch, Row, Shape, indexes, padding_row
from disagg.pool.pool import Pool
from transceiver.placement import Tables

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
        padding = padding_row(self._padding, shape.cuts)
        return indexes(
            self._pool.paging, shape, [*rows, *[padding] * (shape.rows - len(rows))], self._pool.data.is_cuda
        )

    def _record(self, shape: Shape) -> _Graph:
        device, length = self._pool.data.device, shape.cuts[-1]
        inputs, hidden = self._indexes(shape, []).to(device), None
        if self._pool.paging.shard.stage:
            hidden = torch.zeros(shape.rows, length, self._decoder.width, dtype=self._decoder.dtype, device=device)
        return _Graph(inputs, hidden, self._capture(lambda: self._decoder(Batch(self._pool, shape, inputs), hidden)))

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
    def __init__(
        self, decoder: Decoder, pool: Pool, parallel: Parallel, padding: Tables = (), graphs: Graphs | None = None
    ) -> None:
        self._padding = padding
        self._decoder, self._pool, self._parallel, self._graphs = decoder, pool, parallel, graphs

    def prefill(
        self, row: Row, cuts: Sequence[int], sampling: Sampling | None, layer_done: Callable[[int], None]
    ) -> Samples:
        """Run a chunk of a prompt. With `sampling`, rank 0 gets the token that follows it."""
        batch = Batch.of(self._pool, [row], cuts, self._padding)
        output = self._pass_on(self._decoder(batch, self._take_over([row]), layer_done))
        return self._sample(output, [row], [sampling], 1) if sampling else []

    def decode(self, rows: Sequence[Row], samplings: Sequence[Sampling]) -> Samples:
        """Rank 0 gets the token that follows each position of each row."""
        length = len(rows[0].ids)
        cuts = range(1, length + 1)
        prepared = self._graphs.prepare(rows, cuts) if self._graphs else Batch.of(self._pool, rows, cuts, self._padding)
        hidden = self._take_over(rows)
        if isinstance(prepared, Batch):
            output = self._decoder(prepared, hidden)
        else:
            if prepared.hidden is not None and hidden is not None:
                prepared.hidden[: len(rows)] = hidden
            output = prepared.replay()[: len(rows)]
        return self._sample(self._pass_on(output), rows, samplings, length)

    def _take_over(self, rows: Sequence[Row]) -> Tensor | None:
        if not self._parallel.shard.stage:
            return None
        shape = (len(rows), len(rows[0].ids), self._decoder.width)
        return self._parallel.take_over(shape, self._decoder.dtype, self._pool.data.device)

    def _pass_on(self, hidden: Tensor) -> Tensor | None:
        """Only the last stage keeps its output."""
        if self._parallel.shard.stage == self._parallel.shard.layout.pp - 1:
            return hidden
        self._parallel.pass_on(hidden)
        return None

    def _sample(self, hidden: Tensor | None, rows: Sequence[Row], samplings: Sequence[Sampling], last: int) -> Samples:
        shard, top = self._parallel.shard, min(max(each.top_logprobs for each in samplings), self._decoder.words)
        chosen = torch.empty(2, len(rows), last, 1 + top, dtype=torch.float64)
        if hidden is not None:
            logprobs = self._decoder.logprobs(hidden[:, -last:])
            if shard.tp_rank == 0:
                chosen.copy_(choose(logprobs, samplings, [row.start + len(row.ids) + 1 - last for row in rows], top))
        chosen = self._parallel.to_leader(chosen)
        if shard.rank:
            return []
        stops = [1 + each.top_logprobs for each in samplings]
        return [
            [(i[0], v[0], tuple(i[1:stop]), tuple(v[1:stop])) for i, v in zip(ids, values, strict=True)]
            for ids, values, stop in zip(chosen[0].long().tolist(), chosen[1].tolist(), stops, strict=True)
        ]


def graphs_work(device: torch.device, tp: int) -> bool:
    """gloo's collectives cannot be captured, and NCCL's have not been tried. A stage of one rank has none."""
    return device.type == "cuda" and tp == 1


def _power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()
