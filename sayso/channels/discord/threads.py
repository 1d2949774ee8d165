"""Threads, which we open only when there is something to show in one.

A thread shares its id with the message that it starts at, so it has an address before it exists.
"""

from contextlib import suppress

from sayso.channels.discord import parser
from sayso.channels.discord.connection import Connection
from sayso.channels.discord.errors import Refused
from sayso.channels.port import MessageGone


async def unopened(client: Connection, chat: int, thread: int) -> str | None:
    """The text of the thread's first message, if that is all there is of it yet."""
    async with client.calling():
        await client.described.wait()
    if client.get_channel(thread):
        return None
    # The gateway leaves out archived threads, so ask. A thread may also have no first message.
    with suppress(Refused, MessageGone):
        async with client.calling():
            root = await client.http.get_message(chat, thread)
        return None if "thread" in root else root["content"]
    return None


async def ensure(client: Connection, chat: int, thread: int) -> bool:
    """Open the thread if need be, and say whether it now exists."""
    text = await unopened(client, chat, thread)
    if text is not None:
        with suppress(Refused, MessageGone):  # We lack the right, or someone was quicker.
            async with client.calling():
                await client.http.start_thread_with_message(
                    chat, thread, name=parser.title(text), auto_archive_duration=1440
                )
            return True
    with suppress(Refused):
        async with client.calling():
            return bool(client.get_channel(thread) or await client.fetch_channel(thread))
    return False
