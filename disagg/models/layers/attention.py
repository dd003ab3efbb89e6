"""Attention over the pool's blocks, sharded by query head."""

from math import gcd

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.models.layers.basic import Linear, Norm
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver.cache import Group


class Rope:
    """Rotates the first channels of each head, as two halves."""

    def __init__(self, frequencies: list[float], factor: float, device: torch.device | None) -> None:
        self._frequencies, self._factor = torch.tensor(frequencies, device=device), factor

    def __call__(self, x: Tensor, positions: Tensor) -> Tensor:
        angles, half = positions[:, :, None, None] * self._frequencies, len(self._frequencies)
        cos, sin = angles.cos() * self._factor, angles.sin() * self._factor
        low, high, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        return torch.cat(((low * cos - high * sin).to(x.dtype), (high * cos + low * sin).to(x.dtype), rest), -1)


class Attention:
    """With `gated`, each query head comes with a gate on its output."""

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
        self._q = Linear.rows(w / "q_proj", (group.heads * query, hidden), [span(heads, query)], bias)
        self._k = Linear.rows(w / "k_proj", (key.units * dim, hidden), [span(kv_heads, dim)], bias)
        self._v = Linear.rows(w / "v_proj", (key.units * dim, hidden), [span(kv_heads, dim)], bias)
        self._out = Linear.columns(w / "o_proj", (hidden, group.heads * dim), span(heads, dim), parallel.replica, bias)
        self._group, self._layer, self._heads, self._dim = group, layer, len(heads), dim
        self._rope = Rope(*rope, w.device) if rope else None
        self._scale, self._gated, self._norms = scale, gated, norms
        # Query heads go in equal bundles that each read one KV head, even where this rank has part of a group.
        readers = group.heads // key.units
        self._bundle = gcd(len(heads), readers)
        self._reads = torch.tensor([h // readers - kv_heads.start for h in heads[:: self._bundle]], device=w.device)

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        q, gate = self._q(x).unflatten(-1, (self._heads, -1)).tensor_split([self._dim], -1)
        k, v = (project(x).unflatten(-1, (-1, self._dim)) for project in (self._k, self._v))
        if self._norms:
            q, k = self._norms[0](q), self._norms[1](k)
        if self._rope:
            q, k = self._rope(q, batch.positions), self._rope(k, batch.positions)
        batch.write_kv(self._group, self._layer, k, v)
        k, v = (
            cached[:, self._reads].flatten(0, 1)[:, None].expand(-1, self._bundle, -1, -1)
            for cached in batch.read_kv(self._group, self._layer)
        )
        q = q.transpose(1, 2).reshape(len(k), self._bundle, batch.length, self._dim)
        mask = batch.visible(self._group)
        if len(x) > 1:
            mask = mask[:, None].expand(-1, len(self._reads), -1, -1).flatten(0, 1)
        out = F.scaled_dot_product_attention(q, k, v, mask[:, None], scale=self._scale)
        out = out.reshape(len(x), self._heads, batch.length, self._dim).transpose(1, 2)
        return self._out((out * gate.sigmoid() if self._gated else out).flatten(2))
