"""The Discord channel, which logs in, sends and edits messages and reads the history of chats."""

import asyncio
import io
import logging
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import ClassVar
from weakref import WeakValueDictionary

import discord
import yarl

from sayso.channels import files
from sayso.channels.caches import BoundedCache
from sayso.channels.discord import (
    chat_discovery,
    checks,
    forms,
    group_chats,
    internals,
    parser,
    roles,
)
from sayso.channels.discord.connection import CALL_SECONDS, DiscordConnection
from sayso.channels.discord.errors import (
    HOLDS_NO_MESSAGES,
    THREAD_ARCHIVED,
    UNKNOWN_CHANNEL,
    ContentWithheld,
    DiscordRefused,
    translate_errors,
)
from sayso.channels.markup import Part
from sayso.channels.markup.discord import render
from sayso.channels.markup.layout import button_rows
from sayso.channels.port import (
    Abilities,
    Channel,
    ChannelError,
    Incoming,
    MessageGone,
    Misconfigured,
    Quote,
    Receiver,
    Undeliverable,
)
from sayso.channels.proxy import connector
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.values import Address, Button, File, Json, Mention, digest

log = logging.getLogger(__name__)

PAGE = 100
MENU_SECONDS = 5
BUTTON_ROWS = 5
STYLES = {
    "primary": discord.ButtonStyle.primary,
    "danger": discord.ButtonStyle.danger,
    "plain": discord.ButtonStyle.secondary,
}


