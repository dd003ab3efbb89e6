"""CUDA graphs of a stage's forward pass. All are captured at start, and a step takes the smallest that holds it."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch
from disagg.pool.index import Shape
from disagg.pool.pool import Pool

LayerDone = Callable[[int], None]
"""Hears of each layer with a cache, once that is queued."""
Pass = Callable[[LayerDone], Tensor]
Forward = Callable[[Batch, Tensor, LayerDone], Tensor]
"""Takes a batch and the previous stage's hidden states, and gives this stage's."""

MOST_TOKENS = 4096
"""A larger step keeps the GPU busy for longer than its launches take."""
_FEW_TOKENS = 256
"""Up to here, room for answers that are not there would cost a prompt noticeable time."""


class Graph(NamedTuple):
    """Its inputs keep their addresses."""

    batch: Batch
    hidden: Tensor
    replay: Pass


def can_capture(device: torch.device, parallel: Parallel) -> bool:
    return device.type == "cuda" and parallel.capturable


def shapes(largest: Shape) -> list[Shape]:
    """For the steps up to that one, in the order in which they are tried."""
    answers, beside = largest.answers, largest.answer_tokens
    widths = {1, beside // max(answers, 1)}
    decode = [Shape(rows * width, rows, rows * width) for rows in _sizes(1, answers) for width in widths]
    # A prompt usually saves its own state and one snapshot.
    prompts, saves, mixed = largest.prompts, 2 * largest.prompts + 8, set()
    for tokens in _sizes(32, min(largest.tokens - beside, MOST_TOKENS)):
        mixed.add(Shape(tokens + beside, answers, beside, prompts, saves))
        if tokens <= _FEW_TOKENS:
            mixed.add(Shape(tokens, 0, 0, prompts, saves))
    return sorted(decode) + sorted(mixed)


def _sizes(least: int, most: int) -> list[int]:
    """They double at first. From 8 times the least on, padding adds at most a half, and from 32 times a quarter."""
    sizes = [least]
    while (size := sizes[-1]) < most:
        power = 1 << (size.bit_length() - 1)
        sizes.append(size + power // (1 if size < 8 * least else 2 if size < 32 * least else 4))
    return [*sizes[:-1], most] if most else []


class Graphs:
    """They run one after another, so they share their inputs and their working memory."""

    def __init__(
        self, forward: Forward, pool: Pool, shapes: list[Shape], like: Tensor, longest: int, by_layer: bool
    ) -> None:
        """`like` is a hidden state, and no request has more tokens than `longest`.

        With `by_layer` each graph is cut after every layer with a cache. Otherwise a replay tells of no layer.
        """
        self._by_layer = by_layer
        entries = max(Batch.entries(pool, shape, longest) for shape in shapes)
        index = torch.zeros(entries, dtype=torch.int32, device=like.device)
        hidden = like.new_zeros(max(shape.tokens for shape in shapes), like.shape[-1])
        self._memory = torch.cuda.graph_pool_handle() if like.is_cuda else None
        self._stream = torch.cuda.Stream() if like.is_cuda else None
        # The largest comes first, so that the others find their memory within its own.
        graphs = [self._record(forward, Batch(pool, shape, index), hidden[: shape.tokens]) for shape in shapes[::-1]]
        self._graphs = graphs[::-1]
        torch.cuda.empty_cache()

    def holding(self, shape: Shape) -> Graph | None:
        return next((graph for graph in self._graphs if graph.batch.shape.holds(shape)), None)

    def _record(self, forward: Forward, batch: Batch, hidden: Tensor) -> Graph:
        batch.load([])
        return Graph(batch, hidden, self._capture(partial(forward, batch, hidden)))

    def _capture(self, run: Pass) -> Pass:
        pieces: list[torch.cuda.CUDAGraph] = []
        layers: list[int] = []

        def begin() -> None:
            pieces.append(torch.cuda.CUDAGraph())
            # NCCL's watchdog goes on using the GPU meanwhile.
            pieces[-1].capture_begin(self._memory, capture_error_mode="thread_local")

        def cut(layer: int) -> None:
            if self._by_layer:
                pieces[-1].capture_end()
                layers.append(layer)
                begin()

        torch.cuda.synchronize()
        with torch.cuda.stream(self._stream):
            run(lambda _: None)  # Libraries set themselves up on first use, which a capture forbids.
            torch.cuda.synchronize()
            begin()
            output = run(cut)
            pieces[-1].capture_end()

        def replay(layer_done: LayerDone) -> Tensor:
            for piece, layer in zip(pieces, layers, strict=False):
                piece.replay()
                layer_done(layer)
            pieces[-1].replay()
            return output

        return replay
