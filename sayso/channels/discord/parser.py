"""Parse Discord messages into `Incoming` values, and join forwards with their comments."""

import asyncio
import re
from collections.abc import Collection
from dataclasses import replace
from datetime import UTC, datetime

import discord

from sayso.channels import addressing, commands, quotes
from sayso.channels.discord import body
from sayso.channels.inbound import multipart
from sayso.channels.port import Incoming, Quote
from sayso.runtime.core.values import Address, Json

FORWARD_WAIT_SECONDS = 1
USER_MESSAGE_TYPES = (discord.MessageType.default, discord.MessageType.reply)
MENTION = re.compile(r"<(@[!&]?|#)(\d+)>( ?)")
ANY_MENTION = re.compile(r"<@[!&]?\d+>|@here\b|@everyone\b")
TIME = re.compile(r"<t:(\d{1,11})(?::[A-Za-z])?>")


def is_from_person(message: discord.Message) -> bool:
    # Without the Message Content intent, most messages arrive empty.
    content = (
        message.content or message.attachments or message.stickers or message.message_snapshots
    )
    # An edit that removes the mention also empties the message, and must still stop its run.
    return (
        message.type in USER_MESSAGE_TYPES
        and not message.author.bot
        and any(
            (content, message.poll, message.embeds, body.components(message), message.edited_at)
        )
    )


def read_bot(
    message: discord.Message, place: Address, me: int, heard: Collection[tuple[str, str]]
) -> Incoming | None:
    """Parse another bot's message, if it is among the `heard` pairs of a chat and a bot."""
    author = message.author
    if not author.bot or author.id == me or (place.chat, str(author.id)) not in heard:
        return None
    if message.type != discord.MessageType.default:  # This leaves out replies.
        return None
    return replace(read(message, place, me, backlog=False), addressed=False, from_bot=True)


def read(message: discord.Message, place: Address, me: int, *, backlog: bool) -> Incoming:
    """Parse a message. `place` is the chat or thread that contains it."""
    try:
        return _read(message, place, me, backlog=backlog)
    except Exception as error:
        return replace(_essentials(message, place, me, backlog=backlog), fault=error)


def _essentials(message: discord.Message, place: Address, me: int, *, backlog: bool) -> Incoming:
    """A message's sender and address without its content, which may not be parseable."""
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
        ours.add(role.id)  # The role has the bot's name, so people often mention it by mistake.
    mentioned = not ours.isdisjoint([*message.raw_mentions, *message.raw_role_mentions])

    replied = message.reference.resolved if message.reference else None
    if not isinstance(replied, discord.Message):
        replied = None
    answers_us = replied is not None and replied.author.id == me
    # A reply to another bot's alert, or to one's own message, is addressed to no colleague.
    answers_colleague = replied is not None and not (
        replied.author.bot or replied.author.id == message.author.id
    )

    text, files, shared = body.read(message)
    return replace(
        _essentials(message, place, me, backlog=backlog),
        text=_readable(text, message, without=ours),
        addressed=place.private or mentioned or answers_us,
        unmentioned=answers_us and not (place.private or mentioned),
        for_others=not mentioned
        and (answers_colleague or addressing.speaks_to_others(message.content, ANY_MENTION)),
        reply_to=quote(replied, me) if replied else None,
        files=files,
        shared=tuple(replace(other, text=_readable(other.text, message)) for other in shared),
        forwards=bool(message.message_snapshots),
    )


def quote(message: discord.Message, me: int | None = None) -> Quote:
    whole = quotes.as_quote(str(message.id), message.author.display_name, *body.read(message))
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
        # Mentions in an embed or a forward are not listed.
        guild = None if target in names else message.guild
        if known := guild and (guild.get_role(target) or guild.get_channel_or_thread(target)):
            return f"{match[1][0]}{known.name}{match[3]}"
        return names[target] + match[3] if target in names else match[0]

    def date(match: re.Match[str]) -> str:
        return f"{datetime.fromtimestamp(int(match[1]), UTC):%Y-%m-%d %H:%M:%S} UTC"

    return TIME.sub(date, MENTION.sub(replace, text)).strip()


def _is_comment(incoming: Incoming, forward: Incoming) -> bool:
    soon = 0 <= incoming.sent_at - forward.sent_at <= multipart.COMMENT_SECONDS
    apart = incoming.forwards or incoming.reply_to or commands.command_name(incoming)
    return forward.forwards and incoming.user == forward.user and soon and not apart


def with_comments(history: list[Incoming]) -> list[Incoming]:
    """Join each forward in a history with the comment that follows it."""
    joined: list[Incoming] = []
    for incoming in history:
        if joined and not joined[-1].pieces and _is_comment(incoming, joined[-1]):
            incoming = multipart.join([joined.pop(), incoming])
        joined.append(incoming)
    return joined


class ForwardJoiner:
    """Holds a live forward for a moment, in case a comment follows.

    Discord's apps post a forward and its comment as two messages, the forward first.
    """

    def __init__(self) -> None:
        self._held: dict[tuple[int, str], tuple[Incoming, asyncio.Future[Incoming]]] = {}

    async def gather(self, channel: int, incoming: Incoming) -> Incoming | None:
        """Return the message to pass on, or None for a comment, which goes with its forward."""
        if incoming.edited_at:
            return incoming
        sender = channel, incoming.user
        if (held := self._held.pop(sender, None)) and _is_comment(incoming, held[0]):
            held[1].set_result(incoming)
            return None
        if not incoming.forwards:
            return incoming
        comment: asyncio.Future[Incoming] = asyncio.get_running_loop().create_future()
        held = self._held[sender] = incoming, comment
        try:
            await asyncio.wait([comment], timeout=FORWARD_WAIT_SECONDS)
        finally:
            if self._held.get(sender) is held:
                del self._held[sender]
        return multipart.join([incoming, comment.result()]) if comment.done() else incoming
