"""GatedDeltaNet, sharded by value head."""

import torch
from torch import Tensor

from disagg.kernels.interface import Rule
from disagg.models.layers.basic import Matrix, Norm, columns, linear, rows
from disagg.models.layers.bundles import Bundles
from disagg.models.layers.conv import Conv
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver import Group, Shard


class Delta:
    """With `interleaved`, the checkpoint orders its input projections by key head, not by section."""

    def __init__(
        self,
        w: Weights,
        parallel: Parallel,
        group: Group,
        layer: int,
        hidden: int,
        *,
        act: str,
        eps: float,
        interleaved: bool,
    ) -> None:
        shard, key, value_dim = parallel.shard, group.components[0], group.components[2].shape[1]
        heads, inner = shard.heads(group), group.heads * value_dim
        conv = Conv(w / "conv1d", shard, group, act, bias=False, normalised=2)
        if interleaved:
            inputs = _interleaved(w, shard, group, hidden)
        else:
            inputs = [
                rows(w / "in_proj_qkv", (conv.channels, hidden), conv.rows),
                rows(w / "in_proj_z", (inner, hidden), [span(heads, value_dim)]),
                rows(w / "in_proj_b", (group.heads, hidden), [heads]),
                rows(w / "in_proj_a", (group.heads, hidden), [heads]),
            ]
        self._in = linear(w, *inputs)
        self._sizes = [conv.width, len(heads) * value_dim, len(heads), len(heads)]
        self._out = linear(w, columns(w / "out_proj", (hidden, inner), span(heads, value_dim), parallel.replica))
        step_bias, log_rate = (
            w.read(name, (group.heads,), [heads], dtype=torch.float32) for name in ("dt_bias", "A_log")
        )
        self._filter = conv.filter
        self._rule = Rule(step_bias, -log_rate.exp(), corrects=True, scale=key.shape[1] ** -0.5)
        self._norm = Norm(w / "norm", value_dim, eps)
        self._bundles = Bundles(shard, group, key, w.device)
        self._kernels, self._layer = w.kernels, layer

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        kernels, (*windows, state) = self._kernels, batch.views.states[self._layer]
        channels, gate, strength, step = self._in(hidden).split(self._sizes, -1)
        q, k, v = kernels.convolve(channels, self._filter, windows, batch)
        y = kernels.recur(self._bundles.spread(q), self._bundles.spread(k), v, step, strength, self._rule, state, batch)
        return self._out(kernels.gate("silu", gate, self._norm(y).flatten(1)))


def _interleaved(w: Weights, shard: Shard, group: Group, hidden: int) -> list[Matrix]:
    """For each key head, one tensor has q, k, its value heads' v and their z; the other has their b and their a."""
    key, (key_dim, value_dim) = group.components[0], group.components[-1].shape
    heads, ratio = shard.heads(group), group.heads // key.units
    stride = 2 * key_dim + 2 * ratio * value_dim

    def by_key(offset: int) -> list[range]:
        return [span(range(1), key_dim, head * stride + offset) for head in shard.units(group, key)]

    def by_value(stride: int, offset: int, width: int) -> list[range]:
        return [span(range(1), width, head // ratio * stride + offset + head % ratio * width) for head in heads]

    wide, narrow = (key.units * stride, hidden), (2 * group.heads, hidden)
    return [
        rows(w / "in_proj_qkvz", wide, by_key(0) + by_key(key_dim) + by_value(stride, 2 * key_dim, value_dim)),
        rows(w / "in_proj_qkvz", wide, by_value(stride, 2 * key_dim + ratio * value_dim, value_dim)),
        rows(w / "in_proj_ba", narrow, by_value(2 * ratio, 0, 1)),
        rows(w / "in_proj_ba", narrow, by_value(2 * ratio, ratio, 1)),
    ]
