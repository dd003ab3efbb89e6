"""The generation server's half in vLLM's scheduler: which requests are loaded, when, and into which blocks."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from disagg.connectors.params import TRANSFER
from disagg.connectors.vllm import tickets
from disagg.connectors.vllm.blocks import first_token, holding
from disagg.connectors.vllm.orders import Expect, Load, News, Orders
from disagg.connectors.vllm.prompts import Digests, params_of, travelling_tokens
from transceiver import Secret


@dataclass
class _Arrival:
    key: str
    tokens: int
    offered: bool
    """Blocks are reserved only then, so that two pools never wait for each other."""
    have: int = 0
    loading: bool = False
    flows: list[dict[str, Any]] = field(default_factory=list)


class Loads:
    def __init__(
        self, manager: Any, specs: Sequence[Any], steps_in_flight: int, digests: Digests, secrets: Sequence[Secret]
    ) -> None:
        self._steps_in_flight, self._empty_steps = steps_in_flight, steps_in_flight
        self._manager, self._specs, self._secrets = manager, specs, secrets
        self._keys, self._digests = tickets.Keys(), digests
        self._orders = Orders()
        self._arrivals: dict[str, _Arrival] = {}
        self._pending_keys: set[str] = set()
        self._other_choices: dict[str, str] = {}
        self._unfilled: list[tuple[str, Any]] = []
        """Requests' blocks that begin before a window does. Their first tokens do not travel."""

    def add(self, request: Any) -> None:
        """It is expected at once, so that the offer is renewed for as long as the request waits here."""
        id, params = request.request_id, params_of(request)
        if not params.get("do_remote_prefill"):
            return
        tokens = travelling_tokens(request)
        digest = self._digests.of(request, tokens) if tokens else b""
        source: tickets.Ticket | str
        try:
            ticket = tickets.read(params, self._secrets)
        except tickets.Forged as error:
            key, source = "", str(error)
        else:
            key, first = self._keys.name(params, digest) if tokens or request.abort_immediately else ("", False)
            if not first:
                self._other_choices[id] = key
                return
            source = ticket._replace(key=key)
            self._pending_keys.add(key)
        self._arrivals[id] = _Arrival(key, tokens, offered=TRANSFER not in params)
        # For a request that it has rejected, vLLM sends and aborts a stand-in. That gives the offer back.
        self._orders.expects.append(Expect(id, tokens or 1, digest, source))

    def missing(self, request: Any, have: int) -> int | None:
        """How many tokens to load, or None if vLLM should ask again."""
        # An offer is collected once. A prompt's other choices wait for it to reach the prefix cache.
        if self._evict_unfilled() or self._other_choices.get(request.request_id) in self._pending_keys:
            return None
        arrival = self._arrivals.get(request.request_id)
        if not arrival or arrival.loading or have >= arrival.tokens:
            return 0
        arrival.have = have
        return arrival.tokens - have if arrival.offered else None

    def allocated(self, request: Any, groups: Sequence[Sequence[Any]], external_tokens: int) -> None:
        """vLLM calls this for a load, and again once the request runs."""
        id = request.request_id
        if not (arrival := self._arrivals.get(id)):
            return
        if external_tokens:
            arrival.loading, ids = True, []
            for spec, blocks in zip(self._specs, groups, strict=True):
                ids.append([block.block_id for block in holding(spec, blocks, arrival.tokens)])
                kept, whole = arrival.have // spec.block_size, -(-first_token(spec, arrival.tokens) // spec.block_size)
                self._unfilled += [(id, block) for block in blocks[kept:whole] if not block.is_null]
            self._orders.loads.append(Load(id, arrival.have, ids))
        elif arrival.loading:
            self._pending_keys.discard(arrival.key)
        else:
            self._cancel(id)

    def step(self, tokens: int) -> Orders:
        """`tokens` is how many this step computes."""
        self._evict_unfilled()
        self._empty_steps = 0 if tokens else self._empty_steps + 1
        orders, self._orders = self._orders, Orders()
        orders.idle = self._empty_steps >= self._steps_in_flight
        return orders

    def hear(self, news: News) -> None:
        for id in news.answered & self._arrivals.keys():
            self._arrivals[id].offered = True
        for id in news.flows.keys() & self._arrivals.keys():
            self._arrivals[id].flows = news.flows[id]

    def finished(self, request: Any) -> dict[str, Any] | None:
        """What to tell the proxy."""
        id = request.request_id
        self._evict_unfilled()
        self._unfilled = [entry for entry in self._unfilled if entry[0] != id]
        self._other_choices.pop(id, None)
        flows = self._cancel(id).flows if id in self._arrivals else []
        return {"flows": flows} if params_of(request).get("do_remote_prefill") else None

    def _cancel(self, request: str) -> _Arrival:
        arrival = self._arrivals.pop(request)
        self._pending_keys.discard(arrival.key)
        self._orders.cancels.append(request)
        return arrival

    def _evict_unfilled(self) -> bool:
        """vLLM takes a loaded block for whole, and caches it. Says whether a lookup may have found such a block."""
        if cached := {block.block_id for _, block in self._unfilled if block.block_hash is not None}:
            self._unfilled = [entry for entry in self._unfilled if entry[1].block_id not in cached]
            self._manager.block_pool.evict_blocks(cached)
        return bool(cached)
