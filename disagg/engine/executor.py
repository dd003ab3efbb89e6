"""What every rank does with a step."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

from disagg.engine import messages as m
from disagg.engine.runner import Outcome, Runner
from disagg.pool.index import Row, Save
from disagg.pool.store import Store
from transceiver import Incoming, Outgoing, Receiver, Sender, Tables

T = TypeVar("T", Outgoing, Incoming)


class Executor(ABC, Generic[T]):
    def __init__(self, runner: Runner, store: Store) -> None:
        self._runner, self._store = runner, store
        self._shard = store.pool.paging.shard
        self.transfers: dict[str, T] = {}

    def execute(self, step: m.Step) -> Outcome | None:
        """A step without rows has no outcome."""
        for key in (*step.committed, *step.release):
            # Transfers close before any order frees their pages, so that nothing reads or writes those.
            if transfer := self.transfers.pop(key, None):
                transfer.close()
        self._prepare(step)
        for order in step.orders[self._shard.replica] if step.orders else ():
            self._store.apply(order)
        for key in step.release:
            self._store.forget(key)
        for admit in step.admit:
            self._admit(admit, self._store.tables(admit.key))
        if not step.rows:
            return None
        self._store.mover.wait()
        return self._run(step)

    def _launch(self, step: m.Step, layer_done: Callable[[int], None] = lambda _: None) -> Outcome:
        rows = []
        for row in step.rows:
            tables = self._store.tables(row.key)
            rows.append(Row(row.ids, row.start, tables, self._saves(row, tables), row.prompt, row.samples))
        return self._runner.run(rows, [row.sampling for row in step.rows], layer_done)

    def _saves(self, row: m.Row, tables: Tables) -> list[Save]:
        snapshots: list[Save] = [
            Save(each.tokens - row.start, self._snapshot_tables(each) if tables else ()) for each in row.snapshots
        ]
        return [*snapshots, Save(len(row.ids), tables)]

    def _snapshot_tables(self, snapshot: m.Snapshot) -> Tables:
        numbers = iter(snapshot.states)
        return tuple(
            np.empty(0, np.int32) if group.per_token else self._store.pages(g, next(numbers))
            for g, group in enumerate(self._shard.spec.groups)
        )

    def _prepare(self, step: m.Step) -> None:
        """What comes before the step's orders."""

    @abstractmethod
    def _admit(self, admit: m.Admit, tables: Tables) -> None: ...

    @abstractmethod
    def _run(self, step: m.Step) -> Outcome: ...


class ContextExecutor(Executor[Outgoing]):
    def __init__(self, runner: Runner, store: Store, sender: Sender, overlap: bool) -> None:
        super().__init__(runner, store)
        self._sender, self._overlap = sender, overlap

    def _admit(self, admit: m.Admit, tables: Tables) -> None:
        offer = self.transfers[admit.key] = self._sender.offer(admit.key, admit.prompt_tokens, tables, admit.replica)
        if self._overlap and admit.have:
            # The hit may be on its way back from the host.
            self._store.mover.wait()
            offer.advance(tokens=admit.have)

    def _run(self, step: m.Step) -> Outcome:
        """A chunk's KV leaves after it. State is final only in a prompt's last chunk, when all may leave by layer.

        That costs messages for each layer, so only the longest prompt that ends in the step does so.
        """
        longest = max((row for row in step.rows if row.samples), key=lambda row: len(row.ids), default=None)

        def layer_done(layer: int) -> None:
            if self._overlap and longest:
                self.transfers[longest.key].advance(layers=layer + 1)

        outcome = self._launch(step, layer_done)
        for row in step.rows:
            offer, stop = self.transfers[row.key], row.start + len(row.ids)
            if row.samples and self._shard.rank:
                offer.seal()  # Rank 0's scheduler seals its offer with the first token, once it has that.
            elif self._overlap:
                offer.advance(stop, self._shard.layers.stop if row.samples else 0)
            else:
                offer.advance()  # This shows progress.
        return outcome


class GenerationExecutor(Executor[Incoming]):
    """`scratch[a row's number for it][position in the row]` takes the states while drafts are verified."""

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
            for g, pages in enumerate(self._scratch[accept.scratch][accept.position])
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

    def _saves(self, row: m.Row, tables: Tables) -> list[Save]:
        if row.scratch is None:
            return super()._saves(row, tables)
        return [Save(place + 1, self._scratch[row.scratch][place]) for place in range(len(row.ids))]

    def _run(self, step: m.Step) -> Outcome:
        return self._launch(step)
