"""One request's load, on one rank of a generation server."""

import time
from dataclasses import asdict
from typing import Any

from disagg.connectors.vllm.memory import Cache
from disagg.connectors.vllm.notices import Notice, Stage
from disagg.connectors.vllm.orders import Expect, Load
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
