"""For an SDK that runs each event in a task of its own."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from sayso.channels.port import ChannelError, Click, Incoming, Receiver
from sayso.runtime.core.errors import StoreUnavailable


@dataclass(slots=True, eq=False)
class _Ticket:
    """A message's place in the order of arrival."""

    ready: bool = False  # Its translation has ended, well or badly.
    over: bool = False  # It waits no longer, and holds up nothing.
    called: asyncio.Event = field(default_factory=asyncio.Event)


class Relay:
    """Hands a connection's events to the receiver in order, and its first failure to `listen`."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()
        self._lost_one = False
        self._line: deque[_Ticket] = deque()
        self._waking: set[_Ticket] = set()  # Called, but not yet resumed by the event loop.

    async def message(self, translate: Callable[[], Awaitable[Incoming | None]]) -> None:
        """Translations may ask the platform, and so overlap; none overtakes an earlier one.

        One that returns None has nothing to pass on, or has told the receiver something else.
        """
        self._line.append(ticket := _Ticket())
        try:
            try:
                if (incoming := await self._translated(translate)) is None:
                    return
                await self._wait_for_turn(ticket)
            finally:
                ticket.ready = ticket.over = True
                self._waking.discard(ticket)
                self._call_ready()
            if self._lost_one:  # Storing this one would move its chat's cursor past the gap.
                raise ChannelError("an earlier message was not stored")
            await self.receiver.message(incoming)
        except Exception as error:
            self._lost_one = True
            self.fail(error)
            raise

    async def _translated(
        self, translate: Callable[[], Awaitable[Incoming | None]]
    ) -> Incoming | None:
        try:
            return await translate()
        except (ChannelError, StoreUnavailable):
            raise
        except Exception as error:  # The same event would fail again, so it is acknowledged.
            await self.receiver.unreadable(error)
            return None

    async def _wait_for_turn(self, ticket: _Ticket) -> None:
        if self._line[0] is ticket and not self._waking:
            return  # The usual case costs no pass of the event loop.
        ticket.ready = True
        # Not at once: it has to be waiting by then, or it would overtake those being woken.
        asyncio.get_running_loop().call_soon(self._call_ready)
        await ticket.called.wait()

    def _call_ready(self) -> None:
        """Wake every translated message at the head of the line. The loop runs them in order.

        If each woke the next, a burst would need one pass of the event loop for every message.
        A pass is slow while many runs are at work, so acknowledgements would come seconds late.
        """
        while self._line and self._line[0].ready:
            if not (ticket := self._line.popleft()).over:
                self._waking.add(ticket)
                ticket.called.set()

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
