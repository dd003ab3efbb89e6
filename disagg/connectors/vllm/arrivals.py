"""The loads of one rank of a generation server."""

import time
from collections.abc import Callable
from dataclasses import asdict
from typing import Any

from disagg.connectors.notices import Notice, Outbox, Stage
from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.orders import Expect, Load, News, Orders
from transceiver import Incoming, Incompatible, Receiver, TransceiverError


class Arrival:
    def __init__(self, expect: Expect, receiver: Receiver, cache: Cache) -> None:
        self.id, self.request = expect.id, expect.request
        self.began: float | None = None
        self.sent = self.reported = Stage.EXPECTED
        """The last stages that have gone to the scheduler, by the short cut and with a step."""
        self.transfer: Incoming | None = None
        self._refusal: TransceiverError | None = None
        self._digest, self._cache = expect.digest, cache
        try:
            if isinstance(expect.source, str):
                raise Incompatible(expect.source)
            self.transfer = receiver.expect(*expect.source, cache.tiles(expect.tokens))
        except TransceiverError as error:
            self._refusal = error

    @property
    def done(self) -> bool:
        return not self.transfer or self.transfer.done

    @property
    def error(self) -> TransceiverError | None:
        """Once it is done: why the request may not go on from its blocks. Only rank 0 knows whose prompt they hold."""
        if not self.transfer:
            return self._refusal
        if not self.transfer.error and self._cache.shard.rank == 0 and self.transfer.note != self._digest:
            return Incompatible("its kv_transfer_params are for another prompt, image, adapter or cache_salt")
        return self.transfer.error

    @property
    def stage(self) -> Stage:
        if self.done:
            return Stage.ANSWERED if self.error else Stage.COMMITTED
        return Stage.ANSWERED if self.transfer and self.transfer.offered else Stage.EXPECTED

    @property
    def flows(self) -> list[dict[str, Any]]:
        """On rank 0, once committed."""
        return list(map(asdict, self.transfer.receipt.flows)) if self.transfer else []

    def notice(self, stage: Stage) -> Notice:
        return Notice(self.id, self._cache.shard.rank, stage, self.flows if stage is Stage.COMMITTED else [])

    def load(self, load: Load) -> None:
        self.began = time.monotonic()
        if self.transfer:
            self.transfer.receive(self._cache.tables(load.blocks), load.have // self._cache.tile)

    def cancel(self) -> None:
        if self.transfer:
            self.transfer.cancel()


class Arrivals:
    def __init__(self, join: Callable[[Callable[[], None]], Receiver], cache: Cache) -> None:
        """`join` makes the receiver, given what that is to call when a transfer has news."""
        self._cache = cache
        self._open: dict[str, Arrival] = {}
        self._outbox: Outbox | None = None
        self._receiver = join(self._notify)

    def expect(self, orders: Orders) -> None:
        for expect in orders.expects:
            self._outbox = self._outbox or Outbox(expect.inbox)
            self._open[expect.id] = Arrival(expect, self._receiver, self._cache)

    def load(self, orders: Orders) -> None:
        """vLLM has queued the clearing of new blocks by now, and the copies follow that."""
        for load in orders.loads:
            self._open[load.id].load(load)
        for id in self._open.keys() & orders.cancels:
            self._open[id].cancel()
            # One that is loading is still reported, once its copies have stopped.
            if self._open[id].began is None:
                del self._open[id]

    def take_ended(self, news: News) -> list[Arrival]:
        """It adds this step's notices to `news`."""
        # A transfer may end at any moment. Read in this order, an end never goes out ahead of its notice.
        ended = [each for each in self._open.values() if each.began is not None and each.done]
        for arrival in self._open.values():
            if (stage := arrival.stage) > arrival.reported:
                arrival.reported = stage
                news.notices.append(arrival.notice(stage))
        for arrival in ended:
            del self._open[arrival.id]
        news.expecting = bool(self._open)
        return ended

    def close(self) -> None:
        self._receiver.close()
        if self._outbox:
            self._outbox.close()

    def _notify(self) -> None:
        """The receiver calls this on any thread, but on one at a time."""
        for arrival in list(self._open.values()):
            if self._outbox and (stage := arrival.stage) > arrival.sent:
                arrival.sent = stage
                self._outbox.send(arrival.notice(stage))
