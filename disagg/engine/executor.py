"""What every rank does with a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from disagg.engine import messages as m
from disagg.engine.runner import Runner
from disagg.pool.batch import Row
from disagg.pool.store import Store
from transceiver.incoming import Incoming
from transceiver.outgoing import Outgoing
from transceiver.placement import Tables
from transceiver.receiver import Receiver
from transceiver.sender import Sender

T = TypeVar("T", Outgoing, Incoming)


class Executor(ABC, Generic[T]):
    def __init__(self, runner: Runner, store: Store) -> None:
        self._runner, self._store = runner, store
        self._groups = store.pool.paging.shard.spec.groups
        self.transfers: dict[str, T] = {}

    def execute(self, step: m.Step) -> m.Samples:
        for key in step.release:
            # Transfers close before any order frees their pages, so that nothing reads or writes those.
            if transfer := self.transfers.pop(key, None):
                transfer.close()
        self._prepare(step)
        for order in step.orders[self._store.pool.paging.shard.replica] if step.orders else ():
            self._store.apply(order)
        for key in step.release:
            self._store.forget(key)
        for admit in step.admit:
            self._admit(admit, self._store.tables(admit.key))
        if not step.rows:
            return []
        self._store.mover.wait()
        return self._run(step)

    def _prefill(self, step: m.Step, layer_done: Callable[[int], None] = lambda _: None) -> m.Samples:
        (row,) = step.rows
        tables = self._store.tables(row.key)
        cuts: list[int] = [snapshot.tokens - row.start for snapshot in step.snapshots]
        saves: list[Tables] = [self._snapshot_tables(snapshot) for snapshot in step.snapshots if tables]
        planned = Row(row.ids, row.start, tables, [*saves, tables])
        return self._runner.prefill(planned, [*cuts, len(row.ids)], row.sampling if step.sample else None, layer_done)

    def _snapshot_tables(self, snapshot: m.Snapshot) -> Tables:
        numbers = iter(snapshot.states)
        return tuple(
            np.empty(0, np.int32) if group.per_token else self._store.pages(g, next(numbers))
            for g, group in enumerate(self._groups)
        )

    @abstractmethod
    def _prepare(self, step: m.Step) -> None: ...

    @abstractmethod
    def _admit(self, admit: m.Admit, tables: Tables) -> None: ...

    @abstractmethod
    def _run(self, step: m.Step) -> m.Samples: ...


class ContextExecutor(Executor[Outgoing]):
    def __init__(self, runner: Runner, store: Store, sender: Sender, overlap: bool) -> None:
        super().__init__(runner, store)
        self._sender, self._overlap = sender, overlap
        self._cached_layers = {layer for group in self._groups for layer in group.layers}

    def _prepare(self, step: m.Step) -> None:
        for token in step.seal:
            self.transfers[token.key].seal(m.CODEC.encode(token))

    def _admit(self, admit: m.Admit, tables: Tables) -> None:
        self.transfers[admit.key] = self._sender.offer(admit.key, admit.prompt_tokens, tables, admit.replica)

    def _run(self, step: m.Step) -> m.Samples:
        """Earlier KV leaves as a chunk starts. State is final only in the last chunk, when all leaves by layer."""
        (row,) = step.rows
        offer = self.transfers[row.key]
        offer.advance(tokens=row.start if self._overlap else 0)

        def layer_done(layer: int) -> None:
            if self._overlap and step.sample and layer in self._cached_layers:
                offer.advance(layers=layer + 1)

        return self._prefill(step, layer_done)


class GenerationExecutor(Executor[Incoming]):
    """`scratch[position in the batch][position in the row]` takes the states while drafts are verified."""

    def __init__(
        self,
        runner: Runner,
        store: Store,
        receiver: Receiver,
        scratch: list[list[Tables]],
        connected: Callable[[], None],
    ) -> None:
        super().__init__(runner, store)
        self._receiver, self._scratch, self._connected = receiver, scratch, connected

    def _prepare(self, step: m.Step) -> None:
        moves = [
            (pages, self._store.tables(accept.key)[g][: len(pages)])
            for accept in step.accept
            if self._store.tables(accept.key)
            for g, pages in enumerate(self._scratch[accept.row][accept.position])
        ]
        if moves:
            self._store.copy(*(np.concatenate(side) for side in zip(*moves, strict=True)))
        for connect in step.connect:
            self._receiver.connect(connect.sender)
            self._connected()
        for request in step.expect:
            self.transfers[request.key] = self._receiver.expect(request.sender, request.key, request.prompt_tokens)

    def _admit(self, admit: m.Admit, tables: Tables) -> None:
        if transfer := self.transfers.get(admit.key):
            # These pages may have just been evicted, with their old bytes still on the way to the host.
            self._store.mover.wait()
            transfer.receive(tables, admit.have, admit.replica)

    def _run(self, step: m.Step) -> m.Samples:
        if step.prefill:
            return self._prefill(step)
        length, rows = len(step.rows[0].ids), []
        for index, row in enumerate(step.rows):
            tables = self._store.tables(row.key)
            rows.append(Row(row.ids, row.start, tables, self._scratch[index][:length] if length > 1 else [tables]))
        return self._runner.decode(rows, [row.sampling for row in step.rows])
