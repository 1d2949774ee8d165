"""`sayso doctor`'s checks of a Discord bot. They open no gateway session, as those are rationed."""

from collections.abc import AsyncIterator

import discord

from sayso.channels.discord import internals
from sayso.channels.discord.errors import translate_errors
from sayso.channels.port import Misconfigured
from sayso.runtime.core.diagnostics import Finding

PERMISSIONS = {
    "view_channel": "View Channels",
    "send_messages": "Send Messages",
    "read_message_history": "Read Message History",
    "attach_files": "Attach Files",
    "create_public_threads": "Create Public Threads",
    "send_messages_in_threads": "Send Messages in Threads",
}


def may_read_content(flags: discord.ApplicationFlags) -> bool:
    return flags.gateway_message_content or flags.gateway_message_content_limited


async def check(client: discord.Client, token: str) -> AsyncIterator[Finding]:
    try:
        with translate_errors():
            async with client:
                await client.login(token)
                guilds = await internals.fetch_guild_permissions(client)
    except Misconfigured:
        fix = "On the portal's Bot page, choose Reset Token. It is not the client secret."
        yield Finding("problem", "Discord refused the token.", fix, key="token")
        return
    assert client.user and client.application  # Set by logging in.
    app = client.application
    portal = f"https://discord.com/developers/applications/{app.id}"
    permissions = discord.Permissions(**dict.fromkeys(PERMISSIONS, True))
    invite = discord.utils.oauth_url(app.id, permissions=permissions)
    yield Finding("ok", f"The token is {client.user.display_name}'s. To invite it: {invite}")
    if not may_read_content(app.flags):
        yield Finding(
            "warning",
            "Message Content Intent is off, so the bot reads only direct messages and mentions.",
            f"Turn it on at {portal}/bot",
        )
    if app.interactions_endpoint_url:
        yield Finding(
            "problem",
            "Clicks and commands go to an Interactions Endpoint URL, so Sayso gets none.",
            f"Empty that field at {portal}/information",
        )
    if not guilds:
        text = "The bot is in no server yet, so nobody can find it."
        yield Finding("warning", text, "Open the link above, and choose a server.")
    for guild_name, held in guilds:
        missing = [
            label for permission, label in PERMISSIONS.items() if not getattr(held, permission)
        ]
        if missing and not held.administrator:
            text = f"In {guild_name}, its roles lack {', '.join(missing)}."
            yield Finding("warning", text, "Open the link above, and choose that server again.")
