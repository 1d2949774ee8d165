"""Finds missed messages in chats and threads that have no cursor, or only an old one.

Each channel stores one time, `received_until`, up to which it has received every message. That
time starts at the first connection, so no older message is ever answered.
"""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels.inbound.pacer import Pacer
from sayso.channels.port import Channel, Undeliverable
from sayso.runtime.chats import cursors, members
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import ChatCursor
from sayso.runtime.core.values import Address
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx

log = logging.getLogger(__name__)

CLOCK_SKEW = 60  # How far our clock may be ahead of the platform's.
# Reading starts this long before an outage, to see edits of the messages sent just before it.
LOOK_BACK = 900
WATCH_SECONDS = 300  # The time between updates of `received_until`. A dead connection shows sooner.


class ChatDiscovery:
    def __init__(self, engine: Engine, channel: Channel, pacer: Pacer) -> None:
        self.received_until: float | None = None  # It is None until the first connection.
        self._engine, self._channel, self._pacer = engine, channel, pacer
        # The chats that are still to be searched, or None until the platform has listed them.
        self._pending: set[str] | None = set()

    def prepare(self, tx: Tx, stored: Sequence[ChatCursor]) -> None:
        """Load `received_until` before a connection is made."""
        saved = cursors.received_until(tx, self._channel.name)
        if saved is not None and saved <= clock.now() + CLOCK_SKEW:
            self.received_until = saved
        else:  # An earlier version kept no such time, or the clock was wrong when it was saved.
            self.received_until = max((cursor.cursor_at for cursor in stored), default=None)
        self._pending = set() if self.received_until is None else None

    def has_yet_to_reach(self, address: Address) -> bool:
        """Return whether this connection's first search may still find a message in this chat."""
        return self._pending is None or address.chat in self._pending

    async def advance(self, time: float) -> None:
        """Store that every message up to this time has been received."""
        time, name = max(time, self.received_until or 0), self._channel.name
        await self._engine.write(lambda work: cursors.set_received_until(work.tx, name, time))
        self.received_until = time

    async def search(self, read: Callable[[Address], Awaitable[None]]) -> bool:
        """Call `read` for each chat and thread that may have missed messages.

        Returns False if a request failed, so that some may not have been found.
        """
        assert self.received_until is not None
        since, name = self.received_until - LOOK_BACK, self._channel.name
        people = self._engine.config.people
        stored, users = await self._engine.read(
            lambda tx: (cursors.of_channel(tx, name), members.named_users(tx, people, name))
        )
        threads_by_chat: dict[Address, list[Address]] = defaultdict(list)
        for cursor in stored:
            threads = threads_by_chat[replace(cursor.address, thread=None)]
            if cursor.address.thread:
                threads.append(cursor.address)
        faults, task = self._engine.node.faults, f"channel {name}'s search for missed messages"
        failures: list[Exception] = []

        async def ask(request: Callable[[], Awaitable[list[Address]]]) -> list[Address]:
            await self._pacer.take_turn()
            try:
                return await self._pacer.with_retry(request)
            except Undeliverable as refusal:  # We may not read there, and so cannot answer either.
                log.debug("%s: a search was refused: %s", name, refusal)
            except StoreUnavailable:
                raise
            except Exception as error:
                faults.report(task, error, WATCH_SECONDS)
                failures.append(error)
            return []

        direct_chats = {chat.chat for chat in threads_by_chat if chat.private}
        users_without_chat = [user for user in users if user not in direct_chats]
        known_chats = list(threads_by_chat)
        chats = await ask(partial(self._channel.chats, since, users_without_chat, known_chats))
        if self._pending is None:
            self._pending = {chat.chat for chat in chats}
        for chat in sorted(chats, key=lambda chat: chat in threads_by_chat):  # New chats go first.
            activity = partial(self._channel.activity, chat, since, threads_by_chat[chat])
            for address in await ask(activity):
                await read(address)
            self._pending.discard(chat.chat)
        if not failures:
            faults.clear(task)
        return not failures
