"""Runs a rank's copies off the caller's thread, and reports them finished in the order given."""

from collections.abc import Callable
from typing import Protocol

import torch

from transceiver.copy.jobs import Copy, Jobs
from transceiver.runtime.loop import Loop

Done = Callable[[Exception | None], None]


class Lane(Protocol):
    """Every callback runs under the rank's lock, and none runs inside `copy`."""

    def prepare(self, jobs: Jobs) -> None:
        """Compile and load all that these jobs need, so that their first copy is as fast as the rest."""

    def copy(self, copy: Copy, done: Done) -> None:
        """It fails if the rank's memory has moved before its start or by its end."""

    def follow_caller(self) -> None:
        """Hold later copies until the device work that the calling thread has queued is finished."""

    def after_caller(self, action: Callable[[], None]) -> None:
        """Run `action` once the device work that the calling thread has queued is finished.

        If there is none, the action may overtake earlier ones.
        """

    def after_copies(self, action: Callable[[], object]) -> None: ...

    def assist(self, finished: Callable[[], bool]) -> None:
        """The caller is about to wait for `finished`. It may see the copies out itself, and save a thread's waking."""

    def close(self) -> None:
        """See every copy out. Call it once the loop has stopped."""


def open_lane(device: torch.device, loop: Loop, check_memory: Callable[[], None]) -> Lane:
    # Triton comes only with CUDA builds of PyTorch.
    if device.type == "cuda":
        from transceiver.copy.gpu.copier import GpuLane

        return GpuLane(device, loop, check_memory)
    from transceiver.copy.cpu.copier import HostLane

    return HostLane(loop, check_memory)
