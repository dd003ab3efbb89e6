"""One process of the transfer benchmark."""

import os
import time
from pathlib import Path

import torch

from disagg.bench import messages as m
from disagg.bench.movers import Mover, PlainCopy, Task, Transceiver
from disagg.bench.nixl import Nixl
from disagg.engine.processes import Pipe

_MOVERS: dict[str, type[Mover]] = {
    "copy": PlainCopy,
    "direct": Transceiver,
    "ucx": Transceiver,
    "ucx-checksum": Transceiver,
    "ucx-unmapped": Transceiver,
    "nixl": Nixl,
}
_SPIN_SECONDS = 0.0005


def run(pipe: Pipe, task: Task) -> None:
    # OpenMP's threads spin after their work, and would take cores from the transfer.
    torch.set_num_threads(1)
    gpu = task.device.type == "cuda"
    if gpu:
        torch.cuda.set_device(task.device)
    if task.setup.tcp:
        os.environ["UCX_TLS"] = "tcp,cuda_copy" if gpu else "tcp"
        os.environ["UCX_NET_DEVICES"] = "lo"
    mover = _MOVERS[task.setup.mover](task)
    peak: Peak | None = None
    awake = gpu and task.role == "generation"
    while True:
        # A GPU's generation rank is never asleep in service, and a core that has slept runs slowly at first.
        while awake and not pipe.end.poll():
            os.sched_yield()
        match pipe.receive():
            case m.Open() as message:
                pipe.send(mover.open(message))
            case m.Meet(senders):
                mover.meet(senders)
                pipe.send(m.Done())
            case m.Arm() as message:
                peak = peak or Peak(gpu)
                mover.arm(message)
                if gpu:
                    torch.cuda.synchronize()
                pipe.send(m.Done())
            case m.Go(at):
                if not awake:
                    time.sleep(max(0.0, at - time.monotonic() - _SPIN_SECONDS))
                while (start := time.monotonic()) < at:
                    os.sched_yield()
                pipe.send(m.Timed(start, mover.move()))
            case m.Check():
                growth, peak = peak.growth() if peak else 0, None
                intact = task.role == "context" or mover.intact()
                pipe.send(m.Checked(intact, growth, mover.buffer_bytes, mover.transport))


class Peak:
    """How far this process's memory, on the device that holds its pool, rises from now on."""

    def __init__(self, gpu: bool) -> None:
        self._gpu = gpu
        if gpu:
            torch.cuda.reset_peak_memory_stats()
        else:
            Path("/proc/self/clear_refs").write_text("5")
        self._start = self._highest()

    def growth(self) -> int:
        return self._highest() - self._start

    def _highest(self) -> int:
        if self._gpu:
            return torch.cuda.max_memory_allocated()
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
