"""Slack's messages and commands, read into ours."""

import asyncio
import re
import time
from dataclasses import replace
from typing import Any

from sayso.channels.caches import Recent
from sayso.channels.port import Incoming, Quote
from sayso.channels.slack.api import Api
from sayso.channels.slack.files import attachments
from sayso.runtime import clock
from sayso.runtime.tasks import end
from sayso.runtime.values import Address, Json

NAME_SECONDS = 1  # Of the three in which an event must be acknowledged.
IMPATIENT_SECONDS = 10  # After a name came too late, no message waits for one for this long.
# Slack allows about 100 lookups a minute. In a larger burst of new speakers the rest would be
# refused anyway, and making those requests would delay every acknowledgement.
LOOKUPS_AT_ONCE = 50
NAMED_MENTIONS = 10  # Any more in one message stay ids, rather than use up the rate limit.
SPOKEN = (None, "file_share", "thread_broadcast", "me_message")  # The subtypes that people write.
RUNNING_TEXT = ("rich_text_section", "rich_text_quote", "rich_text_preformatted")
FOREIGN = {"is_share", "from_url", "app_unfurl_url"}  # An attachment that others wrote has one.
# Enough to know whose a message is and whom it is for, if the rest cannot be read.
ESSENTIALS = ("user", "ts", "thread_ts", "parent_user_id", "bot_id", "subtype")
MENTION = re.compile(r"<@(\w+)")
BRACKETS = re.compile(r"<([^<>|]+)(?:\|([^<>]*))?>")


class Reader:
    def __init__(self, channel: str, api: Api, identity: Json) -> None:
        self._channel = channel
        self._api = api
        self.identity = identity  # The answer to `auth.test`.
        self._me = identity["user_id"]
        self._our_mention = re.compile(rf"<@{self._me}(?:\|[^<>]*)?> ?")
        self._names: Recent[asyncio.Task[str]] = Recent()
        self._asking: set[asyncio.Task[str]] = set()
        self._impatient_until = 0.0

    async def message(self, chat: str, message: Json, *, backlog: bool) -> Incoming | None:
        try:
            return await self._message(chat, message, backlog=backlog)
        except Exception as error:
            bare = {key: message[key] for key in ESSENTIALS if key in message}
            bare["text"] = str(message.get("text"))
            incoming = await self._message(chat, bare, backlog=backlog)
            return incoming and replace(incoming, fault=error)

    async def change(self, chat: str, event: Json, *, backlog: bool) -> Incoming | None:
        """None unless its words or files changed: a link's preview or a reply is reported too."""
        message, earlier = event["message"], event.get("previous_message")
        if earlier is None:
            changed = "edited" in message
        else:
            changed = _substance(message) != _substance(earlier)
        incoming = await self.message(chat, message, backlog=backlog) if changed else None
        if incoming is None:
            return None
        restamped = incoming.edited_at and message["edited"] != (earlier or {}).get("edited")
        return incoming if restamped else replace(incoming, edited_at=float(event["ts"]))

    async def _message(self, chat: str, message: Json, *, backlog: bool) -> Incoming | None:
        user, ts = message.get("user"), message["ts"]
        if user in (None, self._me, "USLACKBOT", "USLACK") or message.get("bot_id"):
            return None
        if message.get("subtype") not in SPOKEN:
            return None

        text, mentions = self._our_mention.subn("", message.get("text", ""))
        names = await self._names_of(user, *MENTION.findall(text)[:NAMED_MENTIONS])
        # In history, a root that has replies names itself as its thread.
        root = message.get("thread_ts") if message.get("thread_ts") != ts else None
        reply_to = None
        if root and message.get("parent_user_id") == self._me:
            reply_to = Quote(root, self.identity["user"], "")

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
            text=_with_tables(_as_typed(text, names), message),
            sent_at=float(ts),
            addressed=private or bool(mentions or reply_to),
            opens_thread=not private and root is None,
            reply_to=_forwarded(message) or reply_to,
            files=attachments(message),
            backlog=backlog,
            edited_at=float(message["edited"].get("ts", ts)) if "edited" in message else None,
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
        text = message.get("text", "")
        if message.get("bot_id"):  # A bot's `text` is often only the notification's summary.
            text = "\n".join(_texts([message.get("blocks"), message.get("attachments")])) or text
        author = message.get("bot_profile", {}).get("name") or message.get("username")
        if not author:
            author = await self.name(message["user"]) if "user" in message else "a bot"
        names = await self._names_of(*MENTION.findall(text)[:NAMED_MENTIONS])
        text = _as_typed(text, names)
        text = text if message.get("bot_id") else _with_tables(text, message)
        return Quote(message["ts"], author, text, attachments(message))

    async def name(self, user: str) -> str:
        return (await self._names_of(user))[user]

    async def _names_of(self, *users: str) -> dict[str, str]:
        """Display names. One that is slow to come is the id for now, and known next time."""
        lookups = {user: self._names.get(user) or self._look_up(user) for user in users}
        pending = [task for task in lookups.values() if task and not task.done()]
        if pending and (began := time.monotonic()) >= self._impatient_until:
            await asyncio.wait(pending, timeout=NAME_SECONDS)
            if (now := time.monotonic()) - began >= NAME_SECONDS:
                self._impatient_until = now + IMPATIENT_SECONDS
        return {user: t.result() if t and t.done() else user for user, t in lookups.items()}

    def _look_up(self, user: str) -> asyncio.Task[str] | None:
        async def ask() -> str:
            try:
                found = (await self._api.call("users.info", user=user))["user"]
                shown = found.get("profile", {}).get("display_name")
                return str(shown or found.get("real_name") or found.get("name") or user)
            except Exception:  # A message is worth more than its sender's name.
                self._names.pop(user, None)
                return user

        if len(self._asking) >= LOOKUPS_AT_ONCE:
            return None
        task = self._names[user] = asyncio.create_task(ask(), name=f"{self._channel} name")
        self._asking.add(task)
        task.add_done_callback(self._asking.discard)
        return task

    async def close(self) -> None:
        await end(self._names.values())


