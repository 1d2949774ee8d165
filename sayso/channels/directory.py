"""Asks a platform about its chats: their names, members and latest messages.

It also checks the chats that the settings name, since only the platform knows whether they exist.
"""

import asyncio
import logging
from collections.abc import Awaitable, Mapping
from typing import TypeVar

from sayso.channels import dead_letters
from sayso.channels.caches import BoundedCache
from sayso.channels.inbound.context import WITHHELD
from sayso.channels.port import Channel, ChannelError, Moved, Quote, Undeliverable
from sayso.runtime.chats import members
from sayso.runtime.core.chat_profile import ChatProfile
from sayso.runtime.core.errors import Conflict
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.safe_text import is_private
from sayso.runtime.core.values import Address, fix_surrogates
from sayso.runtime.engine import Engine
from sayso.runtime.node.channels import ChatLine

log = logging.getLogger(__name__)

T = TypeVar("T")
REQUEST_SECONDS = 12
CHECK_SECONDS, RECHECK_SECONDS = 900, 60  # The second applies while a chat has a problem.


class Directory:
    """The `ChatDirectory` of one channel."""

    def __init__(self, engine: Engine, channel: Channel) -> None:
        self.problems: dict[str, str] = {}
        self.reads_history = channel.abilities.reads_history
        self._engine, self._channel = engine, channel
        self._names: BoundedCache[str] = BoundedCache()

    @property
    def _profiles(self) -> Mapping[str, ChatProfile]:
        return self._engine.config.people.roster(self._channel.name).chats

    def known_name(self, chat: str) -> str | None:
        return self._names.get(chat)

    async def look_up(self, chat: str) -> None:
        await self._ask(self._fetch_name(chat))

    async def ids_named(self, name: str) -> list[str]:
        listed = await self._ask(self._channel.group_names())
        return [
            chat
            for chat, known in (dict(self._names) | listed).items()
            if known.removeprefix("#").casefold() == name.casefold()
        ]

    async def may_write(self, chat: str, user: str) -> bool:
        return await self._ask(self._channel.may_write(chat, user))

    async def recent(self, place: Address, limit: int) -> list[ChatLine]:
        quotes = await self._ask(self._channel.recent(place, limit))
        # In a direct message the bot also sends codes, secrets and other people's requests.
        shown = (quote for quote in quotes if not (place.private and quote.ours))
        return [line for line in map(self._line, shown) if line.text]

    def _line(self, quote: Quote) -> ChatLine:
        text = WITHHELD if quote.ours and is_private(quote.text) else quote.text
        text += "".join(f" [attached: {file['name']}]" for file in quote.files)
        masked = self._engine.config.secrets.mask(fix_surrogates(text).strip())
        return ChatLine(fix_surrogates(quote.author), masked, quote.sent_at)

    async def _fetch_name(self, chat: str) -> None:
        if name := await self._channel.group_name(chat):
            self._names[chat] = fix_surrogates(name)

    async def _ask(self, request: Awaitable[T]) -> T:
        try:
            async with asyncio.timeout(REQUEST_SECONDS):
                return await request
        except TimeoutError:
            raise Conflict("The platform did not answer in time.") from None
        except ChannelError as error:
            raise Conflict(Text("The platform says: {why}.", why=self._describe(error))) from None

    def _describe(self, error: Exception) -> str:
        return self._engine.config.secrets.mask(dead_letters.describe(error))

    # The chats in the settings

    async def keep_checking(self) -> None:
        """Keep `problems` up to date, for as long as a connection lasts."""
        self.problems = {chat: why for chat, why in self.problems.items() if chat in self._profiles}
        while self._profiles:
            with self._engine.node.faults.isolate(f"checking the chats of {self._channel.name}"):
                for chat, profile in self._profiles.items():
                    self._report(chat, await self._problem_of(chat, profile.agent))
            await asyncio.sleep(RECHECK_SECONDS if self.problems else CHECK_SECONDS)

    def moved(self, chat: str, new_chat: str) -> None:
        if chat in self._profiles:
            self._report(chat, _has_moved(new_chat))

    async def _problem_of(self, chat: str, agent: str | None) -> str | None:
        try:
            await self._fetch_name(chat)
        except Moved as move:
            return _has_moved(move.chat)
        except Undeliverable as refusal:
            return f"check the id, and add the bot to the chat ({self._describe(refusal)})"
        except ChannelError as error:
            return f"it could not be looked up ({self._describe(error)})"
        if agent and not await self._engine.read(lambda tx: members.has_enabled_agent(tx, agent)):
            return "its agent does not exist, or is switched off"
        return None

    def _report(self, chat: str, problem: str | None) -> None:
        if problem is None:
            self.problems.pop(chat, None)
        elif self.problems.get(chat) != problem:
            self.problems[chat] = problem
            log.warning("channels.%s.chats.%s: %s", self._channel.name, chat, problem)


def _has_moved(new_chat: str) -> str:
    return f"the group's id is now {new_chat}, so put that in the settings"
