"""The causal convolution in front of a recurrence."""

from itertools import accumulate

import torch

from disagg.kernels.interface import Filter
from disagg.models.layers.basic import activation
from disagg.models.weights import Weights, span
from transceiver import Group, Shard


class Conv:
    """Its sections are the group's components but the last. Each is cut on its own, by the units held here."""

    def __init__(self, w: Weights, shard: Shard, group: Group, act: str, bias: bool, normalised: int = 0) -> None:
        sections = group.components[:-1]
        *starts, self.channels = accumulate((section.units * section.shape[1] for section in sections), initial=0)
        self.rows = [
            span(shard.units(group, section), section.shape[1], start)
            for section, start in zip(sections, starts, strict=True)
        ]
        """This rank's channels."""
        self.width = sum(map(len, self.rows))
        kernel = sections[0].shape[0] + 1
        taps = w.read("weight", (self.channels, 1, kernel), self.rows, dtype=torch.float32)[:, 0].T.contiguous()
        shift = w.read("bias", (self.channels,), self.rows, dtype=torch.float32) if bias else taps.new_zeros(self.width)
        self.filter = Filter(taps, shift, activation(act), normalised)
