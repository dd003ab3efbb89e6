"""The connector's half in vLLM's scheduler: which requests are offered and which are loaded, and from which blocks.

A prompt's last token is always left to the generation server, which needs its logits. A state cannot step back, so the
context server of a hybrid stops one token short.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorMetadata
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.request import RequestStatus

from disagg.connectors.vllm import tickets
from disagg.connectors.vllm.tickets import Ticket
from transceiver import Settings

_REMEMBERED_KEYS = 4096
_ANSWERED = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)

Tables = list[list[int]]


class Expect(NamedTuple):
    """`source` is a ticket, or why there is none."""

    request: str
    tokens: int
    source: Ticket | str


class Load(NamedTuple):
    request: str
    have: int
    tables: Tables


class Offer(NamedTuple):
    request: str
    tokens: int
    key: str
    tables: Tables


@dataclass
class Orders(KVConnectorMetadata):
    """For every rank, to be carried out in this order."""

    offers: list[Offer] = field(default_factory=list)
    expects: list[Expect] = field(default_factory=list)
    loads: list[Load] = field(default_factory=list)
    cancels: list[str] = field(default_factory=list)
    idle: bool = False


@dataclass
class _Arrival:
    tokens: int
    have: int = 0
    loading: bool = False
    flows: list[dict[str, Any]] = field(default_factory=list)


class Scheduling:
    def __init__(self, settings: Settings, groups: Sequence[Any], receives: bool) -> None:
        self.sender = ""
        """Rank 0's address, if this server sends."""
        self._secrets, self._receives = settings.secrets, receives
        self._states = [isinstance(group.kv_cache_spec, MambaSpec) for group in groups]
        self._orders = Orders()
        self._leaving: dict[str, int] = {}
        self._arriving: dict[str, _Arrival] = {}
        self._keys: OrderedDict[str, None] = OrderedDict()

    def add(self, request: Any) -> None:
        params, tokens = request.kv_transfer_params or {}, len(request.prompt_token_ids or ()) - 1
        # vLLM loads nothing for a request that wants its prompt's log-probabilities.
        usable = tokens > 0 and request.prompt_embeds is None and not request.skip_reading_prefix_cache
        if params.get("do_remote_decode") and self.sender and usable:
            self._leaving[request.request_id] = tokens
            if any(self._states):
                # The children of a request with `n` share the list.
                request.prompt_token_ids = request.prompt_token_ids[:-1]
                del request._all_token_ids[-1]
                request.num_prompt_tokens, request.max_tokens = tokens, 1
        elif params.get("do_remote_prefill") and self._receives:
            self._expect(request, tokens if usable else None)

    def missing(self, request: Any, have: int) -> int:
        arrival = self._arriving.get(request.request_id)
        if not arrival or arrival.loading:
            return 0
        arrival.have = have
        return max(arrival.tokens - have, 0)

    def allocated(self, request: Any, block_ids: Tables, external_tokens: int) -> None:
        arrival = self._arriving.get(request.request_id)
        if arrival and external_tokens:
            arrival.loading = True
            self._orders.loads.append(Load(request.request_id, arrival.have, self._tables(block_ids)))
        elif arrival and not arrival.loading:
            self._cancel(request.request_id)

    def loaded(self, request: str, flows: list[dict[str, Any]]) -> None:
        if arrival := self._arriving.get(request):
            arrival.flows = flows

    def finished(self, request: Any, block_ids: Tables) -> tuple[bool, dict[str, Any] | None]:
        """Whether to keep its blocks, and what to tell the proxy."""
        flows = arrival.flows if (arrival := self._arriving.get(request.request_id)) else []
        if arrival:
            self._cancel(request.request_id)
        if (request.kv_transfer_params or {}).get("do_remote_prefill") and request.request_id not in self._leaving:
            return False, {"flows": flows} if self._receives else None
        tokens, computed = self._leaving.pop(request.request_id, 0), request.num_computed_tokens
        if (
            not tokens
            or request.status not in _ANSWERED
            or computed < tokens
            or (any(self._states) and computed > tokens)
        ):
            return False, None
        ticket, params = tickets.issue(self.sender, request, tokens, self._secrets)
        self._orders.offers.append(Offer(request.request_id, tokens, ticket.key, self._tables(block_ids)))
        return True, params

    def take_orders(self, idle: bool) -> Orders:
        orders, self._orders = self._orders, Orders()
        orders.idle = idle
        return orders

    def _expect(self, request: Any, tokens: int | None) -> None:
        """At once, so that the offer is renewed for as long as the request waits here.

        With no `tokens` the offer is only given back. vLLM sends such a stand-in for a request that it has rejected.
        """
        source: Ticket | str
        try:
            source = tickets.read(request, tokens, self._secrets)
        except tickets.Forged as error:
            source = str(error)
        else:
            # An offer is collected once. The other choices of a request with `n` compute, or hit the prefix cache.
            if source.key in self._keys:
                return
            self._keys[source.key] = None
            if len(self._keys) > _REMEMBERED_KEYS:
                self._keys.popitem(last=False)
        self._arriving[request.request_id] = _Arrival(tokens or 0)
        self._orders.expects.append(Expect(request.request_id, tokens or 1, source))
        if not tokens:
            self._cancel(request.request_id)

    def _cancel(self, request: str) -> None:
        del self._arriving[request]
        self._orders.cancels.append(request)

    def _tables(self, block_ids: Tables) -> Tables:
        """A state's list ends with the block that holds it. Those before are null, or earlier states."""
        return [list(ids[-1:] if state else ids) for state, ids in zip(self._states, block_ids, strict=True)]
