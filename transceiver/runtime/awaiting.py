"""Transfers in asyncio. An `await` ends only when its transfer has, even if the task is cancelled."""

import asyncio
import types
from abc import ABC, abstractmethod
from collections.abc import Generator
from concurrent.futures import Future
from typing import Any, Self
from weakref import WeakKeyDictionary

Steps = Generator[Any, None, None]


class Awaitable(ABC):
    _tasks: WeakKeyDictionary[asyncio.Task[Any], Steps] | None = None

    @abstractmethod
    def wait(self) -> None: ...

    @abstractmethod
    def cancel(self) -> None: ...

    @abstractmethod
    def _ending(self) -> Future[None]:
        """A new future that is set when the transfer has ended."""

    def __await__(self) -> Steps:
        """As `wait`. If the task is cancelled, so is the transfer, and the task goes on once the blocks are free."""
        yield from self._outlast(None)
        self.wait()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.cancel()
        await self._outlast(None)

    # A task that is cancelled before its first step, as by `wait_for` with no time left, would never call `__await__`.
    # With these two methods asyncio takes a transfer for a coroutine, and throws that cancellation into it.

    def send(self, value: None) -> Any:
        return self._steps(None).send(value)

    def throw(self, error: BaseException) -> Any:
        if self._tasks and asyncio.current_task() in self._tasks:
            return self._steps(None).throw(error)
        return self._steps(error).send(None)

    def _steps(self, interruption: BaseException | None) -> Steps:
        """The steps of the running task's own wait, since several tasks may await one transfer."""
        task = asyncio.current_task()
        assert task
        self._tasks = self._tasks or WeakKeyDictionary()
        if task not in self._tasks:
            self._tasks[task] = self._outlast(interruption) if interruption else self.__await__()
        return self._tasks[task]

    @types.coroutine
    def _outlast(self, interruption: BaseException | None) -> Steps:
        """Wait for the end however often the task is cancelled, and only then let the cancellation through."""
        while True:
            if interruption:
                self.cancel()
            try:
                yield from asyncio.wrap_future(self._ending())
                break
            except asyncio.CancelledError as error:
                interruption = error
        if interruption:
            raise interruption
