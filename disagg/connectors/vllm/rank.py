"""The connector's half in each of vLLM's ranks: its departures, its arrivals or both, and what it reports."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from disagg.connectors.vllm.arrivals import Arrival, Arrivals
from disagg.connectors.vllm.departures import Departures
from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.orders import News, Orders
from disagg.connectors.vllm.stats import Stats
from disagg.errors import cause_of
from transceiver import Cancelled, Receiver, Sender, Settings, TransferError

_log = init_logger("vllm.disagg")


class Rank:
    def __init__(self, cache: Cache, settings: Settings, sends: bool, receives: bool) -> None:
        self.cache, self._leads = cache, cache.shard.rank == 0
        self._news, self._stats = News(), Stats()
        self._lost: list[TransferError] = []
        memory = cache.register()

        def join(kind: Any, changed: Callable[[], None] = settings.changed) -> Any:
            own = replace(settings, changed=changed, broken=self._lost.append)
            leader = kind(memory, own) if self._leads else None
            address = get_tp_group().broadcast_object(get_pp_group().broadcast_object(leader and leader.address))
            end = leader or kind(memory, own, address)
            end.warm()
            return end

        self.departures = Departures(join(Sender), cache) if sends else None
        self.arrivals = Arrivals(partial(join, Receiver), cache) if receives else None

    def before_forward(self, orders: Orders) -> None:
        """The two servers find each other while the model runs."""
        if self.departures:
            self.departures.before_forward(orders)
            if orders.tell_address and self._leads:
                self._news.address = self.departures.sender.address
        if self.arrivals:
            self.arrivals.expect(orders)

    def results(self) -> KVConnectorTransferResults:
        """vLLM goes on with a request once every rank has named it here."""
        if self._lost:
            raise self._lost[0]  # It could never transfer again, so the server must not look well.
        for key, error in self.departures.take_ended() if self.departures else ():
            self._news.ended[key] += 1
            self._count_failure(key, error)
        results = KVConnectorTransferResults()
        for arrival in self.arrivals.take_ended(self._news) if self.arrivals else ():
            self._report(arrival, results)
        return results

    def take_news(self) -> News | None:
        if not self._news:
            return None
        news, self._news = self._news, News()
        return news

    def take_stats(self) -> Stats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, Stats()
        return stats

    def close(self) -> None:
        if self.departures:
            self.departures.sender.close()
        if self.arrivals:
            self.arrivals.close()

    def _report(self, arrival: Arrival, results: KVConnectorTransferResults) -> None:
        results.finished_recving.add(arrival.request)
        if error := arrival.error:
            results.failed_recving.add(arrival.request)
            self._count_failure(arrival.request, error)
        elif self._leads:
            assert arrival.transfer and arrival.began is not None
            seconds = arrival.transfer.ended_at - arrival.began, arrival.transfer.receipt.seconds
            self._stats.data["transfers"].append((*seconds, arrival.flows))

    def _count_failure(self, name: str, error: Exception | None) -> None:
        if error and self._leads:
            self._stats.data["failures"].append(cause_of(error))
            if not isinstance(error, Cancelled):
                _log.warning("The cache of %r was not transferred: %r", name, str(error))