class DiscordChannel(Channel):
    # Discord allows 5 edits in 5 s in a channel, and 50 requests a second in all.
    abilities = Abilities(
        typing_seconds=10,
        preview_seconds=1.25,
        group_preview_seconds=1.25,
        courtesies_per_minute=1200,
        upload_bytes=20 * 2**20,
        catches_up=True,
        searches_per_minute=120,
        answers_clicks_with_messages=True,
        forms=forms.LIMITS,
        reads_history=True,
        mentions=True,
    )
    _listening: ClassVar[set["DiscordChannel"]] = set()

    def __init__(
        self,
        name: str,
        *,
        token: str,
        api_base: str | None = None,
        gateway_url: str | None = None,
        proxy: str | None = None,
    ) -> None:
        self.name = name
        self._token, self._proxy = token, proxy
        self._api_base = (api_base or internals.API_BASE).rstrip("/")
        self._gateway_url = gateway_url or (None if api_base else internals.GATEWAY_URL)
        self._connection: DiscordConnection | None = None
        self._content = True  # Whether to ask for the Message Content intent.
        self._menu_set = False
        # The id to write to for each thread: its own, or its parent's if it cannot be opened.
        self._threads: BoundedCache[int] = BoundedCache()
        self._opening: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    async def listen(self, receiver: Receiver) -> None:
        # discord.py has one API address for the whole process.
        if any(other._api_base != self._api_base for other in self._listening):
            raise Misconfigured("give every Discord channel the same `api_base`")
        internals.set_api_base(self._api_base)
        self._listening.add(self)
        try:
            await self._hold(receiver)
        except ContentWithheld:
            log.warning(
                "%s: Discord hides the text of messages that do not mention the bot. To follow "
                "threads, turn on Message Content Intent on the portal's Bot page and restart.",
                self.name,
            )
            self._content = False
            await self._hold(receiver)
        finally:
            self._listening.discard(self)

    async def _hold(self, receiver: Receiver) -> None:
        route = connector(self._proxy, self._api_base, limit=0)
        client = self._connection = DiscordConnection(
            self.name, receiver, route, content=self._content
        )
        client.heard_bots = self.heard_bots
        try:
            async with client.api_call():
                await client.login(self._token)
                gateway = self._gateway_url or await internals.fetch_gateway_url(client)
            if self._content and not checks.may_read_content(client.application_flags):
                raise ContentWithheld  # Checking the flags spends none of the daily sessions.
            await self._set_menu(client)
            internals.set_gateway_url(gateway)
            await client.hold()
        finally:
            self._connection = None
            # If this were cancelled, the socket would stay open.
            await asyncio.shield(client.close())

    async def _set_menu(self, client: DiscordConnection) -> None:
        if self._menu_set:
            return
        try:
            with translate_errors():
                await asyncio.wait_for(client.tree.sync(), MENU_SECONDS)
            self._menu_set = True
        except Exception as error:  # Typed commands work, and the next connection tries again.
            log.warning("%s: the slash commands were not set: %s", self.name, error)

    @property
    def _client(self) -> DiscordConnection:
        if self._connection is None or not self._connection.live.is_set():
            raise ChannelError("not connected to Discord")
        return self._connection

    async def _chat(self, client: DiscordConnection, address: Address) -> int:
        if not address.private:
            return _snowflake(address.chat)
        if address.chat not in client.direct:
            async with client.api_call():
                opened = await client.create_dm(discord.Object(_snowflake(address.chat)))
            client.direct[address.chat] = opened.id
        return client.direct[address.chat]

    @asynccontextmanager
    async def _write_to(
        self, address: Address, seconds: float = CALL_SECONDS
    ) -> AsyncIterator[discord.PartialMessageable]:
        """Wrap an API call that writes to an address. The address's thread is opened if needed."""
        client = self._client
        target = await self._chat(client, address)
        if address.thread:
            # The typing indicator and the answer may both try to open the thread.
            async with self._opening.setdefault(address.thread, asyncio.Lock()):
                if address.thread not in self._threads:
                    thread = _snowflake(address.thread)
                    opened = await client.ensure_thread(target, thread)
                    self._threads[address.thread] = thread if opened else target
                target = self._threads[address.thread]
        async with client.api_call(seconds):
            yield client.get_partial_messageable(target)

    def render(self, markdown: str) -> list[Part]:
        return render(markdown)

    def render_with_mentions(self, markdown: str, mentions: Sequence[Mention]) -> list[Part]:
        return render(markdown, mentions)

    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        async with self._write_to(address) as target:
            # For some minutes, Discord answers a repeated nonce with the message that it first
            # created. That also makes the library's own retries harmless.
            sent = await target.send(
                _content(part),
                view=_view(buttons),
                nonce=digest(key)[:25],
                suppress_embeds=True,
                allowed_mentions=roles.allowed_mentions(part),
            )
        if doubtful and (sent.content != _content(part) or buttons or sent.components):
            await self.edit(address, str(sent.id), part, buttons)
        return str(sent.id)

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str:
        async with self._write_to(address, files.TRANSFER_SECONDS) as target:
            sent = await target.send(
                file=discord.File(io.BytesIO(data), file.name), nonce=digest(key)[:25]
            )
        return str(sent.id)

    async def copies(self, address: Address, content: Part | File) -> list[str] | None:
        def is_copy(message: discord.Message) -> bool:
            if isinstance(content, File):  # Discord changes some characters of a file's name.
                return any(file.size == content.size for file in message.attachments)
            return message.content.strip().startswith(_content(content).strip())

        try:
            async with self._write_to(address) as target:
                latest = [message async for message in target.history(limit=PAGE)]
        except DiscordRefused:
            return None
        channel = self._client.get_channel(_snowflake(address.chat))
        if isinstance(channel, chat_discovery.Chat) and not chat_discovery.may_read(channel):
            return None  # Discord then gives an empty list, and no error.
        return [str(m.id) for m in latest if m.author.id == self._client.me and is_copy(m)]

    async def is_open_thread(self, address: Address) -> bool:
        client, thread_id = self._client, _snowflake(address.thread or "")
        async with client.api_call():
            found = client.get_channel(thread_id) or await client.fetch_channel(thread_id)
        return isinstance(found, discord.Thread) and not found.is_private()

    async def download(self, attachment: Json, limit: int) -> bytes:
        url = attachment["ref"]  # It is signed, and needs no token.
        try:
            data, _ = await files.get(url, limit, self._proxy)
        except files.FileUnavailable:
            if not (fresh := await self._renew_url(attachment)):
                raise
            data, _ = await files.get(fresh, limit, self._proxy)
        return data

    async def _renew_url(self, attachment: Json) -> str | None:
        """Get a fresh URL for an attachment by fetching its message. A URL expires after a day."""
        if "origin" not in attachment:
            return None
        client, (place, message_id) = self._client, map(int, attachment["origin"])
        try:
            async with client.api_call():
                message = await client.get_partial_messageable(place).fetch_message(message_id)
        except MessageGone:
            return None
        path = yarl.URL(attachment["ref"]).path
        addresses = (file["ref"] for file in parser.attachments(message))
        return next((url for url in addresses if yarl.URL(url).path == path), None)

    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        try:
            async with self._write_to(address) as target:
                # Unlike `Message.edit`, `PartialMessage.edit` leaves link previews turned off.
                message = target.get_partial_message(int(message_id))
                await message.edit(content=_content(part), view=_view(buttons))
        except DiscordRefused as refusal:
            if refusal.code == THREAD_ARCHIVED:  # Only a new message reopens an archived thread.
                raise MessageGone(str(refusal)) from None
            raise

    async def delete(self, address: Address, message_id: str) -> None:
        async with self._write_to(address) as target:
            await target.get_partial_message(int(message_id)).delete()

    async def link_to(self, address: Address) -> str | None:
        guild = await self._client.guild_of(_snowflake(address.chat))
        place = self._threads.get(address.thread or "") or address.thread or address.chat
        return f"https://discord.com/channels/{guild}/{place}" if guild else None

    async def group_members(self, group: str) -> None:
        await roles.find(self._client, group)

    async def is_in_group(self, group: str, user: str) -> bool:
        return await roles.has_role(self._client, group, user)

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        if on:  # The indicator ends by itself, or with our next message.
            async with self._write_to(address) as target:
                await target.typing()

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        client, address = self._client, incoming.address
        assert address.thread
        inside = client.get_partial_messageable(int(address.thread))
        async with client.api_call():
            listing = inside.history(limit=limit, before=discord.Object(incoming.id))
            latest = [message async for message in listing if not message.is_system()]
        # The root is in the parent channel, or in a forum it is the thread's own first message.
        roots: list[discord.Message] = []
        for place in (client.get_partial_messageable(int(address.chat)), inside):
            if not roots and incoming.id != address.thread:
                with suppress(DiscordRefused, MessageGone):
                    async with client.api_call():
                        roots.append(await place.fetch_message(inside.id))
        rest = [m for m in latest if m.id != inside.id]
        me = client.user.id if client.user else None
        return [parser.quote(m, me) for m in roots + rest[: limit - len(roots)][::-1]]

    def thread_under(self, address: Address, message_id: str) -> Address | None:
        return None if address.private or address.thread else replace(address, thread=message_id)

    async def outside_thread(self, address: Address) -> Address:
        if not address.thread:
            return address
        client, thread_id = self._client, _snowflake(address.thread)
        thread: object = None
        with suppress(DiscordRefused):  # The bot may not have been allowed to open the thread.
            async with client.api_call():
                await client.guilds_loaded.wait()
                thread = client.get_channel(thread_id) or await client.fetch_channel(thread_id)
        # A forum holds no messages of its own, and a private thread has fewer readers.
        in_forum = isinstance(client.get_channel(_snowflake(address.chat)), discord.ForumChannel)
        if in_forum or (isinstance(thread, discord.Thread) and thread.is_private()):
            return address
        return replace(address, thread=None) if thread else address

    async def history(self, place: Address, after: str) -> AsyncIterator[Incoming]:
        client = self._client
        chat = await self._chat(client, place)
        if place.thread and await client.unopened_thread_text(chat, int(place.thread)) is not None:
            return
        # A fetched message names no guild, and without one a mention of our role goes unseen.
        guild = None if place.private else await client.guild_of(chat)
        source = client.get_partial_messageable(int(place.thread or chat), guild_id=guild)
        last = int(after)
        while True:
            try:
                async with client.api_call():
                    listing = source.history(limit=PAGE, after=discord.Object(last))
                    page = [message async for message in listing]
            except DiscordRefused as refusal:
                if refusal.code in (UNKNOWN_CHANNEL, HOLDS_NO_MESSAGES):
                    return  # A deleted channel or thread, or a forum.
                raise
            from_people = filter(parser.is_from_person, page)
            read = [parser.read(message, place, client.me, backlog=True) for message in from_people]
            for message in () if place.thread else page:
                if from_bot := parser.read_bot(message, place, client.me, self.heard_bots):
                    read.append(replace(from_bot, backlog=True))
            read.sort(key=lambda incoming: int(incoming.id))
            for incoming in parser.with_comments(read):
                yield incoming
            if len(page) < PAGE:
                return
            last = page[-1].id

    async def reread(self, address: Address, message_id: str) -> Incoming | None:
        if not message_id.isdecimal():
            return None  # A slash command leaves no message.
        client = self._client
        chat = await self._chat(client, address)
        guild = None if address.private else await client.guild_of(chat)
        # A thread's first message is in the parent channel, unless the parent is a forum.
        in_forum = isinstance(client.get_channel(chat), discord.ForumChannel)
        if address.thread == message_id and not in_forum:
            address = replace(address, thread=None)
        source = client.get_partial_messageable(int(address.thread or chat), guild_id=guild)
        try:
            async with client.api_call():
                message = await source.fetch_message(int(message_id))
        except DiscordRefused as refusal:
            if refusal.code == UNKNOWN_CHANNEL:
                raise MessageGone(str(refusal)) from None
            raise
        if not parser.is_from_person(message):
            return None
        return parser.read(message, address, client.me, backlog=True)

    async def chats(
        self, since: float, people: Sequence[str], known: Sequence[Address]
    ) -> list[Address]:
        return await chat_discovery.chats(self._client, since, people)

    async def activity(
        self, chat: Address, since: float, threads: Sequence[Address]
    ) -> list[Address]:
        return await chat_discovery.activity(self._client, chat, since)

    async def recent(self, place: Address, limit: int) -> list[Quote]:
        client = self._client
        source = client.get_partial_messageable(
            int(place.thread or await self._chat(client, place))
        )
        try:
            async with client.api_call():
                latest = [message async for message in source.history(limit=limit)]
        except DiscordRefused as refusal:
            if refusal.code in (UNKNOWN_CHANNEL, HOLDS_NO_MESSAGES):
                return []  # A thread that is not open yet, or a forum.
            raise
        return [parser.quote(m, client.me) for m in reversed(latest) if not m.is_system()]

    async def group_name(self, chat: str) -> str | None:
        return f"#{(await group_chats.find(self._client, chat)).name}"

    async def group_names(self) -> dict[str, str]:
        return group_chats.names(self._client)

    async def may_write(self, chat: str, user: str) -> bool:
        return await group_chats.may_write(self._client, chat, _snowflake(user))

    def cursor_at(self, moment: float) -> str:
        return str(chat_discovery.snowflake_at(moment))

    def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        return checks.check(self._client_for_checks(), self._token)

    async def check_group(self, group: str) -> Finding:
        return await roles.check(self._client_for_checks(), self._token, group)

    def _client_for_checks(self) -> discord.Client:
        internals.set_api_base(self._api_base)
        route = connector(self._proxy, self._api_base)
        return discord.Client(intents=discord.Intents(guilds=True), connector=route)

    async def close(self) -> None:
        if self._connection is not None:
            await self._connection.close()


def _snowflake(text: str) -> int:
    if not text.isdecimal():  # Ids may come from the settings.
        raise Undeliverable(f"{text!r} is not a Discord id")
    return int(text)


def _content(part: Part) -> str:
    return part.plain if part.rich is None else str(part.rich)


def _view(buttons: Sequence[Button]) -> discord.ui.View:
    view = discord.ui.View(timeout=None)
    for number, row in enumerate(button_rows(buttons, BUTTON_ROWS)):
        for button in row:
            label, style = button.label, STYLES[button.style]
            view.add_item(
                discord.ui.Button(label=label, custom_id=button.data, style=style, row=number)
            )
    # A stopped view is not stored. Clicks arrive through `on_interaction`, even after a restart.
    view.stop()
    return view
