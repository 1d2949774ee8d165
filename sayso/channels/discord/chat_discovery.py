"""Find the Discord chats that may have had messages while the gateway was down.

On connecting, Discord gives the last message id of every channel and open thread, so most of this
costs no request. A bot cannot list its direct chats, and has to ask for each person's.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import discord

from sayso.channels.discord import internals
from sayso.channels.discord.connection import DiscordConnection
from sayso.channels.discord.errors import DiscordRefused
from sayso.runtime.core import clock
from sayso.runtime.core.values import Address

ARCHIVE_SECONDS = 3600  # The shortest idle time after which Discord archives a thread.
Chat = discord.TextChannel | discord.ForumChannel | discord.VoiceChannel | discord.StageChannel


def snowflake_at(moment: float) -> int:
    return discord.utils.time_snowflake(datetime.fromtimestamp(moment, UTC))


async def chats(client: DiscordConnection, since: float, people: Sequence[str]) -> list[Address]:
    async with client.api_call():
        await client.guilds_loaded.wait()
    readable = [
        chat for chat in client.get_all_channels() if isinstance(chat, Chat) and may_read(chat)
    ]
    known = [chat for chat in readable if _known_activity(client, chat, since)]
    found = [Address(client.name, str(chat.id)) for chat in known]
    found += [Address(client.name, who, private=True) for who in people if who.isdecimal()]
    if _archives_matter(since):
        found += [Address(client.name, str(chat.id)) for chat in readable if chat not in known]
    return found


async def activity(client: DiscordConnection, chat: Address, since: float) -> list[Address]:
    if chat.private:
        async with client.api_call():
            channel_id, last_id = await internals.open_direct_chat(client, int(chat.chat))
        client.direct[chat.chat] = channel_id
        return [chat] if last_id > snowflake_at(since) else []
    channel = client.get_channel(int(chat.chat))
    if not isinstance(channel, Chat):
        return []
    found = _known_activity(client, channel, since)
    if _archives_matter(since):
        found += [
            replace(chat, thread=str(thread))
            for thread in await _archived_threads(client, channel, since)
        ]
    return found


def may_read(channel: Chat) -> bool:
    """Check the permission locally, because Discord blocks an IP address after many refusals."""
    me: discord.Member | None = channel.guild.me
    return me is None or channel.permissions_for(me).read_message_history


def _known_activity(client: DiscordConnection, channel: Chat, since: float) -> list[Address]:
    chat, after = Address(client.name, str(channel.id)), snowflake_at(since)
    holds_messages = not isinstance(channel, discord.ForumChannel)
    found = [chat] if holds_messages and (channel.last_message_id or 0) > after else []
    threads = [
        thread
        for thread in getattr(channel, "threads", ())
        if (thread.last_message_id or 0) > after
    ]
    return found + [replace(chat, thread=str(thread.id)) for thread in threads]


def _archives_matter(since: float) -> bool:
    return clock.now() - since > ARCHIVE_SECONDS


async def _archived_threads(client: DiscordConnection, channel: Chat, since: float) -> list[int]:
    """The threads that have had messages since a given time, and have been archived again."""
    listings = []
    if isinstance(channel, discord.TextChannel | discord.ForumChannel):
        listings.append((channel.archived_threads(limit=None), True))
    if isinstance(channel, discord.TextChannel) and not channel.is_news():
        listings.append((channel.archived_threads(private=True, joined=True, limit=None), False))
    found = []
    for listing, latest_first in listings:
        with suppress(DiscordRefused):
            async with client.api_call():
                async for thread in listing:
                    if latest_first and thread.archive_timestamp.timestamp() < since:
                        break
                    if (thread.last_message_id or 0) > snowflake_at(since):
                        found.append(thread.id)
    return found
