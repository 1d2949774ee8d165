"""What can be wrong with a Discord bot. The gateway is not joined, so no session is spent."""

from collections.abc import AsyncIterator

import discord

from sayso.channels.discord.errors import translated
from sayso.channels.port import Misconfigured
from sayso.runtime.core.diagnostics import Finding

RIGHTS = {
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
        with translated():
            async with client:
                await client.login(token)
                guilds = await client.http.get_guilds(200, with_counts=False)
    except Misconfigured:
        fix = "On the portal's Bot page, choose Reset Token. It is not the client secret."
        yield Finding("problem", "Discord refused the token.", fix, key="token")
        return
    assert client.user and client.application  # Set by logging in.
    app = client.application
    portal = f"https://discord.com/developers/applications/{app.id}"
    rights = discord.Permissions(**dict.fromkeys(RIGHTS, True))
    invite = discord.utils.oauth_url(app.id, permissions=rights)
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
    for guild in guilds:
        held = discord.Permissions(int(guild.get("permissions", 0)))
        missing = [label for right, label in RIGHTS.items() if not getattr(held, right)]
        if missing and not held.administrator:
            text = f"In {guild['name']}, its roles lack {', '.join(missing)}."
            yield Finding("warning", text, "Open the link above, and choose that server again.")
