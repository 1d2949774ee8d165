"""Telegram's messages, read into ours."""

import re
from dataclasses import replace

from sayso.channels.caches import Recent
from sayso.channels.files import attachment
from sayso.channels.port import Incoming, Quote
from sayso.channels.telegram.text import blocks_of, text_of
from sayso.runtime.values import Address, Json

COMMAND = re.compile(r"(/[A-Za-z0-9_]+)(?:@(\w+))?(?=\s|$)")
# Each kind, and a name for one that has none. An animation also comes as a `document`.
ATTACHMENTS = {
    "document": "document",
    "photo": "photo.jpg",
    "audio": "audio.mp3",
    "video": "video.mp4",
    "voice": "voice.ogg",
    "video_note": "video.mp4",
    "sticker": "sticker.webp",
}
# Enough to know whose a message is and whom it is for, if the rest cannot be read.
ESSENTIALS = (
    "message_id",
    "date",
    "edit_date",
    "chat",
    "from",
    "is_topic_message",
    "message_thread_id",
)


class Reader:
    def __init__(self, channel: str, me: Json) -> None:
        self._channel = channel
        self._id = me["id"]
        self._username = me["username"].lower()
        self._mention = re.compile(rf"(?<![\w/])@{re.escape(self._username)}\b ?", re.IGNORECASE)
        self._albums: Recent[bool] = Recent()  # Whether each was for us, in case a piece is late.

    def read(self, message: Json, *, backlog: bool) -> Incoming | None:
        """None for a service message, a bot's, and a command that names another bot."""
        try:
            return self._read(message, backlog=backlog)
        except Exception as error:
            bare = {key: message[key] for key in ESSENTIALS if key in message}
            text = str(message.get("text") or message.get("caption") or "?")
            incoming = self._read(bare | {"text": text}, backlog=backlog)
            return incoming and replace(incoming, fault=error)

    def _read(self, message: Json, *, backlog: bool) -> Incoming | None:
        sender = message.get("from")
        if sender is None or sender.get("is_bot") or message.get("is_automatic_forward"):
            return None
        text, files = text_of(message), _files(message)
        if not text and not files:
            return None

        origin = message.get("forward_origin")
        command = None if origin else COMMAND.match(text)
        if command:
            if command[2] and command[2].lower() != self._username:
                return None
            text = command[1] + text[command.end() :]
        text, mentions = (text, 0) if origin else self._mention.subn("", text)

        replied = message.get("reply_to_message")
        if replied and "forum_topic_created" in replied:
            replied = None  # Every message in a topic "replies" to the topic's creation.
        answers_us = replied is not None and replied.get("from", {}).get("id") == self._id

        private = message["chat"]["type"] == "private"
        addressed = private or answers_us or bool(command or mentions)
        if album := message.get("media_group_id"):
            addressed = self._albums[album] = addressed or self._albums.get(album, False)
        topic = str(message["message_thread_id"]) if message.get("is_topic_message") else None
        return Incoming(
            id=str(message["message_id"]),
            address=Address(self._channel, str(message["chat"]["id"]), topic, private),
            user=str(sender["id"]),
            name=full_name(sender),
            text=text.strip(),
            sent_at=float(message["date"]),
            addressed=addressed,
            reply_to=_quote(replied, message.get("quote")) if replied else _foreign(message),
            files=files,
            backlog=backlog,
            forwarded_from=_author(origin) if origin else None,
            edited_at=float(message["edit_date"]) if "edit_date" in message else None,
        )


def full_name(user: Json) -> str:
    return f"{user.get('first_name', '')} {user.get('last_name', '')}".strip()


def _author(origin: Json) -> str:
    chat = origin.get("chat") or origin.get("sender_chat") or {}
    name = origin.get("sender_user_name") or full_name(origin.get("sender_user", {}))
    return chat.get("title") or name or "someone"


def _files(message: Json) -> tuple[Json, ...]:
    if rich := message.get("rich_message"):
        return tuple(file for block in blocks_of(rich) for file in _files(block))
    kind = next((kind for kind in ATTACHMENTS if kind in message), None)
    if kind is None:
        return ()
    file = message[kind]
    if kind == "photo":  # It comes in several sizes.
        file = max(file, key=lambda size: size["width"]) | {"mime_type": "image/jpeg"}
    elif file.get("is_animated") or file.get("is_video"):  # A model can see a sticker's still.
        file = file.get("thumbnail", file)
    name = file.get("file_name") or ATTACHMENTS[kind]
    voice = kind in ("voice", "video_note") and "forward_origin" not in message
    size, media_type = file.get("file_size"), file.get("mime_type")
    return (attachment(name, file["file_id"], size, media_type, voice=voice),)


def _quote(replied: Json, selection: Json | None) -> Quote:
    author = replied.get("sender_chat", {}).get("title") or full_name(replied.get("from", {}))
    return Quote(str(replied["message_id"]), author, text_of(selection or replied), _files(replied))


def _foreign(message: Json) -> Quote | None:
    """What it replies to in another chat or topic. That one's id could be a card's here."""
    if not (replied := message.get("external_reply")):
        return None
    text = text_of(message.get("quote", {}))
    return Quote(str(message["message_id"]), _author(replied["origin"]), text, _files(replied))
