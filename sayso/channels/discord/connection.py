"""A discord.py client for one gateway session, which ends when events may have been missed."""

import asyncio
import logging
import math
import sys
import time
from collections.abc import AsyncIterator, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

import aiohttp
import discord
from discord import app_commands

from sayso.channels.caches import BoundedCache
from sayso.channels.commands import MENU
from sayso.channels.discord import forms, internals, parser
from sayso.channels.discord.errors import DiscordRefused, translate_errors
from sayso.channels.event_order import EventRelay
from sayso.channels.port import (
    ChannelError,
    Click,
    FilledForm,
    Form,
    Incoming,
    MessageGone,
    Receiver,
)
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Address, Json

CALL_SECONDS = 60  # The library waits out rate limits of up to 30 s inside a call.
READY_SECONDS = 30
ANSWER_SECONDS = 1.5  # An interaction must be acknowledged within three seconds.
MIN_UPTIME_SECONDS = 5  # A connection that drops sooner after a resume is not resumed again.

# Sayso uses no voice, so the library's warning that voice packages are missing is dropped.
logging.getLogger("discord.client").addFilter(lambda line: "voice will NOT" not in str(line.msg))


class DiscordConnection(discord.Client):
    def __init__(
        self, name: str, receiver: Receiver, route: aiohttp.BaseConnector, *, content: bool
    ) -> None:
        super().__init__(
            intents=discord.Intents(guilds=True, messages=True, message_content=content),
            allowed_mentions=discord.AllowedMentions.none(),
            connector=route,
            max_messages=None,
            max_ratelimit_timeout=30,
        )
        self.name = name
        self.heard_bots: frozenset[tuple[str, str]] = frozenset()
        self.live = asyncio.Event()
        self.guilds_loaded = asyncio.Event()  # The guilds' channels and open threads are known.
        self.direct: BoundedCache[int] = BoundedCache()  # The direct channel's id, by user id.
        self.tree = app_commands.CommandTree(self)
        for command, description in MENU.items():
            self.tree.add_command(self._command(command, tr(description)))
        self._relay = EventRelay(receiver)
        self._forwards = parser.ForwardJoiner()
        self._addresses: BoundedCache[Address] = BoundedCache()
        # The texts of refused forms, by user and form. Discord closes a form when it is submitted.
        self._refused: BoundedCache[dict[str, str]] = BoundedCache(64)
        self._dropped_at = -math.inf

    @property
    def me(self) -> int:
        assert self.user is not None  # Set by logging in.
        return self.user.id

    @asynccontextmanager
    async def api_call(self, seconds: float = CALL_SECONDS) -> AsyncIterator[None]:
        """Wrap an API call: apply a timeout, and translate the library's errors."""
        with translate_errors():
            try:
                async with asyncio.timeout(seconds):
                    yield
            except TimeoutError:
                # A call that is cancelled during a global rate limit leaves the library's lock
                # held.
                self._relay.fail(ChannelError("Discord did not answer in time"))
                raise
            except RuntimeError:
                if not self.is_closed():
                    raise
                raise ChannelError("the connection to Discord was closed") from None

    async def guild_of(self, chat: int) -> int | None:
        async with self.api_call():
            await self.guilds_loaded.wait()
        channel = self.get_channel(chat)
        return channel.guild.id if isinstance(channel, discord.abc.GuildChannel) else None

    async def unopened_thread_text(self, chat: int, thread: int) -> str | None:
        """The text of a thread's root message, or None if the thread is already open.

        A thread has the id of its root message, so it has an address before it exists. Sayso
        opens it only when there is something to show in it.
        """
        async with self.api_call():
            await self.guilds_loaded.wait()
        if self.get_channel(thread):
            return None
        # The gateway leaves out archived threads, so fetch the root. There may be none.
        with suppress(DiscordRefused, MessageGone):
            async with self.api_call():
                root = await self.get_partial_messageable(chat).fetch_message(thread)
            return None if root.flags.has_thread else root.content
        return None

    async def ensure_thread(self, chat: int, thread: int) -> bool:
        """Open a thread if needed, and return whether it now exists."""
        if (text := await self.unopened_thread_text(chat, thread)) is not None:
            # The bot may lack the permission, or someone else may open the thread first.
            with suppress(DiscordRefused, MessageGone):
                async with self.api_call():
                    parent = self.get_channel(chat) or await self.fetch_channel(chat)
                    if isinstance(parent, discord.TextChannel):
                        root = parent.get_partial_message(thread)
                        await root.create_thread(
                            name=parser.title(text), auto_archive_duration=1440
                        )
                        return True
        with suppress(DiscordRefused):
            async with self.api_call():
                return bool(self.get_channel(thread) or await self.fetch_channel(thread))
        return False

    async def hold(self) -> None:
        """Connect to the gateway, and raise `ChannelError` when the session ends."""

        async def connect() -> None:
            with translate_errors():
                await self.connect(reconnect=False)  # It still resumes, where Discord lets it.

        def check_ready() -> None:
            if not self.live.is_set():
                self._relay.fail(ChannelError("Discord's gateway did not become ready"))

        deadline = asyncio.get_running_loop().call_later(READY_SECONDS, check_ready)
        try:
            await self._relay.run(connect)
        finally:
            deadline.cancel()

    def dispatch(self, event: str, /, *args: Any, **kwargs: Any) -> None:
        # The library's wait for guilds outlives `close`, and would crash in this undocumented
        # method.
        if not self.is_closed():
            super().dispatch(event, *args, **kwargs)

    async def on_connect(self) -> None:
        # `on_ready` would be too late: it comes seconds later, when messages already arrive.
        self.live.set()
        self._relay.receiver.connected()

    async def on_guild_available(self, guild: discord.Guild) -> None:
        if not any(other.unavailable for other in self.guilds):
            self.guilds_loaded.set()

    async def on_ready(self) -> None:
        self.guilds_loaded.set()  # The library has stopped waiting for missing guilds.

    async def on_disconnect(self) -> None:
        if self.is_closed():
            return  # `connect` is about to raise, and knows the reason.
        earlier, self._dropped_at = self._dropped_at, time.monotonic()
        if not internals.can_resume(self):
            self._relay.fail(ChannelError("Discord ended the session, so events were missed"))
        elif self._dropped_at - earlier < MIN_UPTIME_SECONDS:  # The library would retry at once.
            self._relay.fail(ChannelError("the connection to Discord keeps dropping"))

    async def on_message(self, message: discord.Message) -> None:
        async def translate() -> Incoming | None:
            if not parser.is_from_person(message):
                place = Address(self.name, str(message.channel.id))
                return parser.read_bot(message, place, self.me, self.heard_bots)
            place = await self._address_of(message.channel, message.author)
            incoming = parser.read(message, place, self.me, backlog=False)
            return await self._forwards.gather(message.channel.id, incoming)

        with suppress(Exception):  # The relay ends `listen` with it.
            await self._relay.message(translate)

    async def on_raw_message_edit(self, event: discord.RawMessageUpdateEvent) -> None:
        message = event.message
        if not message.edited_at or message.author.bot:  # A link preview also causes an update.
            return
        await self.on_message(message)

    async def on_raw_message_delete(self, event: discord.RawMessageDeleteEvent) -> None:
        await self._on_deleted(event.channel_id, [event.message_id])

    async def on_raw_bulk_message_delete(self, event: discord.RawBulkMessageDeleteEvent) -> None:
        await self._on_deleted(event.channel_id, event.message_ids)

    async def _on_deleted(self, channel_id: int, message_ids: Iterable[int]) -> None:
        async def report() -> None:
            if chat := await self._chat_of(channel_id):
                receiver = self._relay.receiver
                await asyncio.gather(
                    *(receiver.deleted(chat, str(number)) for number in message_ids)
                )

        with suppress(Exception):  # The relay ends `listen` with it.
            await self._relay.message(report)

    async def _chat_of(self, channel_id: int) -> str | None:
        """The `Address.chat` for a Discord channel's id, or None if the bot may not see it."""
        if person := next(
            (who for who, direct in self.direct.items() if direct == channel_id), None
        ):
            return person
        channel: Any = self.get_channel(channel_id)
        if channel is None:
            with suppress(DiscordRefused):
                async with self.api_call():
                    channel = await self.fetch_channel(channel_id)
        if isinstance(channel, discord.DMChannel):
            return str(channel.recipient.id) if channel.recipient else None
        return channel and str(getattr(channel, "parent_id", channel_id))

    async def on_error(self, event_method: str, /, *args: Any, **kwargs: Any) -> None:
        """Dead-letter an event whose handler raised. The library would only log the error."""
        error = sys.exception()
        assert isinstance(error, Exception)
        try:
            await self._relay.receiver.unreadable(error)
        except Exception as failure:
            self._relay.fail(failure)

    async def _address_of(self, channel: Any, author: discord.abc.User) -> Address:
        if isinstance(channel, discord.DMChannel):
            self.direct[str(author.id)] = channel.id
        if isinstance(channel, discord.abc.PrivateChannel):
            return Address(self.name, str(author.id), private=True)
        if isinstance(channel, discord.Thread):
            return Address(self.name, str(channel.parent_id), str(channel.id))
        key = str(channel.id)
        if isinstance(channel, discord.PartialMessageable):  # The gateway has not described it.
            with suppress(DiscordRefused):
                if key not in self._addresses:
                    async with self.api_call():
                        fetched = await self.fetch_channel(channel.id)
                    self._addresses[key] = await self._address_of(fetched, author)
                return self._addresses[key]
        return Address(self.name, key)

    async def on_interaction(self, interaction: discord.Interaction) -> None:
        if interaction.type is discord.InteractionType.component and interaction.data:
            user = interaction.user
            data, open_form = (
                str(interaction.data.get("custom_id")),
                partial(self._open_form, interaction),
            )
            click = Click(str(user.id), user.display_name, data, open_form)
            await self._answer(interaction, self._relay.click(click))
        elif interaction.type is discord.InteractionType.modal_submit and interaction.data:
            await self._answer(
                interaction, self._pass_form(interaction.user, dict(interaction.data))
            )

    async def _open_form(self, interaction: discord.Interaction, form: Form) -> None:
        if interaction.response.is_done():  # A form can only be the first answer to a click.
            raise ChannelError("it is too late to open a form")
        typed = self._refused.pop(f"{interaction.user.id}/{form.data}", {})
        async with self.api_call():
            await interaction.response.send_modal(forms.modal(form, typed))

    async def _pass_form(self, user: discord.abc.User, submitted: Json) -> str:
        data, texts = submitted["custom_id"], forms.texts_in(submitted)
        result = await self._relay.submit(FilledForm(str(user.id), user.display_name, data, texts))
        if not result.ok:
            self._refused[f"{user.id}/{data}"] = texts
        return result.line or tr("Done.")

    def _command(self, name: str, description: str) -> app_commands.Command[Any, ..., None]:
        @app_commands.describe(text=tr("What follows the command, if anything"))
        async def run(interaction: discord.Interaction, text: str = "") -> None:
            await self._answer(interaction, self._pass_command(interaction, name, text))

        return app_commands.Command(name=name, description=description, callback=run)

    async def _pass_command(self, interaction: discord.Interaction, name: str, text: str) -> str:
        async def translate() -> Incoming:
            return Incoming(
                id=f"command-{interaction.id}",  # No message has this id.
                address=await self._address_of(interaction.channel, interaction.user),
                user=str(interaction.user.id),
                name=interaction.user.display_name,
                text=f"/{name} {text}".strip(),
                sent_at=interaction.created_at.timestamp(),
                addressed=True,
                in_history=False,
            )

        await self._relay.message(translate)
        return tr("Got `/{command}`.", command=name)

    async def _answer(
        self, interaction: discord.Interaction, storing: Coroutine[Any, Any, str]
    ) -> None:
        """Store an interaction and show the outcome to its user.

        Defer the response if that is slow. Deferring a click shows nothing, so it also serves to
        acknowledge a click whose outcome needs no message.
        """
        is_command = interaction.type is not discord.InteractionType.component
        stored = asyncio.create_task(storing, name=f"{self.name} interaction")
        await asyncio.wait([stored], timeout=ANSWER_SECONDS)
        if not stored.done():
            with suppress(ChannelError):
                async with self.api_call():
                    await interaction.response.defer(ephemeral=True, thinking=is_command)
        try:
            line = await stored
        except Exception:
            return  # The relay ends `listen` with it, and Discord shows that this failed.
        with suppress(ChannelError):  # The stored action counts even if the line is not shown.
            async with self.api_call():
                if not line:
                    if not interaction.response.is_done():
                        await interaction.response.defer()
                elif interaction.response.is_done():
                    await interaction.followup.send(line, ephemeral=True, suppress_embeds=True)
                else:
                    await interaction.response.send_message(
                        line, ephemeral=True, suppress_embeds=True
                    )
