"""The connector's half in each of vLLM's ranks: a sender, a receiver or both, and the transfers that they have open."""

import threading
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

from vllm.distributed import get_pp_group, get_tp_group
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger

from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.orders import Expect, Load, News, Orders, Progress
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
    SetupError,
    TransceiverError,
    TransferError,
)

_log = init_logger("vllm.disagg")
_IDLE_SECONDS = 0.002
"""An idle engine asks for news only every millisecond or so. A short wait gives it a commit at once."""


@dataclass
class _Arrival:
    digest: bytes
    transfer: Incoming | None
    error: TransceiverError | None = None
    """The connector's own reason to refuse it."""
    answered: bool = False
    began: float | None = None

    @property
    def done(self) -> bool:
        return not self.transfer or self.transfer.done


class Rank:
    def __init__(self, cache: Cache, settings: Settings, sends: bool, receives: bool) -> None:
        self.cache, self._leads = cache, cache.shard.rank == 0
        self._lost: list[TransferError] = []
        self._changed, self._idle, self._told = threading.Event(), False, False
        memory, settings = cache.register(), replace(settings, changed=self._changed.set, broken=self._lost.append)

        def join(kind: Any) -> Any:
            leader = kind(memory, settings) if self._leads else None
            address = get_tp_group().broadcast_object(get_pp_group().broadcast_object(leader and leader.address))
            end = leader or kind(memory, settings, address)
            end.warm()
            return end

        self._sender: Sender | None = join(Sender) if sends else None
        self._receiver: Receiver | None = join(Receiver) if receives else None
        self._offers: dict[str, Outgoing] = {}
        self._arrivals: dict[str, _Arrival] = {}
        self._progress: Sequence[Progress] = ()
        self._news, self._stats = News(), Stats()

    def before_forward(self, orders: Orders) -> None:
        """The two servers find each other while the model runs."""
        if self._sender:
            self._offer(self._sender, orders)
        for expect in orders.expects:
            self._cancel(expect.request)  # The stand-ins for rejected requests have the ids that clients chose.
            self._arrivals[expect.request] = self._expect(expect)
        self._progress, self._idle = orders.progress, orders.idle

    def load(self, orders: Orders) -> None:
        """vLLM has queued the clearing of new blocks by now, and the copies follow that."""
        for load in orders.loads:
            self._load(self._arrivals[load.request], load)
        for request in orders.cancels:
            self._cancel(request)

    def after_forward(self) -> None:
        """On a GPU the step is only queued, and each offer follows the stream."""
        steps, self._progress = self._progress, ()
        for key, blocks, tokens, digest in steps:
            if offer := self._offers.get(key):
                offer.extend(self.cache.tables(blocks))
                if digest:
                    offer.seal(digest)
                else:
                    offer.advance(tokens // self.cache.tile)

    def results(self) -> KVConnectorTransferResults:
        """vLLM goes on with a request once every rank has named it here."""
        if self._lost:
            raise self._lost[0]  # It could never transfer again, so the server must not look well.
        for key in [key for key, offer in self._offers.items() if offer.done]:
            self._end_offer(key, self._offers.pop(key).error)
        # The scheduler reads a step's results only after the next step, which therefore must not wait.
        if self._idle and not self._told:
            self._await_a_load()
        results = KVConnectorTransferResults()
        for request, arrival in list(self._arrivals.items()):
            transfer = arrival.transfer
            if self._leads and not arrival.answered and (not transfer or transfer.offered or transfer.done):
                arrival.answered = True
                self._news.answered.append(request)
            if arrival.began is not None and arrival.done:
                results.finished_recving.add(request)
                if not self._end_arrival(request, self._arrivals.pop(request)):
                    results.failed_recving.add(request)
        self._told = bool(results.finished_recving or self._news.answered)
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

    def _await_a_load(self) -> None:
        loads = [arrival for arrival in self._arrivals.values() if arrival.began is not None]
        deadline = time.monotonic() + _IDLE_SECONDS
        while loads and not any(each.done for each in loads) and self._changed.wait(deadline - time.monotonic()):
            self._changed.clear()

    def _offer(self, sender: Sender, orders: Orders) -> None:
        if orders.tell_address and self._leads:
            self._news.address = sender.address
        for key, tokens in orders.offers:
            try:
                self._offers[key] = sender.offer(key, self.cache.tiles(tokens))
            except SetupError as error:  # The key comes from a caller.
                self._end_offer(key, error)
        for key in self._offers.keys() & orders.withdrawals:
            self._offers[key].cancel()

    def _end_offer(self, key: str, error: Exception | None) -> None:
        self._news.ended[key] += 1
        self._count_failure(key, error)

    def _expect(self, expect: Expect) -> _Arrival:
        assert self._receiver
        if isinstance(expect.source, str):
            return _Arrival(expect.digest, None, Incompatible(expect.source))
        try:
            return _Arrival(expect.digest, self._receiver.expect(*expect.source, self.cache.tiles(expect.tokens)))
        except TransceiverError as error:
            return _Arrival(expect.digest, None, error)

    def _load(self, arrival: _Arrival, load: Load) -> None:
        arrival.began = time.monotonic()
        if arrival.transfer:
            arrival.transfer.receive(self.cache.tables(load.blocks), load.have // self.cache.tile)

    def _cancel(self, request: str) -> None:
        """One that is loading is still reported, once its copies have stopped."""
        arrival = self._arrivals.get(request)
        if arrival and arrival.transfer:
            arrival.transfer.cancel()
        if arrival and arrival.began is None:
            del self._arrivals[request]

    def _end_arrival(self, request: str, arrival: _Arrival) -> bool:
        """Says whether the request may go on from its blocks."""
        transfer = arrival.transfer
        error = transfer.error if transfer else arrival.error
        if transfer and not error and self._leads:
            if transfer.note == arrival.digest:
                flows = self._news.flows[request] = list(map(asdict, transfer.receipt.flows))
                seconds = transfer.ended_at - (arrival.began or 0), transfer.receipt.seconds
                self._stats.data["transfers"].append((*seconds, flows))
            else:
                error = Incompatible("its kv_transfer_params are for another prompt, image, adapter or cache_salt")
        self._count_failure(request, error)
        return not error

    def _count_failure(self, name: str, error: Exception | None) -> None:
        if error and self._leads:
            self._stats.data["failures"].append(cause_of(error))
            if not isinstance(error, Cancelled):
                _log.warning("The cache of %r was not transferred: %r", name, str(error))
