"""Parse Slack messages and slash commands into `Incoming` values."""

import asyncio
import re
import time
from dataclasses import replace

from sayso.channels import addressing, quotes
from sayso.channels.caches import BoundedCache
from sayso.channels.port import Incoming, Quote
from sayso.channels.slack import body
from sayso.channels.slack.api import Api
from sayso.runtime.core import clock
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Address, Json

# An event must be acknowledged within three seconds, which these two waits must fit into.
NAME_SECONDS = 1  # For a user's name.
PREVIEW_SECONDS = 1  # For the preview of a linked message.
SKIP_NAMES_SECONDS = 10  # After a name lookup times out, messages wait for no name for this long.
# Slack allows about 100 lookups a minute. In a larger burst of new senders the rest would be
# refused anyway, and making those requests would delay every acknowledgement.
LOOKUPS_AT_ONCE = 50
NAMED_MENTIONS = 10  # Further mentions in one message stay ids, to spare the rate limit.
# The subtypes of the messages that people write.
USER_SUBTYPES = (None, "file_share", "thread_broadcast", "me_message")
# The fields that tell who sent a message and where, for when the rest cannot be parsed.
ESSENTIAL_FIELDS = ("user", "ts", "thread_ts", "parent_user_id", "bot_id", "subtype")
MENTION = re.compile(r"<@(\w+)")
# A mention of a person, a user group or the whole channel.
ANY_MENTION = re.compile(r"<(?:@|!subteam|!here|!channel|!everyone)[^<>]*>")
BRACKETS = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")


