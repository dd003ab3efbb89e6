"""GatedDeltaNet, sharded by value head."""

import torch
import torch.nn.functional as F
from torch import Tensor

from disagg.models.layers.basic import Linear, Norm
from disagg.models.layers.conv import Conv
from disagg.models.layers.scans import delta_scan
from disagg.models.parallel import Parallel
from disagg.models.weights import Weights, span
from disagg.pool.batch import Batch
from transceiver.cache import Group
from transceiver.layout import Shard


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
        self._conv = Conv(w / "conv1d", shard, group, act, bias=False)
        if interleaved:
            self._in = _interleaved(w, shard, group, hidden)
        else:
            self._in = [
                Linear.rows(w / "in_proj_qkv", (self._conv.channels, hidden), self._conv.rows),
                Linear.rows(w / "in_proj_z", (inner, hidden), [span(heads, value_dim)]),
                Linear.rows(w / "in_proj_b", (group.heads, hidden), [heads]),
                Linear.rows(w / "in_proj_a", (group.heads, hidden), [heads]),
            ]
        self._out = Linear.columns(w / "out_proj", (hidden, inner), span(heads, value_dim), parallel.replica)
        self._step_bias, log_rate = (
            w.read(name, (group.heads,), [heads], dtype=torch.float32) for name in ("dt_bias", "A_log")
        )
        self._rate = -log_rate.exp()
        self._norm = Norm(w / "norm", value_dim, eps)
        first = shard.units(group, key).start
        self._reads = torch.tensor([head * key.units // group.heads - first for head in heads], device=w.device)
        self._group, self._layer = group, layer

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        *windows, state = batch.read_state(self._group, self._layer)
        channels, gate, rate, step = (project(hidden) for project in self._in)
        (q, k, v), moved = self._conv(channels, windows, batch.cuts)
        q, k = ((x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt())[:, :, self._reads] for x in (q, k))
        log_decay = self._rate * F.softplus(step + self._step_bias)
        y, states = delta_scan(
            q * q.shape[-1] ** -0.5, k, v, log_decay, rate.float().sigmoid(), state.float(), batch.cuts
        )
        batch.write_states(self._group, self._layer, moved, states)
        return self._out((self._norm(y).flatten(2) * F.silu(gate.float())).to(hidden.dtype))


def _interleaved(w: Weights, shard: Shard, group: Group, hidden: int) -> list[Linear]:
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
        Linear.rows(w / "in_proj_qkvz", wide, by_key(0) + by_key(key_dim) + by_value(stride, 2 * key_dim, value_dim)),
        Linear.rows(w / "in_proj_qkvz", wide, by_value(stride, 2 * key_dim + ratio * value_dim, value_dim)),
        Linear.rows(w / "in_proj_ba", narrow, by_value(2 * ratio, 0, 1)),
        Linear.rows(w / "in_proj_ba", narrow, by_value(2 * ratio, ratio, 1)),
    ]
