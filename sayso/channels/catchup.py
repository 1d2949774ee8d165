"""Fetch what was said while we were away, on platforms that do not keep it for us.

Live messages are stored at once meanwhile, but their chat's turns wait until its past is read,
and they do not move its cursor: a crash in between must not make us skip that past.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from sayso.channels.port import Channel, ChannelError, Incoming, RateLimited, Undeliverable
from sayso.runtime import clock
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Below
from sayso.runtime.records import Place
from sayso.runtime.values import DEFAULT_TENANT, Address
from sayso.runtime.words import tr
from sayso.runtime.work import Work

log = logging.getLogger(__name__)

THREAD_SECONDS = 30 * 86_400  # Threads idle for longer are not read again: each costs a request.
RETRY_WAITS = (0.5, 2, 5, 15)
UNREAD = "I was offline, and could not read back. If you wrote to me meanwhile, send it again."


def posted_in(incoming: Incoming) -> Address:
    return replace(incoming.address, thread=None) if incoming.opens_thread else incoming.address


class CatchUp:
    def __init__(self, engine: Engine, channel: Channel) -> None:
        self._engine, self._channel = engine, channel
        self._unread: dict[str, Place] = {}  # Most recently active first.
        self._waiting: dict[str, list[Callable[[], None]]] = {}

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
        return place is not None and sent_at > place.cursor_at

    def when_caught_up(self, address: Address, callback: Callable[[], None]) -> None:
        if address.key in self._unread:
            self._waiting.setdefault(address.key, []).append(callback)
        else:
            callback()

    def note(self, work: Work, incoming: Incoming, *, ours: bool, fetched: bool) -> None:
        """Move the cursors past a message. One that is `ours` makes its chat and thread known."""
        if not (self._channel.abilities.catches_up and incoming.in_history):
            return
        for address in {posted_in(incoming), incoming.address}:
            place = work.tx.places.get(key=address.key)
            if place is None and ours:
                place = Place(
                    key=address.key,
                    tenant=DEFAULT_TENANT,
                    channel=address.channel,
                    address=address,
                    cursor=incoming.id,
                    cursor_at=incoming.sent_at,
                    own=incoming.opens_thread and address.thread is not None,
                )
                work.tx.places.add(place)
                if fetched:  # More may have been said in the thread that it opened.
                    work.tx.after_commit(partial(self._unread.setdefault, place.key, place))
            elif place and (fetched or place.key not in self._unread):
                earlier = {"key": place.key, "cursor_at": Below(incoming.sent_at)}
                work.tx.places.update(earlier, cursor=incoming.id, cursor_at=incoming.sent_at)

    async def run(self, receive: Callable[[Incoming], Awaitable[None]]) -> None:
        while self._unread:
            # Chats in which someone is waiting go first.
            key = next(iter(self._waiting), None) or next(iter(self._unread))
            await self._read(self._unread[key], receive)
            del self._unread[key]
            self._wake(key)

    async def _read(self, place: Place, receive: Callable[[Incoming], Awaitable[None]]) -> None:
        cursor, waits = place.cursor, list(RETRY_WAITS)
        while True:
            try:
                async for incoming in self._channel.history(place.address, cursor):
                    await receive(replace(incoming, backlog=True))
                    cursor = incoming.id
                return
            except RateLimited as limit:
                await asyncio.sleep(limit.wait)
            except ChannelError as error:
                if waits and not isinstance(error, Undeliverable):
                    await asyncio.sleep(waits.pop(0))
                    continue
                log.warning(
                    "What was said in %s while we were away is unread: %s", place.key, error
                )
                if not isinstance(error, Undeliverable):
                    await self._engine.write(lambda work: work.post(place.address, tr(UNREAD)))
                return

    def _wake(self, key: str) -> None:
        for callback in self._waiting.pop(key, ()):
            callback()
