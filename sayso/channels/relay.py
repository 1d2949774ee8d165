"""For an SDK that runs each event in a task of its own."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NoReturn

from sayso.channels.port import ChannelError, Click, Incoming, Receiver


class Relay:
    """Hands a connection's events to the receiver in order, and its first failure to `listen`."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()
        self._lost_one = False
        self._last_turn = asyncio.Event()
        self._last_turn.set()

    async def message(self, translate: Callable[[], Awaitable[Incoming | None]]) -> None:
        """Translations may ask the platform, and so overlap; none overtakes an earlier one."""
        earlier, mine = self._last_turn, asyncio.Event()
        self._last_turn = mine
        try:
            incoming = await translate()
            await earlier.wait()
            if self._lost_one:  # Storing this one would move its chat's cursor past the gap.
                raise ChannelError("an earlier message was not stored")
            mine.set()  # The next in line wakes only once the call below has begun.
            if incoming is not None:
                await self.receiver.message(incoming)
        except Exception as error:
            self._lost_one = True
            self.fail(error)
            raise
        finally:
            mine.set()

    async def click(self, click: Click) -> str:
        try:
            return await self.receiver.click(click)
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: Exception) -> None:
        self._failures.put_nowait(error)

    async def run(self, connection: Callable[[], Awaitable[None]]) -> NoReturn:
        """Keep a connection until it ends or something fails, and raise the first reason."""

        async def hold() -> None:
            try:
                await connection()
                raise ChannelError("the connection was closed")
            except Exception as error:
                self.fail(error)

        holding = asyncio.create_task(hold(), name="connection")
        try:
            raise await self._failures.get()
        finally:
            holding.cancel()
            await asyncio.wait([holding])
