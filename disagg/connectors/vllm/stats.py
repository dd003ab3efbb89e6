"""Transfers and failures, on their way from rank 0 to vLLM's log and its `/metrics`."""

import statistics
from dataclasses import dataclass
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats

_SECONDS = [round(step * 10.0**power, 5) for power in range(-4, 2) for step in (1, 2.5, 5)]


@dataclass
class Stats(KVConnectorStats):
    """Each of `transfers` is its seconds from load to commit, those of them with bytes on the move, and its flows."""

    def __post_init__(self) -> None:
        if not self.__dict__.get("data"):
            self.reset()

    def reset(self) -> None:
        self.data: dict[str, list[Any]] = {"transfers": [], "failures": []}

    def is_empty(self) -> bool:
        return not any(self.data.values())

    def aggregate(self, other: "Stats") -> "Stats":
        for name, entries in other.data.items():
            self.data[name] += entries
        return self

    def reduce(self) -> dict[str, int | float]:
        seconds = [each for _, each, _ in self.data["transfers"]]
        median = round(1e3 * statistics.median(seconds or [0]), 3)
        return {"transfers": len(seconds), "median ms moving": median, "failures": len(self.data["failures"])}


class Metrics(KVConnectorPromMetrics):
    def __init__(self, config: Any, kinds: Any, labels: list[str], engines: dict[int, list[object]]) -> None:
        super().__init__(config, kinds, labels, engines)
        self._seconds = self._histogram_cls(
            name="vllm:disagg_transfer_seconds",
            documentation="From a load to its commit",
            labelnames=labels,
            buckets=_SECONDS,
        )
        self._moving = self._histogram_cls(
            name="vllm:disagg_moving_seconds",
            documentation="The time that a load had bytes on the move, and was not waiting for prefill",
            labelnames=labels,
            buckets=_SECONDS,
        )
        self._bytes = self._counter_cls(
            name="vllm:disagg_transfer_bytes",
            documentation="Bytes received",
            labelnames=[*labels, "kind", "route", "transport"],
        )
        self._failures = self._counter_cls(
            name="vllm:disagg_failures", documentation="Offers and loads with no commit", labelnames=[*labels, "cause"]
        )

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine = self.per_engine_labelvalues[engine_idx]
        for seconds, moving, flows in transfer_stats_data["transfers"]:
            self._seconds.labels(*engine).observe(seconds)
            self._moving.labels(*engine).observe(moving)
            for flow in flows:
                for kind in ("kv", "state"):
                    self._bytes.labels(*engine, kind, flow["route"], flow["transport"]).inc(flow[f"{kind}_bytes"])
        for cause in transfer_stats_data["failures"]:
            self._failures.labels(*engine, cause).inc()
