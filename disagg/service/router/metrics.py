"""What the router exports to Prometheus. No label holds anything that a client wrote."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from disagg.service.router.attempt import Attempt
from disagg.service.router.fleet import Fleet

_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 3) for step in (1, 2.5, 5)]


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self.registry = fleet, CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"disagg_{name}", meaning, labels, registry=self.registry)

        def seconds(name: str, meaning: str) -> Histogram:
            return Histogram(f"disagg_{name}_seconds", meaning, registry=self.registry, buckets=_SECONDS)

        self.requests = counter("requests", "Completion requests, by `ok` or the cause of their failure", "outcome")
        self.failures = counter("failures", "Attempts that failed, whether or not another saved the request", "cause")
        self.running = Gauge("disagg_running_requests", "Prompts in the router now", registry=self.registry)
        self.generated_tokens = counter("generated_tokens", "Tokens generated")
        self._transfers = counter("transfers", "Prompts whose cache was transferred")
        self._recomputes = counter("recomputes", "Prompts that a generation worker computed itself")
        self._bytes = counter("transfer_bytes", "Bytes of cache moved", "kind", "route", "transport")
        self._prompt_tokens = counter("prompt_tokens", "Tokens in prompts")
        self._cached = counter("cached_tokens", "Prompt tokens that a worker of that role had already", "role")
        self._first = seconds("time_to_first_token", "From a request's arrival to its first token")
        self._waiting = seconds("transfer_waiting", "A transfer's wait for queues, room and prefill")
        self._moving = seconds("transfer_moving", "The time that a transfer had bytes on the move")
        self._handover = seconds("transfer_handover", "From the end of prefill to the commit")
        self.requests.labels("ok")

    def value(self, name: str) -> float:
        return self.registry.get_sample_value(f"disagg_{name}") or 0.0

    def first_token(self, attempt: Attempt, prompt_tokens: int, seconds: float | None) -> None:
        """`seconds` is None for an answer that came whole."""
        if seconds is not None:
            self._first.observe(seconds)
        self._prompt_tokens.inc(prompt_tokens)
        if attempt.prefilled:
            self._cached.labels("context" if attempt.context else "generation").inc(attempt.prefilled.cached_tokens)
        if not (moved := attempt.committed):
            return self._recomputes.inc()
        self._transfers.inc()
        self._cached.labels("generation").inc(moved.kept_tokens)
        if moved.waiting_seconds or moved.moving_seconds:  # vLLM servers export these themselves.
            self._waiting.observe(moved.waiting_seconds)
            self._moving.observe(moved.moving_seconds)
        if seconds is not None:
            self._handover.observe(attempt.handover_seconds)
        for flow in moved.flows:
            self._bytes.labels("kv", flow.route, flow.transport).inc(flow.kv_bytes)
            self._bytes.labels("state", flow.route, flow.transport).inc(flow.state_bytes)

    def collect(self) -> Iterator[Metric]:
        """The workers' own figures, from their last status."""
        worker, ready = ["role", "address"], self._fleet.ready()
        count = GaugeMetricFamily("disagg_ready_workers", "Workers that take requests", labels=["role"])
        up = GaugeMetricFamily("disagg_worker_ready", "Whether a worker takes requests", labels=worker)
        held = GaugeMetricFamily("disagg_worker_requests", "Requests that a worker holds", labels=worker)
        pool = GaugeMetricFamily("disagg_pool_bytes", "The pool of a worker's fullest rank", labels=[*worker, "kind"])
        buffer = GaugeMetricFamily("disagg_buffer_bytes", "Rank 0's transfer buffer", labels=[*worker, "kind"])
        rejected = CounterMetricFamily("disagg_rejected_messages", "Control messages rejected", labels=worker)
        for role in self._fleet.names:
            count.add_metric([role], sum(peer.role == role for peer in ready))
        for peer in self._fleet.peers.values():
            labels, status = [peer.role, peer.name], peer.status
            up.add_metric(labels, peer in ready)
            if not status.HasField("pool"):
                continue
            held.add_metric(labels, status.requests)
            rejected.add_metric(labels, status.rejected_messages)
            for kind in ("capacity", "live", "cached"):
                pool.add_metric([*labels, kind], getattr(status.pool, f"{kind}_bytes"))
            for kind in ("capacity", "used", "peak"):
                buffer.add_metric([*labels, kind], getattr(status.buffer, f"{kind}_bytes"))
        ends = ["context", "generation", "route", "transport"]
        pairs = GaugeMetricFamily("disagg_pair_ready", "Whether two workers can move a cache, and how", labels=ends)
        for pair in self._fleet.pairs():
            pairs.add_metric([pair.context.name, pair.generation.name, pair.route, pair.transport], not pair.problem)
        yield from (count, up, held, pool, buffer, rejected, pairs)
