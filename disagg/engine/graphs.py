"""CUDA graphs of a stage's forward pass. All are captured at start, and a step takes the smallest that holds it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from disagg.models.parallel import Parallel
from disagg.pool.batch import Batch
from disagg.pool.index import Shape
from disagg.pool.pool import Pool

Forward = Callable[[Batch, Tensor], Tensor]
"""Takes a batch and the previous stage's hidden states, and gives this stage's."""

MOST_TOKENS = 1024
"""A larger step keeps the GPU busy for longer than its launches take."""


class Graph(NamedTuple):
    """Its inputs keep their addresses."""

    batch: Batch
    hidden: Tensor
    replay: Callable[[], Tensor]


def can_capture(device: torch.device, parallel: Parallel) -> bool:
    return device.type == "cuda" and parallel.capturable


def shapes(largest: Shape) -> list[Shape]:
    """For the steps up to that one, in the order in which they are tried."""
    answers, beside = largest.answers, largest.answer_tokens
    widths = {1, beside // max(answers, 1)}
    decode = [Shape(rows * width, rows, rows * width) for rows in _sizes(1, answers) for width in widths]
    mixed = set()
    for tokens in _sizes(32, min(largest.tokens - beside, MOST_TOKENS)):
        # A prompt usually saves its own state and one snapshot.
        prompts, saves = largest.prompts, 2 * largest.prompts + 4
        mixed |= {Shape(tokens, 0, 0, prompts, saves), Shape(tokens + beside, answers, beside, prompts, saves)}
    return sorted(decode) + sorted(mixed)


def _sizes(least: int, most: int) -> list[int]:
    """Powers of two, and from 8 times the least on the points halfway between them too."""
    powers = [least << power for power in range(most.bit_length())]
    sizes = {*powers, *(3 * size // 2 for size in powers if size >= 8 * least), most}
    return sorted(size for size in sizes if 0 < size <= most)


class Graphs:
    """They run one after another, so they share their inputs and their working memory."""

    def __init__(self, forward: Forward, pool: Pool, shapes: list[Shape], like: Tensor, longest: int) -> None:
        """`like` is a hidden state, and no request has more tokens than `longest`."""
        entries = max(Batch.entries(pool, shape, longest) for shape in shapes)
        index = torch.zeros(entries, dtype=torch.int32, device=like.device)
        hidden = like.new_zeros(max(shape.tokens for shape in shapes), like.shape[-1])
        self._memory = torch.cuda.graph_pool_handle() if like.is_cuda else None
        # The largest comes first, so that the others find their memory within its own.
        graphs = [self._record(forward, Batch(pool, shape, index), hidden[: shape.tokens]) for shape in shapes[::-1]]
        self._graphs = graphs[::-1]

    def holding(self, shape: Shape) -> Graph | None:
        return next((graph for graph in self._graphs if graph.batch.shape.holds(shape)), None)

    def _record(self, forward: Forward, batch: Batch, hidden: Tensor) -> Graph:
        batch.load([])
        return Graph(batch, hidden, self._capture(lambda: forward(batch, hidden)))

    def _capture(self, run: Callable[[], Tensor]) -> Callable[[], Tensor]:
        run()  # Libraries set themselves up on first use, which a capture forbids.
        graph = torch.cuda.CUDAGraph()
        # NCCL's watchdog goes on using the GPU meanwhile.
        with torch.cuda.graph(graph, self._memory, capture_error_mode="thread_local"):
            output = run()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay
