"""Looks up Discord's roles.

Listing a role's members needs a privileged intent. Fetching one member needs none, so Sayso asks
about one person at a time.
"""

import discord

from sayso.channels.discord.connection import DiscordConnection
from sayso.channels.discord.errors import (
    UNKNOWN_MEMBER,
    UNKNOWN_USER,
    DiscordRefused,
    translate_errors,
)
from sayso.channels.markup import Part
from sayso.channels.markup.discord import ROLE
from sayso.channels.port import ChannelError, Undeliverable
from sayso.runtime.core.diagnostics import Finding


async def find(client: DiscordConnection, group: str) -> discord.Role:
    async with client.api_call():
        await client.guilds_loaded.wait()
    for guild in client.guilds:
        if (role := guild.get_role(int(group.removeprefix(ROLE)))) and not role.is_default():
            return role
    if any(guild.unavailable for guild in client.guilds):
        raise ChannelError("one of the bot's servers is unavailable")
    raise Undeliverable("none of the bot's servers has that role")


async def has_role(client: DiscordConnection, group: str, user: str) -> bool:
    role = await find(client, group)
    try:
        async with client.api_call():
            member = await role.guild.fetch_member(int(user))
    except DiscordRefused as refusal:
        if refusal.code in (UNKNOWN_MEMBER, UNKNOWN_USER):
            return False
        raise
    return member.get_role(role.id) is not None


async def check(client: discord.Client, token: str, group: str) -> Finding:
    """Look for a role without a gateway session, for `sayso doctor`."""
    with translate_errors():
        async with client:
            await client.login(token)
            async for guild in client.fetch_guilds(with_counts=False):
                for role in await guild.fetch_roles():
                    if f"{ROLE}{role.id}" != group or role.is_default():
                        continue
                    if role.mentionable:
                        return Finding("ok", f"{group} is @{role.name} in {guild.name}.")
                    text = f"A card may notify nobody in @{role.name}, which cannot be mentioned."
                    return Finding("warning", text, "Allow anyone to mention it, in its settings.")
    return Finding(
        "problem", f"None of the bot's servers has {group}.", "Copy the role's id again."
    )


def allowed_mentions(part: Part) -> discord.AllowedMentions:
    """Let a message notify its own mentions, and nobody else."""
    allowed = discord.AllowedMentions.none()
    if users := [discord.Object(m.id) for m in part.mentions if not m.is_group]:
        allowed.users = users
    if roles := [discord.Object(m.id.removeprefix(ROLE)) for m in part.mentions if m.is_group]:
        allowed.roles = roles
    return allowed
