"""Look up the channels of the bot's Discord servers, and who may write in them."""

import re

import discord

from sayso.channels.discord.chat_discovery import Chat
from sayso.channels.discord.connection import DiscordConnection
from sayso.channels.discord.errors import DiscordRefused
from sayso.channels.port import Undeliverable


async def find(client: DiscordConnection, chat: str) -> Chat:
    """Return a channel that the bot can see. Discord sends them all when the bot connects."""
    async with client.api_call():
        await client.guilds_loaded.wait()
    # Another spelling of the number, as with a leading zero, would match no setting or rule.
    channel = client.get_channel(int(chat)) if re.fullmatch(r"[1-9][0-9]*", chat) else None
    if not isinstance(channel, Chat):
        raise Undeliverable("none of the bot's servers has such a channel")
    if not _is_visible(channel):
        raise Undeliverable("the bot may not view the channel")
    return channel


def names(client: DiscordConnection) -> dict[str, str]:
    chats = (chat for chat in client.get_all_channels() if isinstance(chat, Chat))
    return {str(chat.id): f"#{chat.name}" for chat in chats if _is_visible(chat)}


async def may_write(client: DiscordConnection, chat: str, user: int) -> bool:
    channel = await find(client, chat)
    try:
        async with client.api_call():
            member = await channel.guild.fetch_member(user)
    except DiscordRefused:  # They are not in that server.
        return False
    return channel.permissions_for(member).send_messages


def _is_visible(channel: Chat) -> bool:
    me: discord.Member | None = channel.guild.me
    return me is None or channel.permissions_for(me).view_channel
