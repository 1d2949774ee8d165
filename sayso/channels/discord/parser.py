"""Discord's messages, read into ours."""

import re
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime

import discord

from sayso.channels import quotes
from sayso.channels.discord import body
from sayso.channels.port import Incoming, Quote
from sayso.runtime.core.values import Address, Json

SPOKEN = (discord.MessageType.default, discord.MessageType.reply)
MENTION = re.compile(r"<(@[!&]?|#)(\d+)>( ?)")
TIME = re.compile(r"<t:(\d{1,11})(?::[A-Za-z])?>")


def is_from_person(message: discord.Message) -> bool:
    # Without the Message Content intent, most messages arrive with nothing in them.
    said = message.content or message.attachments or message.stickers or message.message_snapshots
    # An edit that takes the mention out empties a message too, and has to stop its run.
    return (
        message.type in SPOKEN
        and not message.author.bot
        and any((said, message.poll, message.embeds, body.components(message), message.edited_at))
    )


def read(message: discord.Message, place: Address, me: int, *, backlog: bool) -> Incoming:
    """`place` is the chat or thread in which the message stands."""
    try:
        return _read(message, place, me, backlog=backlog)
    except Exception as error:
        return replace(_essentials(message, place, me, backlog=backlog), fault=error)


def _essentials(message: discord.Message, place: Address, me: int, *, backlog: bool) -> Incoming:
    """Whose a message is, and whom it is for."""
    opens_thread = not place.private and place.thread is None
    return Incoming(
        id=str(message.id),
        address=Address(place.channel, place.chat, str(message.id)) if opens_thread else place,
        user=str(message.author.id),
        name=message.author.display_name,
        text="",
        sent_at=message.created_at.timestamp(),
        addressed=place.private or any(user.id == me for user in message.mentions),
        opens_thread=opens_thread,
        backlog=backlog,
        edited_at=message.edited_at.timestamp() if message.edited_at else None,
    )


def _read(message: discord.Message, place: Address, me: int, *, backlog: bool) -> Incoming:
    ours = {me}
    if message.guild and (role := message.guild.self_role):
        ours.add(role.id)  # It bears the bot's name, so people often pick it by mistake.
    mentioned = not ours.isdisjoint([*message.raw_mentions, *message.raw_role_mentions])

    replied = message.reference.resolved if message.reference else None
    if not isinstance(replied, discord.Message):
        replied = None
    answers_us = replied is not None and replied.author.id == me

    text, files, shared = body.read(message)
    return replace(
        _essentials(message, place, me, backlog=backlog),
        text=_readable(text, message, without=ours),
        addressed=place.private or mentioned or answers_us,
        reply_to=quote(replied, me) if replied else None,
        files=files,
        shared=tuple(replace(one, text=_readable(one.text, message)) for one in shared),
        forwards=bool(message.message_snapshots),
    )


def quote(message: discord.Message, me: int | None = None) -> Quote:
    whole = quotes.whole(str(message.id), message.author.display_name, *body.read(message))
    text, sent_at = _readable(whole.text, message), message.created_at.timestamp()
    return replace(whole, text=text, sent_at=sent_at, ours=message.author.id == me)


def attachments(message: discord.Message) -> tuple[Json, ...]:
    return quote(message).files


def title(content: str) -> str:
    """A name for the thread that starts with this text."""
    words = " ".join(MENTION.sub("", content).split())
    return words[:50] or "Conversation"  # The limit is 100, and an emoji may count as two.


def _readable(text: str, message: discord.Message, *, without: Collection[int] = ()) -> str:
    names = {user.id: f"@{user.display_name}" for user in message.mentions}
    names |= {role.id: f"@{role.name}" for role in message.role_mentions}
    names |= {channel.id: f"#{channel.name}" for channel in message.channel_mentions}

    def replace(match: re.Match[str]) -> str:
        target = int(match[2])
        if target in without:
            return ""
        guild = None if target in names else message.guild  # As in an embed or a forward.
        if known := guild and (guild.get_role(target) or guild.get_channel_or_thread(target)):
            return f"{match[1][0]}{known.name}{match[3]}"
        return names[target] + match[3] if target in names else match[0]

    def date(match: re.Match[str]) -> str:
        return f"{datetime.fromtimestamp(int(match[1]), UTC):%Y-%m-%d %H:%M:%S} UTC"

    return TIME.sub(date, MENTION.sub(replace, text)).strip()
