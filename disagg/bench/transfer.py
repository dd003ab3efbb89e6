"""Times one method on one workload, between real processes."""

import os
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from disagg.bench import messages as m
from disagg.bench import nixl, node
from disagg.bench.movers import Task
from disagg.bench.workloads import Workload
from disagg.engine.host import free_bytes
from disagg.engine.processes import Children
from disagg.engine.roles import Role
from disagg.errors import DisaggError
from disagg.sizes import show_size

_LEAD_SECONDS = 0.001
"""Every receiving rank gets the start time this far ahead, so that all start together."""
_ENOUGH_SECONDS, _FEWEST_RUNS = 3.0, 5


@dataclass(frozen=True)
class Result:
    """`seconds` is the median, and `low` and `high` are the quartiles. The first run counts apart."""

    workload: str
    method: str
    bytes: int
    seconds: float
    low_seconds: float
    high_seconds: float
    first_seconds: float
    runs: int
    buffer_bytes: int
    growth_bytes: int


def hardware(device: str) -> str:
    if device == "cuda":
        count = torch.cuda.device_count()
        return f"{count} x {torch.cuda.get_device_name()}" + (", shared by both ends" if count == 1 else "")
    return f"{len(os.sched_getaffinity(0))} CPU cores, shared by both ends"


def check_fits(workload: Workload, device: str) -> None:
    """The pools hold the bytes on each side and some slack, and the check draws one layer more."""
    shards = workload.context.shards(workload.spec) + workload.generation.shards(workload.spec)
    need = workload.requests * sum(shard.request_bytes(workload.tokens) for shard in shards) * 5 // 4
    have = free_bytes()
    if device == "cuda":
        have = torch.cuda.device_count() * torch.cuda.get_device_properties().total_memory
    if need > have:
        raise DisaggError(f"this benchmark needs {show_size(need)}, and there is {show_size(have)}; lower --tokens")


def measure(workload: Workload, method: str, device: str, runs: int, buffer_bytes: int | None = None) -> Result:
    variants = range(len(nixl.THREADS) if method.startswith("nixl") else 1)
    results = [_Trial(workload, method, device, buffer_bytes).run(variant, runs) for variant in variants]
    return min(results, key=lambda result: result.seconds)


class _Trial:
    def __init__(self, workload: Workload, method: str, device: str, buffer_bytes: int | None) -> None:
        self._workload, self._method = workload, method
        self._children = Children(m.CODEC)
        self._tasks: dict[str, Task] = {}
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        sides: dict[Role, list] = {
            "context": workload.context.shards(workload.spec),
            "generation": workload.generation.shards(workload.spec),
        }
        if method == "copy":
            sides = {"generation": sides["generation"][:1]}
        for role, shards in sides.items():
            for shard in shards:
                where = torch.device("cuda", len(self._tasks) % gpus) if gpus else torch.device("cpu")
                self._tasks[f"{method} {role} rank {shard.rank}"] = Task(
                    workload, method, role, shard, where, buffer_bytes
                )
        self._senders, self._receivers = (
            [name for name, task in self._tasks.items() if task.role == role] for role in ("context", "generation")
        )

    def run(self, variant: int, runs: int) -> Result:
        with self._children:
            for name, task in self._tasks.items():
                self._children.start(name, node.run, task)
            self._connect(variant)
            first, times = self._time(0), list[float]()
            checks = self._check()
            while len(times) < runs and (len(times) < _FEWEST_RUNS or sum(times) < _ENOUGH_SECONDS):
                times.append(self._time(1 + len(times)))
            checks += self._check()
        low, median, high = statistics.quantiles(times, method="inclusive") if runs > 1 else times * 3
        memory = max(check.buffer_bytes for check in checks), max(check.growth_bytes for check in checks)
        name, size = self._workload.name, self._workload.nbytes
        return Result(name, self._method, size, median, low, high, first, len(times), *memory)

    def _connect(self, variant: int) -> None:
        sides = [side for side in (self._senders, self._receivers) if side]
        cards = self._ask({side[0]: m.Open(None, variant) for side in sides})
        cards |= self._ask({name: m.Open(cards[side[0]].address, variant) for side in sides for name in side[1:]})
        self._tell(self._receivers, m.Meet(tuple(cards[name] for name in self._senders)))

    def _time(self, round: int) -> float:
        self._tell(self._senders, m.Arm(round))
        self._tell(self._receivers, m.Arm(round))
        timed = self._ask(dict.fromkeys(self._receivers, m.Go(time.monotonic() + _LEAD_SECONDS)))
        # Our rank 0 commits once every rank has all its bytes. The other methods are done when their last rank is.
        ends = [timed[self._receivers[0]]] if self._method.startswith(("direct", "ucx")) else timed.values()
        return max(each.end for each in ends) - min(each.start for each in timed.values())

    def _check(self) -> list[m.Checked]:
        checks = self._tell(list(self._tasks), m.Check())
        if not all(check.intact for check in checks):
            raise DisaggError(
                f"{self._method} delivered wrong bytes on workload {self._workload.name}; please report this"
            )
        return checks

    def _tell(self, names: Sequence[str], message: object) -> list[Any]:
        return list(self._ask(dict.fromkeys(names, message)).values())

    def _ask(self, messages: Mapping[str, object]) -> dict[str, Any]:
        for name, message in messages.items():
            self._children.send(name, message)
        return dict(self._children.receive() for _ in messages)
