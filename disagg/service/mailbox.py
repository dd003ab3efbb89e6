"""A queue whose reader catches up in one go."""

import asyncio
from typing import Generic, TypeVar

Item = TypeVar("Item")


class Mailbox(Generic[Item]):
    """It has one reader, who takes all that is waiting."""

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._items: list[Item] = []
        self._closed = False
        self._reader: asyncio.Future[None] | None = None

    def put(self, item: Item) -> None:
        """Once the mailbox is closed, this does nothing."""
        if not self._closed:
            self._items.append(item)
            self._wake()

    def close(self) -> None:
        self._closed = True
        self._wake()

    async def take(self) -> list[Item]:
        """Waits for at least one item. It gives none only when the mailbox is closed and empty."""
        if not self._items and not self._closed:
            self._reader = self._loop.create_future()
            await self._reader
        items, self._items = self._items, []
        return items

    def _wake(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)