def is_direct(chat: str) -> bool:
    # Mentions, commands and history carry no `channel_type`; the id's first letter tells.
    return chat.startswith("D")


def _substance(message: Json) -> tuple[object, ...]:
    names = [file.get("name") for file in message.get("files", ())]
    return _with_tables(message.get("text", ""), message), names


def _as_typed(text: str, names: dict[str, str]) -> str:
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


def _with_tables(text: str, message: Json) -> str:
    """Cells that are pasted become a table, and `text` leaves that out."""
    own = (one for one in message.get("attachments", ()) if FOREIGN.isdisjoint(one))
    blocks = (block for holder in (message, *own) for block in holder.get("blocks", ()))
    rows = (row for block in blocks if block["type"] == "table" for row in block["rows"])
    lines = (" | ".join(" ".join(_texts(cell)) for cell in row) for row in rows)
    return "\n".join(filter(None, (text, *lines)))


def _forwarded(message: Json) -> Quote | None:
    shared = next((one for one in message.get("attachments", ()) if one.get("is_share")), None)
    if shared is None:
        return None
    author, text = shared.get("author_name") or "someone", _as_typed(shared.get("text") or "", {})
    return Quote(message["ts"], author, text, attachments(shared))


def _texts(node: Any) -> list[str]:
    """The words in blocks and attachments, leaving out buttons."""
    if isinstance(node, list):
        return [text for child in node for text in _texts(child)]
    if not isinstance(node, dict) or node.get("type") == "actions":
        return []
    if node.get("type") in RUNNING_TEXT:
        return ["".join(run.get("text") or run.get("url", "") for run in node["elements"])]
    found: list[str] = []
    for key, value in node.items():
        is_text = isinstance(value, str) and key in ("pretext", "title", "text", "value")
        found += [value] if is_text else _texts(value)
    return found
