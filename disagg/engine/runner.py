"""One step's forward pass on this rank, and its sampling. On a GPU all of it is only queued."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from disagg.engine.graphs import Graphs, LayerDone
from disagg.engine.messages import Sample
from disagg.engine.sampling import MAX_TOP_LOGPROBS, Sampling, choose
from disagg.models.decoder import Decoder
from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch
from disagg.pool.index import Row, Shape
from disagg.pool.pool import Pool

Outcome = Callable[[], tuple[Sample, ...]]
"""Waits until the step is finished. On the rank that samples it gives the samples, row after row."""


class Runner:
    def __init__(self, decoder: Decoder, pool: Pool, parallel: Parallel, largest: Shape) -> None:
        self._decoder, self._pool, self._parallel = decoder, pool, parallel
        self._shard, self._device = parallel.shard, pool.data.device
        self._graphs: Graphs | None = None
        self._ids = torch.arange(decoder.words + largest.answer_tokens + largest.prompts, device=self._device)
        """Each word's own id, and at the end the last step's samples, which a row names by a negative id."""

    def warm_up(self, shape: Shape) -> None:
        """Run a step that is all padding, which loads the kernels and touches no page."""
        hidden = self._pass(Batch.of(self._pool, [], shape), shape.tokens, lambda _: None)
        if self._is_last:
            samples = min(shape.tokens, shape.answer_tokens + shape.prompts)
            self._sample(hidden[:samples], [Sampling(1.0, 0.5, 2, 0, MAX_TOP_LOGPROBS)] * samples, range(samples))
        self._outcome(None, [])()

    def capture(self, shapes: list[Shape], longest: int, by_layer: bool) -> None:
        self._graphs = Graphs(self._forward, self._pool, shapes, self._hidden(1), longest, by_layer)

    def run(self, rows: Sequence[Row], samplings: Sequence[Sampling], layer_done: LayerDone) -> Outcome:
        shape = Shape.of(rows)
        if graph := self._graphs and self._graphs.holding(shape):
            batch = graph.batch
            batch.load(rows)
            self._take_over(graph.hidden[: shape.tokens])
            hidden = self._pass_on(graph.replay(layer_done)[: shape.tokens])
        else:
            batch = Batch.of(self._pool, rows)
            hidden = self._pass(batch, shape.tokens, layer_done)
        wanted = [
            (sampling, position)
            for row, sampling in zip(rows, samplings, strict=True)
            for position in range(row.start + len(row.ids) + 1 - row.samples, row.start + len(row.ids) + 1)
        ]
        if not (wanted and self._is_last):
            return self._outcome(None, [])
        samplings, positions = zip(*wanted, strict=True)
        chosen = self._sample(hidden.index_select(0, batch.index.sampled[: len(wanted)]), samplings, positions)
        return self._outcome(chosen, samplings)

    @property
    def _is_last(self) -> bool:
        return self._shard.stage == self._shard.layout.pp - 1

    def _hidden(self, tokens: int) -> Tensor:
        return torch.empty(tokens, self._decoder.width, dtype=self._decoder.dtype, device=self._device)

    def _pass(self, batch: Batch, tokens: int, layer_done: LayerDone) -> Tensor:
        return self._pass_on(self._forward(batch, self._take_over(self._hidden(tokens)), layer_done))

    def _forward(self, batch: Batch, hidden: Tensor, layer_done: LayerDone) -> Tensor:
        return self._decoder(batch, hidden if self._shard.stage else self._ids[batch.index.ids], layer_done)

    def _take_over(self, hidden: Tensor) -> Tensor:
        if self._shard.stage:
            self._parallel.take_over(hidden)
        return hidden

    def _pass_on(self, hidden: Tensor) -> Tensor:
        if not self._is_last:
            self._parallel.pass_on(hidden)
        return hidden

    def _sample(self, hidden: Tensor, samplings: Sequence[Sampling], positions: Sequence[int]) -> Tensor | None:
        """One rank of the stage chooses. With a single stage the others learn its choice, which they will embed."""
        logprobs, chosen = self._decoder.logprobs(hidden), None
        ids = self._ids[-len(samplings) :]
        if self._shard.tp_rank == 0:
            top = min(max(each.top_logprobs for each in samplings), self._decoder.words)
            chosen = choose(logprobs, samplings, positions, top)
            ids.copy_(chosen[0, :, 0])
        else:
            ids.zero_()
        if self._shard.layout.pp == 1:
            self._parallel.sum(ids)
        return chosen

    def _outcome(self, chosen: Tensor | None, samplings: Sequence[Sampling]) -> Outcome:
        on_host = None if chosen is None else chosen.to("cpu", non_blocking=True)
        finished = torch.cuda.current_stream().record_event() if self._device.type == "cuda" else None

        def wait() -> tuple[Sample, ...]:
            if finished:
                finished.synchronize()
            if on_host is None:
                return ()
            lines = zip(on_host[0].long().tolist(), on_host[1].tolist(), samplings, strict=True)
            return tuple(
                Sample(ids[0], values[0], *(tuple(each[1 : 1 + sampling.top_logprobs]) for each in (ids, values)))
                for ids, values, sampling in lines
            )

        return wait
