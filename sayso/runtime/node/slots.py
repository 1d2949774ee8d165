"""Limits how many of something run at once on this node. The others wait in order of arrival."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable

from sayso.runtime.node.dispatcher import Dispatcher


class Slots:
    """Unlike a semaphore, it reads the limit at each change, since the limit may be reloaded."""

    def __init__(self, dispatcher: Dispatcher) -> None:
        self._dispatcher = dispatcher
        self._queue: list[object] = []  # The holders, and then those who wait.
        self._changed = asyncio.Event()

    def is_full(self, limit: int) -> bool:
        return len(self._queue) >= limit

    @contextlib.asynccontextmanager
    async def hold(self, limit: Callable[[], int]) -> AsyncIterator[None]:
        """Only a worker may call this. While it waits, another session can have a worker."""
        self._queue.append(ticket := object())
        try:
            while self._queue.index(ticket) >= limit():
                with self._dispatcher.idling():
                    await self._changed.wait()
            yield
        finally:
            self._queue.remove(ticket)
            self.wake()

    def wake(self) -> None:
        """Have those who wait check the limit again."""
        self._changed.set()
        self._changed = asyncio.Event()
