"""The causal convolution in front of a recurrence, and its window in the state."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from disagg.models.layers.basic import activation
from disagg.models.weights import Weights, span
from transceiver.cache import Group
from transceiver.layout import Shard


class Conv:
    """Its sections are the group's components but the last. Each is cut on its own, by the units held here."""

    def __init__(self, w: Weights, shard: Shard, group: Group, act: str, bias: bool) -> None:
        sections = group.components[:-1]
        *starts, self.channels = accumulate((section.units * section.shape[1] for section in sections), initial=0)
        self.rows = [
            span(shard.units(group, section), section.shape[1], start)
            for section, start in zip(sections, starts, strict=True)
        ]
        """This rank's channels."""
        kernel = sections[0].shape[0] + 1
        self._taps = w.read("weight", (self.channels, 1, kernel), self.rows, dtype=torch.float32)[:, 0].T.contiguous()
        self._bias = w.read("bias", (self.channels,), self.rows, dtype=torch.float32) if bias else 0.0
        self._act = activation(act)

    def __call__(
        self, x: Tensor, windows: list[Tensor], cuts: Sequence[int]
    ) -> tuple[list[Tensor], list[list[Tensor]]]:
        """Each section as [request, token, unit, dim] in fp32, and the windows as they are at each cut."""
        length, rows = x.shape[1], len(self._taps) - 1
        history = torch.cat((torch.cat([window.transpose(1, 2).flatten(2) for window in windows], -1), x), 1)
        out = history[:, :length] * self._taps[0] + self._bias
        for tap in range(1, len(self._taps)):
            out.addcmul_(history[:, tap : tap + length], self._taps[tap])

        def sections(channels: Tensor) -> list[Tensor]:
            parts = channels.split([len(mine) for mine in self.rows], -1)
            return [part.unflatten(-1, (window.shape[1], -1)) for part, window in zip(parts, windows, strict=True)]

        past = [section.transpose(1, 2) for section in sections(history)]
        return sections(self._act(out)), [[section[:, :, cut : cut + rows] for section in past] for cut in cuts]
