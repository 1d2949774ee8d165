"""Limits how many of something run at once on this node. The others wait in order of arrival."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable


class Slots:
    """Unlike a semaphore, it reads the limit at each change, since the limit may be reloaded."""

    def __init__(self) -> None:
        self._queue: list[object] = []  # The holders, and then those who wait.
        self._changed = asyncio.Event()

    def is_full(self, limit: int) -> bool:
        return len(self._queue) >= limit

    @contextlib.asynccontextmanager
    async def hold(self, limit: Callable[[], int]) -> AsyncIterator[None]:
        self._queue.append(ticket := object())
        try:
            while self._queue.index(ticket) >= limit():
                await self._changed.wait()
            yield
        finally:
            self._queue.remove(ticket)
            self._changed.set()
            self._changed = asyncio.Event()
