"""Find messages that were missed in chats and threads for which we keep no recent cursor.

One stored time for each channel says up to when every message has been heard. It starts at the
first connection, so nothing older is ever answered.
"""

import logging
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from sayso.channels.inbound.pacer import Pacer
from sayso.channels.port import Channel, Undeliverable
from sayso.runtime.core import clock
from sayso.runtime.core.errors import StoreUnavailable
from sayso.runtime.core.records import ChatCursor, Preference
from sayso.runtime.core.values import DEFAULT_TENANT, Address
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.unit_of_work import UnitOfWork

log = logging.getLogger(__name__)

CLOCK_SKEW = 60  # How far our clock may be ahead of the platform's.
# Reading starts this long before an outage, to see edits of the messages sent just before it.
LOOK_BACK = 900
WATCH_SECONDS = 300  # Between updates of the stored time. A dead connection is noticed sooner.


class Search:
    def __init__(self, engine: Engine, channel: Channel, pacer: Pacer) -> None:
        self.heard_until: float | None = None  # None until the first connection.
        self._engine, self._channel, self._pacer = engine, channel, pacer
        self._where = {"tenant": DEFAULT_TENANT, "name": f"channels/{channel.name}/heard"}
        self._pending: set[str] | None = set()  # The chats to search. None until they are listed.

    def arm(self, tx: Tx, places: Sequence[ChatCursor]) -> None:
        saved = tx.preferences.get(**self._where)
        if saved and float(saved.value) <= clock.now() + CLOCK_SKEW:
            self.heard_until = float(saved.value)
        else:  # An earlier version kept no such time, or the clock was wrong when it was saved.
            self.heard_until = max((place.cursor_at for place in places), default=None)
        self._pending = set() if self.heard_until is None else None

    def has_yet_to_reach(self, address: Address) -> bool:
        """Whether the first search since connecting may still find a message there."""
        return self._pending is None or address.chat in self._pending

    async def advance(self, heard_until: float) -> None:
        heard_until = max(heard_until, self.heard_until or 0)

        def job(work: UnitOfWork) -> None:
            work.tx.preferences.put(Preference(value=str(heard_until), **self._where))

        await self._engine.write(job)
        self.heard_until = heard_until

    async def run(self, read: Callable[[Address], Awaitable[None]]) -> bool:
        """Have every place `read` in which something may have been said. False if one is left."""
        assert self.heard_until is not None
        since, name = self.heard_until - LOOK_BACK, self._channel.name
        places, people = await self._engine.read(
            lambda tx: (tx.places.find(channel=name), self._people(tx))
        )
        known: dict[Address, list[Address]] = defaultdict(list)  # Each chat's threads.
        for address in (place.address for place in places):
            known[replace(address, thread=None)] += [address] if address.thread else []
        faults, task = self._engine.node.faults, f"channel {name}'s search for missed messages"
        failures: list[Exception] = []

        async def ask(request: Callable[[], Awaitable[list[Address]]]) -> list[Address]:
            await self._pacer.take_turn()
            try:
                return await self._pacer.patiently(request)
            except Undeliverable as refusal:  # We may not read there, and so cannot answer either.
                log.debug("%s: a search was refused: %s", name, refusal)
            except StoreUnavailable:
                raise
            except Exception as error:
                faults.report(task, error, WATCH_SECONDS)
                failures.append(error)
            return []

        direct = {chat.chat for chat in known if chat.private}
        unmet = [person for person in people if person not in direct]
        chats = await ask(partial(self._channel.chats, since, unmet, list(known)))
        if self._pending is None:
            self._pending = {chat.chat for chat in chats}
        for chat in sorted(chats, key=lambda chat: chat in known):
            for address in await ask(partial(self._channel.activity, chat, since, known[chat])):
                await read(address)
            self._pending.discard(chat.chat)
        if not failures:
            faults.clear(task)
        return not failures

    def _people(self, tx: Tx) -> list[str]:
        """Everyone who is let in by name, admins first."""
        name, people = self._channel.name, self._engine.config.people
        roster = people.rosters.get(name)
        let_in = {member.user for member in tx.members.find(tenant=DEFAULT_TENANT, channel=name)}
        named = (let_in | roster.admins | roster.allow) - {"*"} if roster else set()
        roles = {user: people.role(tx, name, user) for user in sorted(named)}
        return sorted(filter(roles.get, roles), key=lambda user: roles[user] != "admin")
