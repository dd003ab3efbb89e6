"""Mamba2, sharded by head."""

from collections.abc import Sequence

import torch
from torch import Tensor

from disagg.kernels.interface import Rule
from disagg.models.layers.basic import columns, linear, rows
from disagg.models.layers.bundles import Bundles
from disagg.models.layers.conv import Conv
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver import Group


class Mamba:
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
        bias: bool,
        conv_bias: bool,
        step_limits: Sequence[float],
    ) -> None:
        x, b = group.components[:2]
        heads, dim = parallel.shard.heads(group), x.shape[1]
        inner, mine = group.heads * dim, span(heads, dim)
        conv = Conv(w / "conv1d", parallel.shard, group, act, conv_bias)
        # The projection's outputs are the gate, the conv's channels, and a step for each head.
        steps = inner + conv.channels
        outputs = [mine, *(span(each, 1, inner) for each in conv.rows), span(heads, 1, steps)]
        self._in = linear(w, rows(w / "in_proj", (steps + group.heads, hidden), outputs, bias))
        self._sizes = [len(mine), conv.width, len(heads)]
        self._out = linear(w, columns(w / "out_proj", (hidden, inner), mine, parallel.replica, bias))
        step_bias, log_rate = (
            w.read(name, (group.heads,), [heads], dtype=torch.float32) for name in ("dt_bias", "A_log")
        )
        self._filter, self._rule = conv.filter, Rule(step_bias, -log_rate.exp(), corrects=False, limits=step_limits)
        self._skip = w.read("D", (group.heads,), [heads])[:, None]
        self._norm = (w / "norm").read("weight", (inner,), [mine], dtype=torch.float32)
        self._bundles = Bundles(parallel.shard, group, b, w.device)
        self._member = torch.eye(b.units, device=w.device)[[head * b.units // group.heads for head in heads]]
        """[head, group]: 1 where the head is in that group."""
        self._kernels, self._parallel, self._layer = w.kernels, parallel.replica, layer
        self._groups, self._group_width, self._eps = b.units, inner // b.units, eps

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        kernels, (*windows, state) = self._kernels, batch.views.states[self._layer]
        gate, channels, step = self._in(hidden).split(self._sizes, -1)
        x, b, c = kernels.convolve(channels, self._filter, windows, batch)
        y = kernels.recur(self._bundles.spread(c), self._bundles.spread(b), x, step, step, self._rule, state, batch)
        return self._out(self._normalise(kernels.gate("silu", gate, y.addcmul_(x, self._skip).flatten(1))))

    def _normalise(self, y: Tensor) -> Tensor:
        """RMS over each group's heads, which may lie on several ranks."""
        if self._groups % self._parallel.tp == 0:
            by_group = (-1, self._group_width)
            return self._kernels.norm(y.unflatten(1, by_group), self._norm.view(by_group), self._eps).flatten(1)
        by_head = y.unflatten(1, (len(self._member), -1)).float()
        squares = self._parallel.sum(by_head.square().sum(-1) @ self._member) @ self._member.T
        scaled = by_head * (squares / self._group_width + self._eps).rsqrt()[..., None]
        return (scaled.flatten(1) * self._norm).to(y.dtype)
