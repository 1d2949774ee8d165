"""Discord's messages, read into ours."""

import re
from dataclasses import replace

import discord

from sayso.channels.files import attachment, second_hand
from sayso.channels.port import Incoming, Quote
from sayso.runtime.values import Address, Json

SPOKEN = (discord.MessageType.default, discord.MessageType.reply)
MENTION = re.compile(r"<(@[!&]?|#)(\d+)>( ?)")


def is_from_person(message: discord.Message) -> bool:
    # Without the Message Content intent, most messages arrive with nothing in them.
    said = message.content or message.attachments or message.stickers or message.message_snapshots
    # An edit that takes the mention out empties a message too, and has to stop its run.
    return (
        message.type in SPOKEN
        and not message.author.bot
        and any((said, message.poll, message.edited_at))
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

    return replace(
        _essentials(message, place, me, backlog=backlog),
        text=_readable(message, without=ours) or _in_words(message),
        addressed=place.private or mentioned or answers_us,
        reply_to=quote(replied) if replied else _forwarded(message),
        files=attachments(message),
    )


def _in_words(message: discord.Message) -> str:
    """For a message that has no text."""
    if poll := message.poll:
        return f"[Poll: {poll.question} {' / '.join(answer.text for answer in poll.answers)}]"
    return " ".join(f":{sticker.name}:" for sticker in message.stickers)


def attachments(message: discord.Message) -> tuple[Json, ...]:
    """Its files, forwarded ones too, and those of its stickers that are pictures."""

    def record(file: discord.Attachment) -> Json:
        voice = file.is_voice_message()
        found = attachment(file.filename, file.url, file.size, file.content_type, voice=voice)
        return found | {"origin": [str(message.channel.id), str(message.id)]}  # To renew `ref`.

    found = [record(file) for file in message.attachments]
    found += [second_hand(record(a)) for one in message.message_snapshots for a in one.attachments]
    found += [
        attachment(f"{sticker.name}.{sticker.format.file_extension}", sticker.url, None, None)
        for sticker in message.stickers
        if sticker.format is not discord.StickerFormatType.lottie
    ]
    return tuple(found)


def quote(message: discord.Message) -> Quote:
    lines: list[str | None] = [_readable(message, without=set())]
    if message.author.bot:  # Alerts and reports usually come as embeds.
        for embed in message.embeds:
            lines += [embed.title, embed.description]
            lines += [f"{field.name}: {field.value}" for field in embed.fields]
    text = "\n".join(filter(None, lines))
    return Quote(str(message.id), message.author.display_name, text, attachments(message))


def _forwarded(message: discord.Message) -> Quote | None:
    if not message.message_snapshots:
        return None
    return Quote(str(message.id), "someone", message.message_snapshots[0].content)


def title(content: str) -> str:
    """A name for the thread that starts with this text."""
    words = " ".join(MENTION.sub("", content).split())
    return words[:50] or "Conversation"  # The limit is 100, and an emoji may count as two.


def _readable(message: discord.Message, *, without: set[int]) -> str:
    names = {user.id: f"@{user.display_name}" for user in message.mentions}
    names |= {role.id: f"@{role.name}" for role in message.role_mentions}
    names |= {channel.id: f"#{channel.name}" for channel in message.channel_mentions}

    def replace(match: re.Match[str]) -> str:
        target = int(match[2])
        if target in without:
            return ""
        return names[target] + match[3] if target in names else match[0]

    return MENTION.sub(replace, message.content).strip()
