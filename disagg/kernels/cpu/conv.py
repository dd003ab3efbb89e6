"""The causal convolution, over all the rows at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from disagg.kernels.cpu.tokenwise import ACTIVATIONS
from disagg.kernels.interface import Filter
from disagg.pool.batch import Batch
from disagg.pool.index import COUNT, FIRST, FIRST_SAVE, START, STOP_SAVE, TABLES
from disagg.pool.views import Part


def convolve(x: Tensor, filter: Filter, windows: Sequence[Part], batch: Batch) -> list[Tensor]:
    """Each row's window is put in front of its tokens, so that one filter runs along the whole batch."""
    index, group, depth = batch.arrays, windows[0].group, len(filter.taps) - 1
    rows = index.rows[index.rows[:, COUNT] > 0]
    fronts = rows[:, FIRST] + depth * np.arange(len(rows))
    places = np.arange(len(x))
    places[: rows[:, COUNT].sum()] += depth * np.repeat(np.arange(len(rows)), rows[:, COUNT])
    places[rows[:, COUNT].sum() :] += depth * len(rows)

    history = x.new_zeros(len(x) + depth * (len(rows) + 1), x.shape[1])
    history[torch.from_numpy(places + depth)] = x
    resumed = rows[:, START] > 0
    before = [each.read(index.pages, rows[resumed, TABLES + group]).transpose(1, 2).flatten(2) for each in windows]
    history[torch.from_numpy(fronts[resumed, None] + np.arange(depth))] = torch.cat(before, -1).to(x.dtype)

    length = len(history) - depth
    out = torch.addcmul(filter.bias, history[:length], filter.taps[0])
    for tap in range(1, depth + 1):
        out.addcmul_(history[tap : tap + length], filter.taps[tap])
    sections = _sections(ACTIVATIONS[filter.activation](out[torch.from_numpy(places)]), windows)
    for section in sections[: filter.normalised]:
        section *= (section.square().sum(-1, keepdim=True) + 1e-6).rsqrt()

    saves = index.saves[[save for first, stop in rows[:, [FIRST_SAVE, STOP_SAVE]] for save in range(first, stop)]]
    ends = np.repeat(fronts, rows[:, STOP_SAVE] - rows[:, FIRST_SAVE]) + saves[:, 0]
    after = _sections(history[torch.from_numpy(ends[:, None] + np.arange(depth))], windows)
    for window, values in zip(windows, after, strict=True):
        window.write(index.pages, saves[:, 1 + group], values.transpose(1, 2))
    return [section.to(x.dtype).contiguous() for section in sections]


def _sections(channels: Tensor, windows: Sequence[Part]) -> list[Tensor]:
    """From [..., channel] to each section's [..., unit, dim]."""
    shapes = [(window.shape[0], window.shape[2]) for window in windows]
    parts = channels.split([units * dim for units, dim in shapes], -1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]
