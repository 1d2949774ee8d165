"""Fetch what was said while we were away, on platforms that do not keep it for us.

Live messages are stored at once meanwhile, but their chat's turns wait until its past is read,
and they do not move its cursor: a crash in between must not make us skip that past.
"""

import asyncio
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from itertools import chain

from sayso.channels.port import Channel, ChannelError, Incoming, RateLimited, Undeliverable
from sayso.runtime import clock
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Below
from sayso.runtime.records import Place
from sayso.runtime.tasks import end
from sayso.runtime.values import DEFAULT_TENANT, Address
from sayso.runtime.words import tr
from sayso.runtime.work import Work

log = logging.getLogger(__name__)

THREAD_SECONDS = 30 * 86_400  # Threads idle for longer are not read again: each costs a request.
AT_ONCE = 4  # Discord allows 50 requests a second in all, and answers need their share.
RETRY_WAITS = (0.5, 2, 5, 15)
UNREAD = "I was offline, and could not read back. If you wrote to me meanwhile, send it again."

Receive = Callable[[Incoming, Place], Awaitable[None]]  # With the place that is being read.


def posted_in(incoming: Incoming) -> Address:
    return replace(incoming.address, thread=None) if incoming.opens_thread else incoming.address


class CatchUp:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        self._unread: dict[str, Place] = {}  # Most recently active first.
        self._waiting: dict[str, list[Callable[[], None]]] = {}
        self._quiet_until = 0.0

    async def arm(self) -> None:
        """Read the cursors, before a new connection's events can move them."""
        if not self._channel.abilities.catches_up:
            return
        name, recent = self._channel.name, clock.now() - THREAD_SECONDS
        places = await self._engine.read(
            lambda tx: tx.places.find(channel=name, order="-cursor_at")
        )
        self._unread = {p.key: p for p in places if not p.address.thread or p.cursor_at > recent}
        for key in self._waiting.keys() - self._unread.keys():
            self._wake(key)

    def behind(self, address: Address, sent_at: float) -> bool:
        place = self._unread.get(address.key)
        return place is not None and (sent_at > place.cursor_at or bool(self._chat_before(place)))

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        if address.key in self._unread:
            self._waiting.setdefault(address.key, []).append(callback)
        else:
            callback()

    def note(self, work: Work, incoming: Incoming, *, ours: bool, source: Place | None) -> None:
        """Move the cursors past a message, which is live unless it was read back from `source`.

        One that is `ours` makes its chat and thread known.
        """
        if not (self._channel.abilities.catches_up and incoming.in_history):
            return
        for address in {posted_in(incoming), incoming.address}:
            place = work.tx.places.get(key=address.key)
            own = incoming.opens_thread and address.thread is not None
            if place and own and ours and source:
                # A live message made the thread known, and its cursor may be past what is unread.
                work.tx.places.delete(key=place.key)
                place = None
            if place is None and ours:
                place = Place(
                    key=address.key,
                    tenant=DEFAULT_TENANT,
                    channel=address.channel,
                    address=address,
                    cursor=incoming.id,
                    cursor_at=incoming.sent_at,
                    own=own,
                )
                work.tx.places.add(place)
                if source or self._chat_before(place):  # More may have been said in this thread.
                    # At once, or a live message that shares this commit would move the cursor.
                    self._unread[place.key] = place
            elif place and self._unread.get(place.key, source) is source:  # Or it would skip some.
                earlier = {"key": place.key, "cursor_at": Below(incoming.sent_at)}
                work.tx.places.update(earlier, cursor=incoming.id, cursor_at=incoming.sent_at)

    async def run(self, receive: Receive) -> None:
        reads: dict[str, asyncio.Task[Place]] = {}
        try:
            while self._unread:
                # Chats in which someone is waiting go first.
                for key in chain(self._waiting, self._unread):
                    if len(reads) == AT_ONCE:
                        break
                    place = self._chat_before(self._unread[key]) or self._unread[key]
                    if place.key not in reads:
                        reads[place.key] = asyncio.create_task(self._read(place, receive))
                await asyncio.wait(reads.values(), return_when=asyncio.FIRST_COMPLETED)
                for key in [key for key, read in reads.items() if read.done()]:
                    if reads.pop(key).result() is self._unread[key]:  # Not wound back meanwhile.
                        del self._unread[key]
                        self._wake(key)
        finally:
            await end(reads.values())

    def _chat_before(self, place: Place) -> Place | None:
        """The unread chat that may hold a thread's opening, which says where to read it from."""
        if place.own or not place.address.thread:
            return None
        return self._unread.get(replace(place.address, thread=None).key)

    async def _read(self, place: Place, receive: Receive) -> Place:
        cursor, waits = place.cursor, list(RETRY_WAITS)
        while True:
            try:
                await self._sit_out_limits()
                async for incoming in self._channel.history(place.address, cursor):
                    await receive(replace(incoming, backlog=True), place)
                    cursor = incoming.id
                    await self._sit_out_limits()  # The next may be on another page.
                return place
            except RateLimited as limit:
                self._quiet_until = max(self._quiet_until, time.monotonic() + limit.wait)
            except ChannelError as error:
                if waits and not isinstance(error, Undeliverable):
                    await asyncio.sleep(waits.pop(0))
                    continue
                log.warning(
                    "What was said in %s while we were away is unread: %s", place.key, error
                )
                if not isinstance(error, Undeliverable):
                    await self._engine.write(lambda work: work.post(place.address, tr(UNREAD)))
                return place

    async def _sit_out_limits(self) -> None:
        """A wait that one read was told holds for all, and may grow meanwhile."""
        until = time.monotonic()
        while until < self._quiet_until:
            until = self._quiet_until
            await asyncio.sleep(until - time.monotonic())

    def _wake(self, key: str) -> None:
        for callback in self._waiting.pop(key, ()):
            callback()
