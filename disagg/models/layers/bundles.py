"""Several heads read one shared head: of keys and values in attention, and of keys in a recurrence."""

from math import gcd

import torch
from torch import Tensor

from transceiver import Component, Group, Shard


class Bundles:
    """A rank's heads in equal bundles that each read one shared head, even where the rank has part of a group."""

    def __init__(self, shard: Shard, group: Group, shared: Component, device: torch.device | None) -> None:
        heads, units, readers = shard.heads(group), shard.units(group, shared), group.heads // shared.units
        reads = [head // readers - units.start for head in heads[:: gcd(len(heads), readers)]]
        self.reads = torch.tensor(reads, dtype=torch.int32, device=device)
        """Each bundle's shared head, among those that this rank holds."""
        self._even = len(set(map(reads.count, reads))) == 1

    def spread(self, x: Tensor) -> Tensor:
        """From [token, shared head, dim] to a tensor whose heads each serve equally many."""
        return x if self._even else x.index_select(1, self.reads)
