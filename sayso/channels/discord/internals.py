"""The uses of discord.py's undocumented interface, for which it has no public alternative.

`pyproject.toml` caps the library's version because of these, and because `Connection` overrides
`Client.dispatch`. Each fails with an error if the library renames what it uses.
"""

import discord
import yarl
from discord.gateway import DiscordWebSocket
from discord.http import Route

from sayso.channels.sdk_attributes import replace_attribute

API_BASE = Route.BASE
GATEWAY_URL = str(DiscordWebSocket.DEFAULT_GATEWAY)
MAX_GUILDS = 200  # The largest page that Discord returns.


def set_api_base(url: str) -> None:
    """Set the API's address. It applies to every discord.py client in the process."""
    replace_attribute(Route, "BASE", url)


def set_gateway_url(url: str) -> None:
    """Set the gateway's address. It applies to every discord.py client in the process."""
    replace_attribute(DiscordWebSocket, "DEFAULT_GATEWAY", yarl.URL(url))


async def fetch_gateway_url(client: discord.Client) -> str:
    """Ask the API for its gateway's address, which `discord.Client` never does."""
    _, url, _ = await client.http.get_bot_gateway()
    return url


async def fetch_guild_permissions(client: discord.Client) -> list[tuple[str, discord.Permissions]]:
    """Each guild's name and the bot's permissions in it, which `fetch_guilds` discards."""
    guilds = await client.http.get_guilds(MAX_GUILDS, with_counts=False)
    return [
        (guild["name"], discord.Permissions(int(guild.get("permissions", 0)))) for guild in guilds
    ]


async def open_direct_chat(client: discord.Client, user_id: int) -> tuple[int, int]:
    """A direct chat's id and its last message's id, which `create_dm` discards. 0 means none."""
    channel = await client.http.start_private_message(user_id)
    return int(channel["id"]), int(channel.get("last_message_id") or 0)


def can_resume(client: discord.Client) -> bool:
    """Whether the library will resume the gateway session after a disconnect."""
    return client.ws is not None and client.ws.session_id is not None
