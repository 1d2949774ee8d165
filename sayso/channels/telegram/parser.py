"""Parse Telegram messages into `Incoming` values."""

import re
from dataclasses import replace

from sayso.channels import addressing, commands, quotes
from sayso.channels.caches import BoundedCache
from sayso.channels.inbound.multipart import COMMENT_SECONDS
from sayso.channels.port import Incoming, Quote
from sayso.channels.telegram import body
from sayso.runtime.core.values import Address, Json

COMMAND = re.compile(r"(/[A-Za-z0-9_]+)(?:@(\w+))?(?=\s|$)")
ANY_MENTION = re.compile(r"(?<![\w/])@[A-Za-z]\w{3,}")
# The prefix of the `thread` for comments under a Telegram channel's post, which are not a topic.
# The replies to an alert use it too. In a topic, `:` and the topic's id follow the message's id.
COMMENTS = "post"
# The fields that tell who sent a message and where, for when the rest cannot be parsed.
ESSENTIAL_FIELDS = (
    "message_id",
    "date",
    "edit_date",
    "chat",
    "from",
    "is_topic_message",
    "message_thread_id",
)


class MessageParser:
    def __init__(
        self, channel: str, me: Json, heard_bots: frozenset[tuple[str, str]] = frozenset()
    ) -> None:
        self._heard_bots = heard_bots
        self._channel = channel
        self._id = me["id"]
        self._username = me["username"].lower()
        self._mention = re.compile(rf"(?<![\w/])@{re.escape(self._username)}\b ?", re.IGNORECASE)
        # Whether each album was addressed to the bot, in case one of its messages comes late.
        self._albums: BoundedCache[bool] = BoundedCache()
        self._posts: BoundedCache[Quote] = BoundedCache(
            1024
        )  # Channel posts, as their groups show them.
        # Each sender's last message: its id, its time and whether it was addressed to the bot.
        self._comments: BoundedCache[tuple[str, float, bool]] = BoundedCache()

    def read(self, message: Json, *, backlog: bool) -> Incoming | None:
        """Parse a message. Returns None for service messages, bots, and commands for other bots."""
        try:
            return self._read(message, backlog=backlog)
        except Exception as error:
            bare = {key: message[key] for key in ESSENTIAL_FIELDS if key in message}
            text = str(message.get("text") or message.get("caption") or "?")
            incoming = self._read(bare | {"text": text}, backlog=backlog)
            return incoming and replace(incoming, fault=error)

    def _read(self, message: Json, *, backlog: bool) -> Incoming | None:
        sender, thread = message.get("from"), self._thread(message)
        if sender is None or message.get("is_automatic_forward"):
            return None
        if from_bot := bool(sender.get("is_bot")):
            is_heard = (str(message["chat"]["id"]), str(sender["id"])) in self._heard_bots
            if sender["id"] == self._id or not is_heard:
                return None
        text, files, shared = body.read(message)
        if not (text or files or shared):
            return None

        if command := COMMAND.match(text):
            if command[2] and command[2].lower() != self._username:
                return None
            text = command[1] + text[command.end() :]
        text, mentions = self._mention.subn("", text)

        replied = message.get("reply_to_message")
        if replied and "forum_topic_created" in replied:
            replied = None  # Every message in a topic "replies" to the topic's creation.
        answers_us = replied is not None and replied.get("from", {}).get("id") == self._id

        private = message["chat"]["type"] == "private"
        addressed = private or answers_us or bool(command or mentions)
        if album := message.get("media_group_id"):
            addressed = self._albums[album] = addressed or self._albums.get(album, False)
        incoming = Incoming(
            id=str(message["message_id"]),
            address=Address(self._channel, str(message["chat"]["id"]), thread, private),
            user=str(sender["id"]),
            name=body.full_name(sender),
            text=text.strip(),
            sent_at=float(message["date"]),
            addressed=addressed,
            unmentioned=answers_us and not (private or command or mentions),
            for_others=addressing.speaks_to_others(text, ANY_MENTION),
            reply_to=_replied_to(message, replied, ours=answers_us),
            files=files,
            backlog=backlog,
            shared=shared,
            forwards="forward_origin" in message,
            edited_at=float(message["edit_date"]) if "edit_date" in message else None,
        )
        if from_bot:
            return replace(incoming, addressed=False, from_bot=True)
        return incoming if incoming.edited_at else self._with_comment(incoming)

    def post_above(self, comments: Address) -> Quote | None:
        """The post that these comments are under, if the bot has seen it. A bot cannot fetch it."""
        return self._posts.get(f"{comments.chat}/{(comments.thread or '').removeprefix(COMMENTS)}")

    def _with_comment(self, incoming: Incoming) -> Incoming:
        """Link a forward to its comment.

        Telegram sends the comment first, as an ordinary message.
        """
        sender = f"{incoming.address.key}/{incoming.user}"
        if incoming.forwards:
            comment, sent_at, addressed = self._comments.get(sender, ("", 0, False))
            if addressed and 0 <= incoming.sent_at - sent_at <= COMMENT_SECONDS:
                return replace(incoming, comment_id=comment, addressed=True, unmentioned=False)
        else:
            for_us = incoming.addressed and not commands.command_name(incoming)
            self._comments[sender] = incoming.id, incoming.sent_at, for_us
        return incoming

    def _thread(self, message: Json) -> str | None:
        """The message's topic, or the post that it comments on. A plain reply forms no thread."""
        if message.get("is_topic_message"):
            return str(message["message_thread_id"])
        chat, replied = message.get("chat", {}).get("id"), message.get("reply_to_message") or {}
        for post in (message, replied):
            if post.get("is_automatic_forward"):
                key = str(post["message_id"])
                self._posts[f"{chat}/{key}"] = quotes.as_quote(key, _author(post), *body.read(post))
        root = message.get("message_thread_id") or replied.get("message_id")
        # The bot sends replies only under a post, so this test still works after a restart.
        ours = replied.get("from", {}).get("id") == self._id and replied["message_id"] != root
        return f"{COMMENTS}{root}" if ours or f"{chat}/{root}" in self._posts else None


def _author(message: Json) -> str:
    return message.get("sender_chat", {}).get("title") or body.full_name(message.get("from", {}))


def _replied_to(message: Json, replied: Json | None, *, ours: bool) -> Quote | None:
    # The id of a message in another chat could equal a card's id in this chat, so it is not used.
    key = str((replied or message)["message_id"])
    if replied:
        author = _author(replied)
    elif replied := message.get("external_reply"):
        author = body.author_of(replied["origin"])
    elif story := message.get("reply_to_story"):
        author, replied = "someone", {"story": story}
    else:
        return None
    quote = quotes.as_quote(key, author, *body.read(replied))
    part = _quoted_part(message, replied)
    if part and quote.text and part != quote.text:
        part = quotes.lines(
            quote.text, quotes.describe_content("The reply is about this part", part)
        )
    return replace(quote, text=part or quote.text, ours=ours)


def _quoted_part(message: Json, replied: Json) -> str:
    task, option = message.get("reply_to_checklist_task_id"), message.get("reply_to_poll_option_id")
    parts = [
        entry for entry in replied.get("checklist", {}).get("tasks", ()) if entry["id"] == task
    ]
    if option:
        options = replied.get("poll", {}).get("options", ())
        parts += [entry for entry in options if entry["persistent_id"] == option]
    return body.formatted_text(parts[0] if parts else message.get("quote", {}))
