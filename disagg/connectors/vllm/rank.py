"""The connector's half in each of vLLM's ranks: a sender, a receiver or both, and the transfers that they have open."""

import threading
import time
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from torch import Tensor
from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from disagg.connectors.vllm.memory import TILE, shard_of, tiles, views_of
from disagg.connectors.vllm.scheduler import Expect, Load, Orders
from disagg.connectors.vllm.stats import Stats
from disagg.errors import cause_of
from transceiver import (
    Cancelled,
    Incoming,
    Incompatible,
    Outgoing,
    Receiver,
    Sender,
    Settings,
    TransceiverError,
    TransferError,
    register,
)

_log = init_logger("vllm.disagg")
_IDLE_SECONDS = 0.002
"""With no model to run, vLLM asks for news in a tight loop. A short wait for it leaves the cores to the copies."""


@dataclass
class _Arrival:
    tokens: int
    transfer: Incoming | TransceiverError
    began: float | None = None


class Rank:
    def __init__(self, config: Any, groups: list[Any], settings: Settings, caches: Mapping[str, Tensor]) -> None:
        tp, pp, roles = get_tp_group(), get_pp_group(), config.kv_transfer_config

        def gather(value: Any) -> list[Any]:
            return [pp.broadcast_object(value, stage) for stage in range(pp.world_size)]

        self._shard = shard_of(config, groups, pp.rank_in_group * tp.world_size + tp.rank_in_group, gather)
        self._views, self._news, self._idle = views_of(self._shard, groups, caches), threading.Event(), False
        self._lost: list[TransferError] = []
        memory, settings = (
            register(self._shard, self._views),
            replace(settings, changed=self._news.set, broken=self._lost.append),
        )

        def join(kind: Any) -> Any:
            leader = None if self._shard.rank else kind(memory, settings)
            address = tp.broadcast_object(pp.broadcast_object(leader and leader.address))
            return leader or kind(memory, settings, address)

        self.sender: Sender | None = join(Sender) if roles.is_kv_producer else None
        self._receiver: Receiver | None = join(Receiver) if roles.is_kv_consumer else None
        self._offers: dict[str, Outgoing] = {}
        self._arrivals: dict[str, _Arrival] = {}
        self._stats = Stats()

    def carry_out(self, orders: Orders) -> None:
        self._idle = orders.idle
        for request, tokens, key, tables in orders.offers:
            assert self.sender
            self._offers[request] = self.sender.offer(key, tiles(tokens), tables)
            self._offers[request].seal()
        for expect in orders.expects:
            self._arrivals[expect.request] = _Arrival(expect.tokens, self._expect(expect))
        for load in orders.loads:
            self._load(self._arrivals[load.request], load)
        for request in orders.cancels:
            self._cancel(request)

    def results(self) -> KVConnectorTransferResults:
        """vLLM goes on with a request, or frees its blocks, once every rank has named it here."""
        if self._lost:
            raise self._lost[0]  # It could never transfer again, so the server must not look well.
        if self._idle and (self._offers or self._arrivals):
            self._news.wait(_IDLE_SECONDS)
        self._news.clear()
        results = KVConnectorTransferResults({request for request, offer in self._offers.items() if offer.done})
        for request in results.finished_sending:
            self._count_failure(request, self._offers.pop(request).error)
        for request, arrival in list(self._arrivals.items()):
            transfer = arrival.transfer
            if arrival.began is not None and (not isinstance(transfer, Incoming) or transfer.done):
                del self._arrivals[request]
                results.finished_recving.add(request)
                if isinstance(transfer, Incoming) and not transfer.error:
                    self._count(request, transfer, arrival.began)
                else:
                    results.failed_recving.add(request)
                    self._count_failure(request, transfer.error if isinstance(transfer, Incoming) else transfer)
        return results

    def take_stats(self) -> Stats | None:
        stats, self._stats = self._stats, Stats()
        return None if stats.is_empty() else stats

    def close(self) -> None:
        for end in filter(None, (self.sender, self._receiver)):
            end.close()

    def _expect(self, expect: Expect) -> Incoming | TransceiverError:
        assert self._receiver
        if isinstance(expect.source, str):
            return Incompatible(expect.source)
        try:
            return self._receiver.expect(*expect.source, tiles(expect.tokens))
        except TransceiverError as error:
            return error

    def _load(self, arrival: _Arrival, load: Load) -> None:
        arrival.began, groups = time.monotonic(), self._shard.spec.groups
        if not isinstance(arrival.transfer, Incoming):
            return
        if not all(group.per_token for group in groups):
            # vLLM leaves these blocks to us. Their ends may hold a state's bytes, which as KV can be NaN.
            for group, table in zip(groups, load.tables, strict=True):
                for view in (view for views in self._views[group.name].values() for view in views if group.per_token):
                    block, last = divmod(tiles(arrival.tokens) - 1, view.shape[1])
                    view[table[block], last + 1 :].zero_()
        arrival.transfer.receive(load.tables, load.have // TILE)

    def _cancel(self, request: str) -> None:
        """One that is loading is still reported, once its copies have stopped."""
        arrival = self._arrivals.get(request)
        if arrival and isinstance(arrival.transfer, Incoming):
            arrival.transfer.cancel()
        if arrival and arrival.began is None:
            del self._arrivals[request]

    def _count(self, request: str, transfer: Incoming, began: float) -> None:
        if not self._shard.rank:
            flows = list(map(asdict, transfer.receipt.flows))
            self._stats.data["transfers"].append((request, transfer.ended_at - began, flows))

    def _count_failure(self, request: str, error: Exception | None) -> None:
        if error and not self._shard.rank:
            self._stats.data["failures"].append(cause_of(error))
            if not isinstance(error, Cancelled):
                _log.warning("The cache of request %r was not transferred: %r", request, str(error))
