"""Mamba2, sharded by head."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.models.layers.basic import Linear
from disagg.models.layers.conv import Conv
from disagg.models.layers.scans import selective_scan
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver.cache import Group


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
        self._conv = Conv(w / "conv1d", parallel.shard, group, act, conv_bias)
        # The projection's outputs are the gate, the conv's channels, and a step for each head.
        steps = inner + self._conv.channels
        rows = [mine, *(span(rows, 1, inner) for rows in self._conv.rows), span(heads, 1, steps)]
        self._in = Linear.rows(w / "in_proj", (steps + group.heads, hidden), rows, bias)
        self._out = Linear.columns(w / "out_proj", (hidden, inner), mine, parallel.replica, bias)
        self._step_bias, log_rate, self._skip = (
            w.read(name, (group.heads,), [heads], dtype=torch.float32) for name in ("dt_bias", "A_log", "D")
        )
        self._rate = -log_rate.exp()
        self._norm = (w / "norm").read("weight", (inner,), [mine], dtype=torch.float32)
        self._group_of = torch.tensor([head * b.units // group.heads for head in heads], device=w.device)
        self._reads = self._group_of - parallel.shard.units(group, b).start
        self._sizes = [len(mine), sum(map(len, self._conv.rows)), len(heads)]
        self._parallel, self._group, self._layer = parallel.replica, group, layer
        self._groups, self._group_width, self._eps, self._limits = b.units, inner // b.units, eps, step_limits

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        *windows, state = batch.read_state(self._group, self._layer)
        gate, channels, step = self._in(hidden).split(self._sizes, -1)
        (x, b, c), moved = self._conv(channels, windows, batch.cuts)
        step = F.softplus(step + self._step_bias).clamp(*self._limits)
        b, c = b[:, :, self._reads], c[:, :, self._reads]
        y, states = selective_scan(x * step[..., None], step * self._rate, b, c, state.float(), batch.cuts)
        batch.write_states(self._group, self._layer, moved, states)
        y = (y + x * self._skip[:, None]) * F.silu(gate.float()).view_as(x)
        return self._out((self._normalise(y).flatten(2) * self._norm).to(hidden.dtype))

    def _normalise(self, y: Tensor) -> Tensor:
        """RMS over each group's heads, which may lie on several ranks."""
        squares = y.new_zeros(*y.shape[:2], self._groups).index_add_(2, self._group_of, y.square().sum(-1))
        if self._groups % self._parallel.tp:
            squares = self._parallel.sum(squares)
        return y * (squares / self._group_width + self._eps).rsqrt()[:, :, self._group_of, None]
