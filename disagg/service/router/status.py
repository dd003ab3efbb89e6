"""The body of `/status`."""

from typing import Any

from disagg.service.router.fleet import Fleet
from disagg.service.router.metrics import Metrics
from disagg.service.router.pairs import Pair
from disagg.service.router.peer import Peer
from disagg.service.router.wire import Grpc


def status(fleet: Fleet, metrics: Metrics) -> dict[str, Any]:
    ready = fleet.ready()
    return {
        "transfers": int(metrics.value("transfers_total")),
        "recomputes": int(metrics.value("recomputes_total")),
        "workers": [_worker(peer, peer in ready) for _, peer in sorted(fleet.peers.items())],
        "pairs": list(map(_pair, fleet.pairs())),
        "problems": fleet.problems,
    }


def _worker(peer: Peer, ready: bool) -> dict[str, Any]:
    """A vLLM server does not tell its pool."""
    last, known = peer.status, isinstance(peer.wire, Grpc)
    return {
        "role": peer.role,
        "address": peer.name,
        "ready": ready,
        "problem": None if ready else peer.problem or ("it is warming up" if peer.listed else "DNS has dropped it"),
        **_fields(last, "layout", "identity", "requests", "max_tokens", "rejected_messages"),
        "secret_names": list(last.secret_names),
        "pool": _fields(last.pool, "capacity_bytes", "live_bytes", "cached_bytes") if known else None,
        "buffer": _fields(last.buffer, "capacity_bytes", "used_bytes", "peak_bytes") if known else None,
    }


def _pair(pair: Pair) -> dict[str, Any]:
    return {
        "context": pair.context.name,
        "generation": pair.generation.name,
        "ready": pair.probed_at is not None and not pair.problem,
        **_fields(pair, "problem", "route", "transport"),
        "ranks": [_fields(flow, "source", "destination", "route", "transport") for flow in pair.flows],
    }


def _fields(source: object, *names: str) -> dict[str, Any]:
    return {name: getattr(source, name) for name in names}
