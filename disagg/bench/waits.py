"""The ways in which an engine waits for its incoming transfers, each as the benchmark imitates it."""

import sys
import threading
import time
import uuid
from collections.abc import Sequence
from dataclasses import asdict
from queue import SimpleQueue

from disagg.connectors.notices import Inbox, Notice, Outbox, Stage
from disagg.engine.rank import SWITCH_SECONDS
from transceiver import Incoming

_USUAL_SWITCH_SECONDS = sys.getswitchinterval()


class Block:
    """The thread that has called `receive` calls `wait`."""

    def watch(self, transfers: Sequence[Incoming]) -> None:
        """Called before the clock starts, with transfers that have been offered."""
        sys.setswitchinterval(_USUAL_SWITCH_SECONDS)

    def changed(self) -> None:
        """The receiver's `changed` callback."""

    def wait(self, transfers: Sequence[Incoming]) -> float:
        """Called after `receive`. It gives the time at which the engine knows that all the transfers have ended."""
        for transfer in transfers:
            transfer.wait()
        return time.monotonic()


class Worker(Block):
    """As in `engine/loop.py`: the step's thread goes to sleep, and `changed` wakes the scheduler's to read `done`."""

    def __init__(self) -> None:
        self._inbox: SimpleQueue[None] = SimpleQueue()
        self._ends: SimpleQueue[float] = SimpleQueue()
        self._watched: Sequence[Incoming] = ()
        threading.Thread(target=self._schedule, name="scheduler", daemon=True).start()

    def watch(self, transfers: Sequence[Incoming]) -> None:
        sys.setswitchinterval(SWITCH_SECONDS)
        self._watched = transfers

    def changed(self) -> None:
        self._inbox.put(None)

    def wait(self, transfers: Sequence[Incoming]) -> float:
        # A step that admits a request wakes the scheduler too.
        self._inbox.put(None)
        return self._ends.get()

    def _schedule(self) -> None:
        while True:
            self._inbox.get()
            while not self._inbox.empty():
                self._inbox.get()
            if self._watched and all(transfer.done for transfer in self._watched):
                self._watched = ()
                self._ends.put(time.monotonic())


class Connector(Block):
    """As in an idle vLLM server: `changed` reads `done` and sends a notice, and the scheduler sleeps on its socket."""

    def __init__(self, rank: int) -> None:
        self._rank = rank
        self._inbox = Inbox()
        self._outbox = Outbox(self._inbox.address)
        self._unreported: dict[str, Incoming] = {}

    def watch(self, transfers: Sequence[Incoming]) -> None:
        super().watch(transfers)
        self._unreported = {uuid.uuid4().hex: transfer for transfer in transfers}

    def changed(self) -> None:
        for load, transfer in list(self._unreported.items()):
            if transfer.done:
                del self._unreported[load]
                flows = [] if transfer.error else [asdict(flow) for flow in transfer.receipt.flows]
                self._outbox.send(Notice(load, self._rank, Stage.COMMITTED, flows))

    def wait(self, transfers: Sequence[Incoming]) -> float:
        heard = 0
        # A transfer that has failed early may have ended before it was watched.
        while heard < len(transfers) and not any(transfer.error for transfer in transfers):
            if self._inbox.wait(1):
                heard += len(self._inbox.read())
        return time.monotonic()


def start(name: str, rank: int) -> Block:
    if name == "connector":
        return Connector(rank)
    return Worker() if name == "worker" else Block()