class MessageParser:
    def __init__(
        self, channel: str, api: Api, identity: Json, heard_bots: frozenset[tuple[str, str]]
    ) -> None:
        self._heard_bots = heard_bots
        self._channel = channel
        self._api = api
        self.identity = identity  # The answer to `auth.test`.
        self._me = identity["user_id"]
        self._our_mention = re.compile(rf"<@{self._me}(?:\|[^<>]*)?> ?")
        self._names: BoundedCache[asyncio.Task[str]] = BoundedCache()
        self._lookups: set[asyncio.Task[str]] = set()
        self._skip_names_until = 0.0
        # Each is resolved with a message once its preview arrives.
        self._previews: BoundedCache[asyncio.Future[Json]] = BoundedCache(64)

    async def message(self, chat: str, message: Json, *, backlog: bool) -> Incoming | None:
        try:
            return await self._message(chat, message, backlog=backlog)
        except Exception as error:
            bare = {key: message[key] for key in ESSENTIAL_FIELDS if key in message}
            bare["text"] = str(message.get("text"))
            incoming = await self._message(chat, bare, backlog=backlog)
            return incoming and replace(incoming, fault=error)

    async def add_preview(self, chat: str, message: Json) -> Json:
        """Add the preview of a linked Slack message to a new message, if it arrives in time."""
        if message.get("bot_id") or not body.awaits_preview(message):
            return message
        later = self._preview(chat, message["ts"])
        await asyncio.wait([later], timeout=PREVIEW_SECONDS)
        return message | {"attachments": later.result()["attachments"]} if later.done() else message

    def _preview(self, chat: str, ts: str) -> asyncio.Future[Json]:
        if (key := f"{chat}/{ts}") not in self._previews:
            self._previews[key] = asyncio.get_running_loop().create_future()
        return self._previews[key]

    async def change(self, chat: str, event: Json, *, backlog: bool) -> Incoming | None:
        """Parse a `message_changed` event. Returns None unless the text or the files changed.

        Slack also sends this event when a link gets its preview, and when a message gets a reply.
        """
        message, earlier = event["message"], event.get("previous_message")
        previews = message.get("attachments") and body.PERMALINK.search(message.get("text") or "")
        if previews and not (later := self._preview(chat, message["ts"])).done():
            later.set_result(message)
        if earlier is None:
            changed = "edited" in message
        else:
            changed = _text_and_files(message) != _text_and_files(earlier)
        incoming = await self.message(chat, message, backlog=backlog) if changed else None
        if incoming is None:
            return None
        restamped = incoming.edited_at and message["edited"] != (earlier or {}).get("edited")
        return incoming if restamped else replace(incoming, edited_at=float(event["ts"]))

    async def _message(self, chat: str, message: Json, *, backlog: bool) -> Incoming | None:
        user, ts = message.get("user"), message["ts"]
        if user in (None, self._me, "USLACKBOT", "USLACK") or message.get("bot_id"):
            return self._bot_message(chat, message, backlog=backlog)
        if message.get("subtype") not in USER_SUBTYPES:
            return None

        text, files, shared = body.read(message)
        text, mentions = self._our_mention.subn("", text)
        mentioned = MENTION.findall(quotes.with_shared(text, shared))
        names = await self._names_of(user, *mentioned[:NAMED_MENTIONS])
        # In history, a root message that has replies names itself as its thread.
        root = message.get("thread_ts") if message.get("thread_ts") != ts else None
        reply_to = None
        if root and message.get("parent_user_id") == self._me:
            reply_to = Quote(root, self.identity["user"], "", ours=True)

        private = is_direct(chat)
        if private:
            address = Address(self._channel, user, root, private=True)
        else:
            address = Address(self._channel, chat, root or ts)
        return Incoming(
            id=ts,
            address=address,
            user=user,
            name=names[user],
            text=_as_typed(text, names),
            sent_at=float(ts),
            addressed=private or bool(mentions or reply_to),
            unmentioned=bool(reply_to) and not (private or mentions),
            for_others=addressing.speaks_to_others(text, ANY_MENTION),
            opens_thread=not private and root is None,
            reply_to=reply_to,
            files=files,
            shared=tuple(replace(quote, text=_as_typed(quote.text, names)) for quote in shared),
            forwards=body.forwards(message),
            backlog=backlog,
            edited_at=float(message["edited"].get("ts", ts)) if "edited" in message else None,
        )

    def _bot_message(self, chat: str, message: Json, *, backlog: bool) -> Incoming | None:
        """Parse another bot's message outside a thread, if a trigger names one of its ids."""
        user, bot_id, ts = message.get("user"), message.get("bot_id"), message["ts"]
        ids = (bot_id, user, message.get("app_id"))
        bot = next((each for each in ids if (chat, each) in self._heard_bots), None)
        is_ours = user == self._me or (bot_id and bot_id == self.identity.get("bot_id"))
        is_post = message.get("subtype") in (*USER_SUBTYPES, "bot_message")
        if bot is None or is_ours or not is_post or message.get("thread_ts", ts) != ts:
            return None
        return Incoming(
            id=ts,
            address=Address(self._channel, chat, ts),
            user=bot,
            name=bot,
            text=_as_typed(quotes.as_quote(ts, bot, *body.read(message)).text, {}),
            sent_at=float(ts),
            addressed=False,
            opens_thread=True,
            backlog=backlog,
            edited_at=float(message["edited"].get("ts", ts)) if "edited" in message else None,
            from_bot=True,
        )

    async def command(self, command: Json) -> Incoming:
        user, chat = command["user_id"], command["channel_id"]
        names = await self._names_of(user)
        name, rest = command["command"], _as_typed(command.get("text", ""), names)
        text = "/" + (rest.lstrip("/!") or "help") if name == "/sayso" else f"{name} {rest}"
        private = is_direct(chat)
        return Incoming(
            id=command["trigger_id"],
            address=Address(self._channel, user if private else chat, private=private),
            user=user,
            name=names[user],
            text=text.strip(),
            sent_at=clock.now(),  # A command carries no time.
            addressed=True,
            in_history=False,
        )

    async def quote(self, message: Json) -> Quote:
        author = message.get("bot_profile", {}).get("name") or message.get("username")
        if not author:
            author = await self.name(message["user"]) if "user" in message else "a bot"
        quote = quotes.as_quote(message["ts"], author, *body.read(message))
        names = await self._names_of(*MENTION.findall(quote.text)[:NAMED_MENTIONS])
        text, ours = _as_typed(quote.text, names), message.get("user") == self._me
        return replace(quote, text=text, sent_at=float(message["ts"]), ours=ours)

    async def name(self, user: str) -> str:
        return (await self._names_of(user))[user]

    async def _names_of(self, *users: str) -> dict[str, str]:
        """Look up display names. If a lookup is slow, the id is used now and the name next time."""
        lookups = {user: self._names.get(user) or self._look_up(user) for user in users}
        pending = [task for task in lookups.values() if task and not task.done()]
        if pending and (began := time.monotonic()) >= self._skip_names_until:
            await asyncio.wait(pending, timeout=NAME_SECONDS)
            if (now := time.monotonic()) - began >= NAME_SECONDS:
                self._skip_names_until = now + SKIP_NAMES_SECONDS
        return {user: t.result() if t and t.done() else user for user, t in lookups.items()}

    def _look_up(self, user: str) -> asyncio.Task[str] | None:
        async def ask() -> str:
            try:
                found = (await self._api.call("users.info", user=user))["user"]
                shown = found.get("profile", {}).get("display_name")
                return str(shown or found.get("real_name") or found.get("name") or user)
            except Exception:  # Use the id rather than lose the message.
                self._names.pop(user, None)
                return user

        if len(self._lookups) >= LOOKUPS_AT_ONCE:
            return None
        task = self._names[user] = asyncio.create_task(ask(), name=f"{self._channel} name")
        self._lookups.add(task)
        task.add_done_callback(self._lookups.discard)
        return task

    async def close(self) -> None:
        await cancel_and_wait(self._names.values())


def is_direct(chat: str) -> bool:
    # Mentions, commands and history have no `channel_type`, so use the id's first letter.
    return chat.startswith("D")


def _text_and_files(message: Json) -> tuple[object, ...]:
    text, files, _ = body.read(message)
    return text, [file["name"] for file in files]


def _as_typed(text: str, names: dict[str, str]) -> str:
    """Convert Slack's markup for mentions and links back to the text that a person would type."""

    def readable(match: re.Match[str]) -> str:
        target, label = match[1], match[2]
        sign, rest = target[0], target[1:]
        if sign in "@#":
            return sign + (names.get(rest) or label or rest)
        if sign == "!":
            return label or f"@{rest}"
        if label and target.endswith((f"//{label}", f":{label}")):
            return label  # Slack made the link out of a bare domain or address.
        return f"{label} ({target})" if label and label != target else target

    text = BRACKETS.sub(readable, text)
    return text.replace("&lt;", "<").replace("&gt;", ">").replace("&amp;", "&").strip()
