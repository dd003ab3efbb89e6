"""The pipes to this process's ranks of one worker, on the event loop."""

import asyncio
import os
from collections.abc import Callable

from disagg.engine import messages as m
from disagg.engine.launch import Launch, rank_name
from disagg.engine.roles import Role
from disagg.errors import DisaggError

Event = m.Prefilled | m.Committed | m.Token | m.Ended
Hear = Callable[[Event], None]


class Ranks:
    def __init__(self, launch: Launch, role: Role) -> None:
        self.requests: dict[str, Hear] = {}
        """Those that the ranks have not released yet."""
        self.gone = asyncio.Event()
        """Set once the ranks have stopped, or one has failed with `error`."""
        self.error: DisaggError | None = None
        self._children, self._loop = launch.children, asyncio.get_running_loop()
        self._names = [rank_name(role, shard.rank) for shard in launch.shards[role]]
        self._leader = self._children.pipes[self._names[0]]
        # A long prompt does not fit in a pipe, and a frozen rank must not freeze the loop.
        os.set_blocking(self._leader.end.fileno(), False)
        self._unsent = bytearray()
        self._inspection: asyncio.Future[m.Inspected] | None = None
        for name in self._names:
            self._loop.add_reader(self._children.pipes[name].end.fileno(), self._read, name)

    def send(self, command: m.Command) -> None:
        if not self._leader.end.closed:
            self._unsent += self._leader.pack(command)
            self._write()

    def submit(self, command: m.Prefill | m.Generate, hear: Hear) -> None:
        """`hear` gets each of the request's events, and the last is always `Ended`."""
        self.requests[command.key] = hear
        self.send(command)

    def abort(self, key: str) -> bool:
        if key in self.requests:
            self.send(m.Abort(key))
        return key in self.requests

    async def inspect(self) -> m.Inspected:
        if not self._inspection:
            self._inspection = self._loop.create_future()
            self.send(m.Inspect())
        return await asyncio.shield(self._inspection)

    def end_all(self, cause: str, error: str) -> None:
        for key in list(self.requests):
            self._deliver(m.Ended(key, error, 0, cause))

    def _write(self) -> None:
        pipe = self._leader.end.fileno()
        try:
            del self._unsent[: os.write(pipe, self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # The rank is dead, and its pipe's other direction says so.
            self._unsent.clear()
        if self._unsent:
            self._loop.add_writer(pipe, self._write)
        else:
            self._loop.remove_writer(pipe)

    def _read(self, name: str) -> None:
        try:
            for event in self._children.receive_ready(name):
                if isinstance(event, m.Stopped):
                    self._stopped()
                elif isinstance(event, m.Inspected):
                    self._inspected(event)
                else:
                    self._deliver(event)
        except DisaggError as error:
            self.error = error
            self._stopped()

    def _stopped(self) -> None:
        for name in self._names:
            self._loop.remove_reader(self._children.pipes[name].end.fileno())
        self.end_all("worker_lost", str(self.error or "the worker has stopped"))
        self.gone.set()

    def _inspected(self, event: m.Inspected) -> None:
        if self._inspection:
            self._inspection.set_result(event)
            self._inspection = None

    def _deliver(self, event: Event) -> None:
        if hear := self.requests.get(event.key):
            if isinstance(event, m.Ended):
                del self.requests[event.key]
            hear(event)
