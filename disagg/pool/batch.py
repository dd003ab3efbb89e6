"""One forward pass: the new tokens of many requests end to end, with their index on the device."""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from disagg.pool.index import ALIGN, Index, Row, Shape, Writer, layout, tables_in
from disagg.pool.pool import Pool


class Batch:
    """Nothing here reads a value back from the device, so a pass can be captured in a CUDA graph."""

    def __init__(self, pool: Pool, shape: Shape, array: Tensor, own_tokens: int | None = None) -> None:
        """With attention DP, the layers that have a cache take `own_tokens` tokens, and by default all."""
        self.views, self.shape = pool.views, shape
        self.index = tables_in(array, shape, len(pool.paging.shard.spec.groups))
        self._pool, self._array = pool, array
        self._own_tokens = own_tokens

    @classmethod
    def of(cls, pool: Pool, rows: Sequence[Row], shape: Shape | None = None) -> "Batch":
        """This does not wait for the GPU."""
        # A replica that has no row runs one token of padding, to take part in its collectives.
        own_tokens = None if shape else max(sum(len(row.ids) for row in rows if row.tables), 1)
        shape = shape or Shape.of(rows)
        return cls(pool, shape, _on_host(pool, shape, rows).to(pool.data.device, non_blocking=True), own_tokens)

    @staticmethod
    def entries(pool: Pool, shape: Shape, longest: int) -> int:
        """How long the array may get, if no request has more than `longest` tokens."""
        paging = pool.paging
        rows = (shape.answers + shape.prompts) * sum(paging.pages(longest))
        saves = (shape.answer_tokens + shape.prompt_saves) * sum(paging.pages(0))
        return layout(shape, len(paging.shard.spec.groups))[1][-1] + rows + saves + ALIGN

    @cached_property
    def arrays(self) -> Index[NDArray[np.int32]]:
        """The index as NumPy sees it, where the pool is on the CPU."""
        return Index(*(table.numpy() for table in self.index))

    def load(self, rows: Sequence[Row]) -> None:
        """Put other rows at the same addresses, for a graph. This does not wait for the GPU."""
        array = _on_host(self._pool, self.shape, rows)
        self._array[: len(array)].copy_(array, non_blocking=True)

    def mix(self, mixer: Callable[[Tensor, "Batch"], Tensor], x: Tensor) -> Tensor:
        """Run a layer that has a cache. Other replicas' tokens get zeros, so the sum over the ranks has every token."""
        if self._pool.paging.shard.layout.attention_dp == 1:
            return mixer(x, self)
        own = self.index.own[: self._own_tokens].long()
        mixed = mixer(x[own.clamp(max=len(x) - 1)], self)
        return x.new_zeros(len(x) + 1, x.shape[1]).index_copy_(0, own, mixed)[:-1]


def _on_host(pool: Pool, shape: Shape, rows: Sequence[Row]) -> Tensor:
    # The last piece gives `pages` an address even if no row has any.
    pieces = [*Writer(pool.paging, shape).write(rows), np.zeros(ALIGN, np.int32)]
    array = torch.empty(sum(map(len, pieces)), dtype=torch.int32, pin_memory=pool.data.is_cuda)
    np.concatenate(pieces, out=array.numpy())
    return array
