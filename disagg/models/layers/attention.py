"""Attention over the pool's blocks, sharded by query head."""

import torch
from torch import Tensor

from disagg.models.layers.basic import Norm, columns, linear, rows
from disagg.models.layers.bundles import Bundles
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver import Group


class Attention:
    """With `gated`, each query head comes with a gate on its output. `rope` has the frequencies and their factor."""

    def __init__(
        self,
        w: Weights,
        parallel: Parallel,
        group: Group,
        layer: int,
        hidden: int,
        *,
        rope: tuple[list[float], float] | None = None,
        bias: bool = False,
        scale: float | None = None,
        gated: bool = False,
        norms: tuple[Norm, Norm] | None = None,
    ) -> None:
        key = group.components[0]
        heads, kv_heads, (dim,) = parallel.shard.heads(group), parallel.shard.units(group, key), key.shape
        query = dim * (1 + gated)
        self._in = linear(
            w,
            rows(w / "q_proj", (group.heads * query, hidden), [span(heads, query)], bias),
            rows(w / "k_proj", (key.units * dim, hidden), [span(kv_heads, dim)], bias),
            rows(w / "v_proj", (key.units * dim, hidden), [span(kv_heads, dim)], bias),
        )
        out = columns(w / "o_proj", (hidden, group.heads * dim), span(heads, dim), parallel.replica, bias)
        self._out = linear(w, out)
        self._sizes = [len(heads) * query // dim, len(kv_heads), len(kv_heads)]
        self._rope = (torch.tensor(rope[0], device=w.device), rope[1]) if rope else None
        self._reads = Bundles(parallel.shard, group, key, w.device).reads
        self._kernels, self._layer, self._dim = w.kernels, layer, dim
        self._scale = dim**-0.5 if scale is None else scale
        self._gated, self._norms = gated, norms

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        kernels = self._kernels
        q, k, v = self._in(x).unflatten(1, (-1, self._dim)).split(self._sizes, 1)
        if self._gated:
            q, gate = q[:, 0::2], q[:, 1::2]
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        if self._rope:
            q, k = (kernels.rotate(each, batch.index.positions, *self._rope) for each in (q, k))
        out = kernels.attend(q, k, v, self._reads, self._scale, batch.views.blocks[self._layer], batch)
        return self._out((kernels.gate("sigmoid", gate, out) if self._gated else out).flatten(1))
