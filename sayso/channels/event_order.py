"""Restores the order of events for an SDK that handles each event in a separate task."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import NoReturn

from sayso.channels.port import ChannelError, Click, FilledForm, FormResult, Incoming, Receiver
from sayso.runtime.core.errors import StoreUnavailable


@dataclass(slots=True, eq=False)
class _Ticket:
    """A message's place in the order of arrival."""

    translated: bool = False  # Its translation has succeeded or failed.
    done: bool = False  # It no longer waits, and holds up no other message.
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class EventRelay:
    """Passes a connection's events to the receiver in order, and raises its first failure."""

    def __init__(self, receiver: Receiver) -> None:
        self.receiver = receiver
        self._failures: asyncio.Queue[Exception] = asyncio.Queue()
        self._lost_message = False
        self._queue: deque[_Ticket] = deque()
        self._waking: set[_Ticket] = set()  # Woken, but not yet resumed by the event loop.

    async def message(self, translate: Callable[[], Awaitable[Incoming | None]]) -> None:
        """Translate an event, and pass the message on after all messages that arrived earlier.

        Translations may call the platform, so they run concurrently. `translate` returns None if it
        has nothing to pass on, or if it has called the receiver itself.
        """
        self._queue.append(ticket := _Ticket())
        try:
            try:
                if (incoming := await self._translate(translate)) is None:
                    return
                await self._wait_for_turn(ticket)
            finally:
                ticket.translated = ticket.done = True
                self._waking.discard(ticket)
                self._wake_translated()
            # Storing this message would move its chat's cursor past the lost one.
            if self._lost_message:
                raise ChannelError("an earlier message was not stored")
            await self.receiver.message(incoming)
        except Exception as error:
            self._lost_message = True
            self.fail(error)
            raise

    async def _translate(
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
        if self._queue[0] is ticket and not self._waking:
            return  # The usual case costs no pass of the event loop.
        ticket.translated = True
        # Wake this message only once it is waiting, or it would overtake the messages being woken.
        asyncio.get_running_loop().call_soon(self._wake_translated)
        await ticket.wake.wait()

    def _wake_translated(self) -> None:
        """Wake every translated message at the head of the queue. They then run in order.

        If each message woke the next, a burst would need one pass of the event loop for every
        message. A pass is slow while many runs are active, so acknowledgements would be seconds
        late.
        """
        while self._queue and self._queue[0].translated:
            if not (ticket := self._queue.popleft()).done:
                self._waking.add(ticket)
                ticket.wake.set()

    async def click(self, click: Click) -> str:
        try:
            return await self.receiver.click(click)
        except Exception as error:
            self.fail(error)
            raise

    async def submit(self, form: FilledForm) -> FormResult:
        try:
            return await self.receiver.submit(form)
        except Exception as error:
            self.fail(error)
            raise

    def fail(self, error: Exception) -> None:
        """End the connection, and make `run` raise this error."""
        self._failures.put_nowait(error)

    async def run(self, connection: Callable[[], Awaitable[None]]) -> NoReturn:
        """Run a connection until it ends or something fails, and raise the first error."""

        async def keep_connection() -> None:
            try:
                await connection()
                raise ChannelError("the connection was closed")
            except Exception as error:
                self.fail(error)

        task = asyncio.create_task(keep_connection(), name="connection")
        try:
            raise await self._failures.get()
        finally:
            task.cancel()
            await asyncio.wait([task])
