"""Reads one rank's slices of a checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from disagg import kernels
from disagg.errors import DisaggError
from disagg.kernels.interface import Kernels
from disagg.models.checkpoint import Checkpoint


def span(units: range, width: int, offset: int = 0) -> range:
    """The channels of those units, in a section that starts at `offset`."""
    return range(offset + units.start * width, offset + units.stop * width)


@dataclass(frozen=True)
class Weights:
    """The tensors under one prefix. With no `device` nothing is read: only names and shapes are checked."""

    checkpoint: Checkpoint
    dtype: torch.dtype
    device: torch.device | None
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    @property
    def kernels(self) -> Kernels:
        return kernels.for_device(self.device)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def read(
        self,
        name: str,
        shape: Sequence[int],
        rows: Sequence[range] | None = None,
        columns: range | None = None,
        dtype: torch.dtype | None = None,
    ) -> Tensor:
        """Those `rows`, end to end, and those `columns` of a tensor that must have this whole `shape`."""
        name = self.prefix + name
        if name not in self.checkpoint:
            raise DisaggError(f"the weight {name!r} is missing; check that config.json belongs to these files")
        stored = self.checkpoint.slice(name)
        if stored.get_shape() != list(shape):
            raise DisaggError(
                f"the weight {name!r} has the shape {stored.get_shape()}, not {list(shape)}; "
                "check that config.json belongs to these files"
            )
        self.used.add(name)
        if self.device is None:
            return torch.empty(0, *shape[1:])
        rest = () if columns is None else (slice(columns.start, columns.stop),)
        parts = [stored[(slice(part.start, part.stop), *rest)] for part in rows or [range(shape[0])] if part]
        if not parts:
            return torch.empty(0, *shape[1:], dtype=dtype or self.dtype, device=self.device)
        return torch.cat(parts).to(self.device, dtype or self.dtype)

    def stack(self, names: Sequence[str], shape: Sequence[int]) -> Tensor:
        """Whole tensors of one shape, as one."""
        stacked = torch.empty(len(names), *shape, dtype=self.dtype, device=self.device or "meta")
        for index, name in enumerate(names):
            tensor = self.read(name, shape)
            if self.device:
                stacked[index] = tensor
        return stacked

    def check_all_used(self) -> None:
        if unused := sorted(self.checkpoint.names() - self.used):
            more = f" and {len(unused) - 1} more" if len(unused) > 1 else ""
            raise DisaggError(
                f"the checkpoint has the unexpected weight {self.checkpoint.stored_name(unused[0])!r}{more}; "
                "check that config.json belongs to these files"
            )
