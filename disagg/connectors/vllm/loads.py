"""The generation server's half in vLLM's scheduler: which requests are loaded, when, and into which blocks."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from disagg.connectors.notices import Inbox, Notice, Stage
from disagg.connectors.vllm import tickets
from disagg.connectors.vllm.blocks import first_token, holding
from disagg.connectors.vllm.orders import Expect, Load, Orders
from disagg.connectors.vllm.prompts import Digests, params_of, travelling_tokens
from disagg.connectors.vllm.settings import ranks_of
from disagg.service.vllm_params import TRANSFER
from transceiver import Secret

_IDLE_SECONDS = 0.002
"""An idle engine sleeps between its steps. A short wait in each lets it hear most commits at once."""


class _State(Enum):
    EXPECTED = auto()
    OFFERED = auto()
    """Blocks are reserved only then, so that two pools never wait for each other."""
    LOADING = auto()
    ENDED = auto()


@dataclass
class _Arrival:
    request: str
    key: str
    tokens: int
    state: _State
    id: str = field(default_factory=lambda: uuid.uuid4().hex)
    have: int = 0
    committed: set[int] = field(default_factory=set)
    """The ranks that have said so."""
    flows: list[dict[str, Any]] = field(default_factory=list)

    def hear(self, notice: Notice) -> bool:
        """Says whether its offer has just come. Most notices come twice."""
        if notice.stage is Stage.COMMITTED:
            self.committed.add(notice.rank)
        self.flows = notice.flows or self.flows
        if offered := notice.rank == 0 and self.state is _State.EXPECTED:
            self.state = _State.OFFERED
        return offered


class Loads:
    def __init__(
        self, config: Any, manager: Any, specs: Sequence[Any], digests: Digests, secrets: Sequence[Secret]
    ) -> None:
        self._ranks = ranks_of(config)
        self._steps_in_flight = self._empty_steps = config.max_concurrent_batches
        self._steps_alone = config.parallel_config.data_parallel_size == 1
        """Engines that share their experts step together, so one that waited would hold up the others."""
        self._manager, self._specs, self._secrets = manager, specs, secrets
        self._keys, self._digests = tickets.Keys(), digests
        self._inbox = Inbox()
        self._orders = Orders()
        self._arrivals: dict[str, _Arrival] = {}
        self._ended_early: set[str] = set()
        """Requests that have gone on before the ranks' own report of them."""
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
        arrival = _Arrival(id, key, tokens, _State.EXPECTED if TRANSFER in params else _State.OFFERED)
        self._arrivals[id] = arrival
        # For a request that it has rejected, vLLM sends and aborts a stand-in. That gives the offer back.
        self._orders.expects.append(Expect(arrival.id, id, tokens or 1, digest, source, self._inbox.address))

    def missing(self, request: Any, have: int) -> int | None:
        """How many tokens to load, or None if vLLM should ask again."""
        # An offer is collected once. A prompt's other choices wait for it to reach the prefix cache.
        if self._evict_unfilled() or self._other_choices.get(request.request_id) in self._pending_keys:
            return None
        arrival = self._arrivals.get(request.request_id)
        if not arrival or arrival.state in (_State.LOADING, _State.ENDED) or have >= arrival.tokens:
            return 0
        arrival.have = have
        return arrival.tokens - have if arrival.state is _State.OFFERED else None

    def allocated(self, request: Any, groups: Sequence[Sequence[Any]], external_tokens: int) -> None:
        """vLLM calls this for a load, and again once the request runs."""
        id = request.request_id
        if not (arrival := self._arrivals.get(id)):
            return
        if external_tokens:
            arrival.state, ids = _State.LOADING, []
            for spec, blocks in zip(self._specs, groups, strict=True):
                ids.append([block.block_id for block in holding(spec, blocks, arrival.tokens)])
                kept, whole = arrival.have // spec.block_size, -(-first_token(spec, arrival.tokens) // spec.block_size)
                self._unfilled += [(id, block) for block in blocks[kept:whole] if not block.is_null]
            self._orders.loads.append(Load(arrival.id, arrival.have, ids))
        elif arrival.state is _State.ENDED:
            self._pending_keys.discard(arrival.key)
        else:
            self._cancel(id)

    def step(self, tokens: int) -> Orders:
        """`tokens` is how many this step computes."""
        self._evict_unfilled()
        self._empty_steps = 0 if tokens else self._empty_steps + 1
        orders, self._orders = self._orders, Orders()
        return orders

    def hear(self, notices: Sequence[Notice], reported: set[str]) -> set[str]:
        """Takes a step's notices, and the requests whose loads every rank has reported as ended.

        Gives the requests that vLLM is to be told of now. Each is named once, by whichever way its news came first.
        """
        ended = reported - self._ended_early
        self._ended_early -= reported
        awaited = {each.id: each for each in self._arrivals.values() if each.state is not _State.ENDED}
        loading = [each for each in awaited.values() if each.state is _State.LOADING]
        if awaited and not self._note(awaited, [*notices, *self._inbox.read()]) and loading and not ended:
            self._wait_if_idle(awaited)
        for arrival in loading:
            if arrival.request in ended:
                arrival.state = _State.ENDED
            elif len(arrival.committed) == self._ranks:
                arrival.state = _State.ENDED
                ended.add(arrival.request)
                self._ended_early.add(arrival.request)
        return ended

    def finished(self, request: Any) -> dict[str, Any] | None:
        """What to tell the proxy."""
        id = request.request_id
        self._evict_unfilled()
        self._unfilled = [entry for entry in self._unfilled if entry[0] != id]
        self._other_choices.pop(id, None)
        flows = self._cancel(id).flows if id in self._arrivals else []
        return {"flows": flows} if params_of(request).get("do_remote_prefill") else None

    def close(self) -> None:
        self._inbox.close()

    def _note(self, awaited: dict[str, _Arrival], notices: Sequence[Notice]) -> bool:
        """Says whether a request can now go on, to its blocks or from them."""
        offered = [awaited[notice.load].hear(notice) for notice in notices if notice.load in awaited]
        return any(offered) or any(len(each.committed) == self._ranks for each in awaited.values())

    def _wait_if_idle(self, awaited: dict[str, _Arrival]) -> None:
        if self._steps_alone and self._empty_steps >= self._steps_in_flight:
            deadline = time.monotonic() + _IDLE_SECONDS
            while self._inbox.wait(deadline - time.monotonic()):
                if self._note(awaited, self._inbox.read()):
                    return

    def _cancel(self, request: str) -> _Arrival:
        arrival = self._arrivals.pop(request)
        self._pending_keys.discard(arrival.key)
        self._orders.cancels.append(arrival.id)
        return arrival

    def _evict_unfilled(self) -> bool:
        """vLLM takes a loaded block for whole, and caches it. Says whether a lookup may have found such a block."""
        if cached := {block.block_id for _, block in self._unfilled if block.block_hash is not None}:
            self._unfilled = [entry for entry in self._unfilled if entry[1].block_id not in cached]
            self._manager.block_pool.evict_blocks(cached)
        return bool(cached)
