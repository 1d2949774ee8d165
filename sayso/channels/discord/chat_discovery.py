"""Where something may have been said while we were away.

On connecting, the gateway gives the last message of every channel and open thread, so most of
this costs no request. A bot cannot list its direct chats, and has to ask for each person's.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime

import discord

from sayso.channels.discord.connection import Connection
from sayso.channels.discord.errors import Refused
from sayso.runtime.core import clock
from sayso.runtime.core.values import Address

ARCHIVE_SECONDS = 3600  # The shortest quiet after which Discord archives a thread.
Chat = discord.TextChannel | discord.ForumChannel | discord.VoiceChannel | discord.StageChannel


def snowflake_at(moment: float) -> int:
    return discord.utils.time_snowflake(datetime.fromtimestamp(moment, UTC))


async def chats(client: Connection, since: float, people: Sequence[str]) -> list[Address]:
    async with client.calling():
        await client.described.wait()
    readable = [one for one in client.get_all_channels() if isinstance(one, Chat) and may_read(one)]
    known = [one for one in readable if _known_activity(client, one, since)]
    found = [Address(client.name, str(one.id)) for one in known]
    found += [Address(client.name, who, private=True) for who in people if who.isdecimal()]
    if _archives_matter(since):
        found += [Address(client.name, str(one.id)) for one in readable if one not in known]
    return found


async def activity(client: Connection, chat: Address, since: float) -> list[Address]:
    if chat.private:
        async with client.calling():
            direct = await client.http.start_private_message(int(chat.chat))
        client.direct[chat.chat] = int(direct["id"])
        return [chat] if int(direct.get("last_message_id") or 0) > snowflake_at(since) else []
    channel = client.get_channel(int(chat.chat))
    if not isinstance(channel, Chat):
        return []
    found = _known_activity(client, channel, since)
    if _archives_matter(since):
        found += [replace(chat, thread=str(one)) for one in await _archived(client, channel, since)]
    return found


def may_read(channel: Chat) -> bool:
    """Known beforehand, since Discord blocks an address whose requests are often refused."""
    me: discord.Member | None = channel.guild.me
    return me is None or channel.permissions_for(me).read_message_history


def _known_activity(client: Connection, channel: Chat, since: float) -> list[Address]:
    chat, after = Address(client.name, str(channel.id)), snowflake_at(since)
    holds_messages = not isinstance(channel, discord.ForumChannel)
    found = [chat] if holds_messages and (channel.last_message_id or 0) > after else []
    threads = [one for one in getattr(channel, "threads", ()) if (one.last_message_id or 0) > after]
    return found + [replace(chat, thread=str(one.id)) for one in threads]


def _archives_matter(since: float) -> bool:
    return clock.now() - since > ARCHIVE_SECONDS


async def _archived(client: Connection, channel: Chat, since: float) -> list[int]:
    """The threads that were written in since then, and have been archived again."""
    listings = []
    if isinstance(channel, discord.TextChannel | discord.ForumChannel):
        listings.append((channel.archived_threads(limit=None), True))
    if isinstance(channel, discord.TextChannel) and not channel.is_news():
        listings.append((channel.archived_threads(private=True, joined=True, limit=None), False))
    found = []
    for listing, latest_first in listings:
        with suppress(Refused):
            async with client.calling():
                async for thread in listing:
                    if latest_first and thread.archive_timestamp.timestamp() < since:
                        break
                    if (thread.last_message_id or 0) > snowflake_at(since):
                        found.append(thread.id)
    return found
