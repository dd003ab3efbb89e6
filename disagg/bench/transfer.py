"""Times the methods on one workload, between real processes."""

import os
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from disagg.bench import messages as m
from disagg.bench import nixl, node
from disagg.bench.movers import Setup, Task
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
    wait: str
    """How our receiver waited. The baselines have none."""
    transport: str
    """What the receipt names. NIXL has one only where it is held to TCP."""

    @property
    def label(self) -> str:
        return self.method if self.wait in ("", "block") else f"{self.method}, {self.wait}"


class _Row(NamedTuple):
    method: str
    wait: str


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


def measure(
    workload: Workload,
    methods: Sequence[str],
    device: str,
    runs: int,
    buffer_bytes: int | None = None,
    waits: Sequence[str] = ("block",),
    tcp: bool = False,
    starting: Callable[[str], None] = lambda methods: None,
) -> list[Result]:
    """A result for each baseline, and for each of our methods with each way to wait.

    Starting processes takes most of the time, so the rows that can share them do.
    """
    rows = [_Row(method, wait) for method in methods for wait in (waits if _is_ours(method) else [""])]
    setups: dict[Setup, list[_Row]] = defaultdict(list)
    for row in rows:
        mover = "nixl" if row.method.startswith("nixl") else row.method
        setups[Setup(mover, workload.block_size(row.method), tcp, buffer_bytes)].append(row)
    results: dict[_Row, list[Result]] = defaultdict(list)
    for setup, its_rows in setups.items():
        starting(", ".join(dict.fromkeys(row.method for row in its_rows)))
        for variant in nixl.variants(setup) if setup.mover == "nixl" else [setup]:
            for result in _Trial(workload, variant, device).run(its_rows, runs):
                results[_Row(result.method, result.wait)].append(result)
    return [min(results[row], key=lambda result: result.seconds) for row in rows]


def _is_ours(method: str) -> bool:
    return method.startswith(("direct", "ucx"))


class _Trial:
    """A process for each rank of both sides."""

    def __init__(self, workload: Workload, setup: Setup, device: str) -> None:
        self._workload = workload
        self._setup = setup
        self._rounds = 0
        self._children = Children(m.CODEC)
        self._tasks: dict[str, Task] = {}
        gpus = torch.cuda.device_count() if device == "cuda" else 0
        sides: dict[Role, list] = {
            "context": workload.context.shards(workload.spec),
            "generation": workload.generation.shards(workload.spec),
        }
        if setup.mover == "copy":
            sides = {"generation": sides["generation"][:1]}
        for role, shards in sides.items():
            for shard in shards:
                where = torch.device("cuda", len(self._tasks) % gpus) if gpus else torch.device("cpu")
                self._tasks[f"{setup.mover} {role} rank {shard.rank}"] = Task(workload, setup, role, shard, where)
        self._senders, self._receivers = (
            [name for name, task in self._tasks.items() if task.role == role] for role in ("context", "generation")
        )

    def run(self, rows: Sequence[_Row], runs: int) -> list[Result]:
        with self._children:
            for name, task in self._tasks.items():
                self._children.start(name, node.run, task)
            self._connect()
            return [self._measure(row, runs) for row in rows]

    def _connect(self) -> None:
        sides = [side for side in (self._senders, self._receivers) if side]
        cards = self._ask({side[0]: m.Open(None) for side in sides})
        cards |= self._ask({name: m.Open(cards[side[0]].address) for side in sides for name in side[1:]})
        self._tell(self._receivers, m.Meet(tuple(cards[name] for name in self._senders)))

    def _measure(self, row: _Row, runs: int) -> Result:
        first = self._time(row)
        checks = self._check(row)
        transport = self._transport(row, checks)
        times: list[float] = []
        while len(times) < runs and (len(times) < _FEWEST_RUNS or sum(times) < _ENOUGH_SECONDS):
            times.append(self._time(row))
        checks += self._check(row)
        low, median, high = statistics.quantiles(times, method="inclusive") if runs > 1 else times * 3
        return Result(
            workload=self._workload.name,
            method=row.method,
            bytes=self._workload.nbytes,
            seconds=median,
            low_seconds=low,
            high_seconds=high,
            first_seconds=first,
            runs=len(times),
            buffer_bytes=max(check.buffer_bytes for check in checks),
            growth_bytes=max(check.growth_bytes for check in checks),
            wait=row.wait,
            transport=transport,
        )

    def _time(self, row: _Row) -> float:
        self._rounds += 1
        arm = m.Arm(self._rounds, row.method, row.wait)
        self._tell(self._senders, arm)
        self._tell(self._receivers, arm)
        timed = self._ask(dict.fromkeys(self._receivers, m.Go(time.monotonic() + _LEAD_SECONDS)))
        # Our rank 0 commits once every rank has all its bytes. The baselines and vLLM wait for their last rank.
        ends = [timed[self._receivers[0]]] if row.wait in ("block", "worker") else timed.values()
        return max(each.end for each in ends) - min(each.start for each in timed.values())

    def _check(self, row: _Row) -> list[m.Checked]:
        checks = self._tell(list(self._tasks), m.Check())
        if not all(check.intact for check in checks):
            raise DisaggError(
                f"{row.method} delivered wrong bytes on workload {self._workload.name}; please report this"
            )
        return checks

    def _transport(self, row: _Row, checks: Sequence[m.Checked]) -> str:
        if self._setup.mover == "nixl" and self._setup.tcp:
            return "tcp"
        transport = next((check.transport for check in checks if check.transport), "")
        if self._setup.tcp and _is_ours(row.method) and transport != "tcp":
            raise DisaggError(f"{row.method} was held to tcp and went by {transport}; please report this")
        return transport

    def _tell(self, names: Sequence[str], message: object) -> list[Any]:
        return list(self._ask(dict.fromkeys(names, message)).values())

    def _ask(self, messages: Mapping[str, object]) -> dict[str, Any]:
        for name, message in messages.items():
            self._children.send(name, message)
        return dict(self._children.receive() for _ in messages)
