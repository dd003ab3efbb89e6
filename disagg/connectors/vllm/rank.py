"""The connector's half in each of vLLM's ranks: a sender, a receiver or both, and the transfers that they have open."""

from dataclasses import replace
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from disagg.connectors.vllm.arrival import Arrival
from disagg.connectors.vllm.departure import Departure, prefixes_of
from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.notices import Outbox
from disagg.connectors.vllm.orders import News, Orders, Progress
from disagg.connectors.vllm.stats import Stats
from disagg.errors import cause_of
from transceiver import Cancelled, Receiver, Sender, Settings, SetupError, TransferError

_log = init_logger("vllm.disagg")


class Rank:
    def __init__(self, cache: Cache, settings: Settings, sends: bool, receives: bool) -> None:
        self.cache, self._leads = cache, cache.shard.rank == 0
        self._departures: dict[str, Departure] = {}
        self._arrivals: dict[str, Arrival] = {}
        self._outbox: Outbox | None = None
        self._stepping: list[tuple[Departure, Progress]] = []
        self._by_layer: list[tuple[Departure, Progress]] = []
        self._prefixes, self._layers_run = prefixes_of(cache), 0
        self._news, self._stats = News(), Stats()
        self._lost: list[TransferError] = []
        memory, settings = cache.register(), replace(settings, broken=self._lost.append)

        def join(kind: Any, settings: Settings) -> Any:
            leader = kind(memory, settings) if self._leads else None
            address = get_tp_group().broadcast_object(get_pp_group().broadcast_object(leader and leader.address))
            end = leader or kind(memory, settings, address)
            end.warm()
            return end

        self._sender: Sender | None = join(Sender, settings) if sends else None
        self._receiver: Receiver | None = join(Receiver, replace(settings, changed=self._notify)) if receives else None

    def before_forward(self, orders: Orders) -> None:
        """The two servers find each other while the model runs."""
        if self._sender:
            self._offer(self._sender, orders)
        for expect in orders.expects:
            assert self._receiver
            self._outbox = self._outbox or Outbox(expect.inbox)
            self._arrivals[expect.id] = Arrival(expect, self._receiver, self.cache)

    def load(self, orders: Orders) -> None:
        """vLLM has queued the clearing of new blocks by now, and the copies follow that."""
        for load in orders.loads:
            self._arrivals[load.id].load(load)
        for id in self._arrivals.keys() & orders.cancels:
            self._arrivals[id].cancel()
            # One that is loading is still reported, once its copies have stopped.
            if self._arrivals[id].began is None:
                del self._arrivals[id]

    def after_layer(self, name: str) -> None:
        if not (prefix := self._prefixes.get(name)):
            return
        if prefix.layers > self._layers_run:
            self._layers_run = prefix.layers
            for departure, step in self._by_layer:
                departure.after_layers(step, prefix)
        else:
            # This model runs a layer again in one step, and overwrites its KV. From now on a step leaves only whole.
            self._prefixes = {}
            for departure, _ in self._by_layer:
                departure.take_back_layers()

    def after_forward(self) -> None:
        """On a GPU the step is only queued, and each offer follows the stream."""
        for departure, step in self._stepping:
            departure.after_step(step)
        self._stepping, self._by_layer, self._layers_run = [], [], 0

    def results(self) -> KVConnectorTransferResults:
        """vLLM goes on with a request once every rank has named it here."""
        if self._lost:
            raise self._lost[0]  # It could never transfer again, so the server must not look well.
        for key in [key for key, each in self._departures.items() if each.offer.done]:
            self._end_offer(key, self._departures.pop(key).offer.error)
        results = KVConnectorTransferResults()
        for arrival in list(self._arrivals.values()):
            # The transfer may end at any moment. Read in this order, an end never goes out ahead of its notice.
            ended, stage = arrival.began is not None and arrival.done, arrival.stage
            if stage > arrival.reported:
                arrival.reported = stage
                self._news.notices.append(arrival.notice(stage))
            if ended:
                self._end_arrival(arrival, results)
        self._news.expecting = bool(self._arrivals)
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
        for end in filter(None, (self._sender, self._receiver)):
            end.close()
        if self._outbox:
            self._outbox.close()

    def _notify(self) -> None:
        """The receiver calls this on any thread, but on one at a time."""
        for arrival in list(self._arrivals.values()):
            if self._outbox and (stage := arrival.stage) > arrival.sent:
                arrival.sent = stage
                self._outbox.send(arrival.notice(stage))

    def _offer(self, sender: Sender, orders: Orders) -> None:
        if orders.tell_address and self._leads:
            self._news.address = sender.address
        for key, tokens in orders.offers:
            try:
                self._departures[key] = Departure(sender.offer(key, self.cache.tiles(tokens)), self.cache)
            except SetupError as error:  # The key comes from a caller.
                self._end_offer(key, error)
        for key in self._departures.keys() & orders.withdrawals:
            self._departures[key].offer.cancel()
        self._stepping = [
            (self._departures[step.key], step) for step in orders.progress if step.key in self._departures
        ]
        # A direct copy is so quick that hiding it would save less than the calls cost.
        if self._stepping and sender.uses_ucx:
            self._by_layer = [(each, step) for each, step in self._stepping if step.by_layer]

    def _end_offer(self, key: str, error: Exception | None) -> None:
        self._news.ended[key] += 1
        self._count_failure(key, error)

    def _end_arrival(self, arrival: Arrival, results: KVConnectorTransferResults) -> None:
        del self._arrivals[arrival.id]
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
