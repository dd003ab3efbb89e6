"""The pipes to this process's ranks of one worker, on the event loop."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from disagg.engine import messages as m
from disagg.engine.launch import Launch, rank_name
from disagg.engine.roles import Role
from disagg.errors import DisaggError

Events = asyncio.Queue[m.Prefilled | m.Committed | m.Token | m.Ended]


class Ranks:
    def __init__(self, launch: Launch, role: Role) -> None:
        self.requests: dict[str, Events] = {}
        """Those that the ranks have not released yet."""
        self.gone = asyncio.Event()
        """Set once the ranks have stopped, or one has failed with `error`."""
        self.error: DisaggError | None = None
        self._children, self._loop = launch.children, asyncio.get_running_loop()
        self._names = [rank_name(role, shard.rank) for shard in launch.shards[role]]
        # A long prompt does not fit in a pipe, and a frozen rank must not freeze the loop.
        self._writer = ThreadPoolExecutor(1)
        self._inspection: asyncio.Future[m.Inspected] | None = None
        for name in self._names:
            self._loop.add_reader(self._children.pipes[name].end.fileno(), self._read, name)

    def send(self, command: m.Command) -> None:
        """If the rank is dead, its pipe's other direction says so."""
        self._writer.submit(self._children.pipes[self._names[0]].send, command)

    def submit(self, command: m.Prefill | m.Generate) -> Events:
        """The last event is always `Ended`."""
        self.send(command)
        return self.requests.setdefault(command.key, Events())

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

    def _read(self, name: str) -> None:
        try:
            event = self._children.receive_from(name)
        except DisaggError as error:
            self.error, event = error, m.Stopped()
        if isinstance(event, m.Stopped):
            for each in self._names:
                self._loop.remove_reader(self._children.pipes[each].end.fileno())
            self.end_all("worker_lost", str(self.error or "the worker has stopped"))
            self.gone.set()
        elif isinstance(event, m.Inspected) and self._inspection:
            self._inspection.set_result(event)
            self._inspection = None
        else:
            self._deliver(event)

    def _deliver(self, event: m.Prefilled | m.Committed | m.Token | m.Ended) -> None:
        if event.key in self.requests:
            self.requests[event.key].put_nowait(event)
            if isinstance(event, m.Ended):
                del self.requests[event.key]
