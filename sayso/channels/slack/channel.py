"""The Slack channel, which sends and edits messages and reads the history of conversations."""

import asyncio
import math
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

from sayso.channels.caches import BoundedCache
from sayso.channels.markup import Part
from sayso.channels.markup.slack import render
from sayso.channels.port import (
    Abilities,
    ChannelError,
    Incoming,
    MessageGone,
    Quote,
    RateLimited,
    Receiver,
)
from sayso.channels.slack import chat_discovery, checks, files, forms, group_chats
from sayso.channels.slack.api import PAGE, Api, SlackRefused
from sayso.channels.slack.blocks import NO_PREVIEWS, content, has_links
from sayso.channels.slack.command_responder import NOT_A_MEMBER, RESPONSE, CommandResponder
from sayso.channels.slack.connection import SlackConnection, SlackWebhook
from sayso.channels.slack.parser import MessageParser
from sayso.channels.webhook import WebhookChannel
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.values import Address, Button, File, Json, Mention

WORKING_REACTION = "eyes"
TIMESTAMP = re.compile(r"\d+\.\d+")


class SlackChannel(WebhookChannel):
    # `chat.update` allows 50 calls a minute for the whole workspace, and final answers and
    # settled cards need their share.
    abilities = Abilities(
        typing_seconds=math.inf,
        preview_seconds=1.5,
        group_preview_seconds=1.5,
        courtesies_per_minute=35,
        upload_bytes=2**30,
        catches_up=True,
        searches_per_minute=20,  # Of the 50 that `conversations.history` allows.
        thread_reads_per_minute=20,  # Of the 50 that `conversations.replies` allows.
        answers_clicks_with_messages=True,
        forms=forms.LIMITS,
        reads_history=True,
        mentions=True,
    )

    def __init__(
        self,
        name: str,
        *,
        bot_token: str,
        app_token: str = "",
        signing_secret: str | None = None,
        api_base: str | None = None,
        proxy: str | None = None,
    ) -> None:
        self.name = name
        self._api = Api(bot_token, app_token, api_base, proxy)
        self.hook = SlackWebhook(signing_secret) if signing_secret else None
        self._responder = CommandResponder(self._api)
        self._parser: MessageParser | None = None
        self._direct: BoundedCache[str] = (
            BoundedCache()
        )  # The direct conversation's id, by user id.
        self._uploads: BoundedCache[str] = (
            BoundedCache()
        )  # The id of the last file uploaded, by send key.

    async def listen(self, receiver: Receiver) -> None:
        parser = await self._identify()
        connection = SlackConnection(self._api, parser, receiver, self._direct, self._responder)
        await (connection.serve(self.hook) if self.hook else connection.run())

    async def _identify(self) -> MessageParser:
        if self._parser is None:
            identity = await self._api.call("auth.test")
            self._parser = MessageParser(self.name, self._api, identity, self.heard_bots)
        return self._parser

    async def _conversation(self, address: Address) -> str:
        if not address.private:
            return address.chat
        if address.chat not in self._direct:
            opened = await self._api.call("conversations.open", users=address.chat)
            self._direct[address.chat] = opened["channel"]["id"]
        return self._direct[address.chat]

    def render(self, markdown: str) -> list[Part]:
        return render(markdown)

    def render_with_mentions(self, markdown: str, mentions: Sequence[Mention]) -> list[Part]:
        return render(markdown, mentions)

    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        chat = await self._conversation(address)
        metadata = {"event_type": "sayso_message", "event_payload": {"key": key}}
        for earlier in (
            (await self._recent_messages(chat, address.thread) or ()) if doubtful else ()
        ):
            if earlier.get("metadata") == metadata:
                with suppress(MessageGone):
                    if self.can_edit_in(part):
                        await self.edit(address, earlier["ts"], part, buttons)
                        return str(earlier["ts"])
                    await self.delete(address, earlier["ts"])
        fields = NO_PREVIEWS | content(part, buttons)
        try:
            posted = await self._api.call(
                "chat.postMessage",
                channel=chat,
                thread_ts=address.thread,
                metadata=metadata,
                **fields,
            )
        except SlackRefused as refusal:
            outside = refusal.code in NOT_A_MEMBER and not address.thread
            if outside and await self._responder.respond(chat, fields):
                return RESPONSE
            raise
        return str(posted["ts"])

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str:
        chat = await self._conversation(address)
        # A file has no metadata, so this does not survive a restart.
        if tried := self._uploads.get(key):
            shown = await self._recent_messages(chat, address.thread) or ()
            if any(file["id"] == tried for message in shown for file in message.get("files", ())):
                return tried
        self._uploads[key] = await files.upload(self._api, file.name, data)
        await files.share(self._api, self._uploads[key], file.name, chat, address.thread)
        return self._uploads[key]

    async def copies(self, address: Address, content: Part | File) -> list[str] | None:
        shown = await self._recent_messages(await self._conversation(address), address.thread)
        if shown is None or isinstance(content, Part):  # `send` finds a text by its metadata.
            return None if shown is None else []
        me = (await self._identify()).identity["user_id"]
        ours = (file for m in shown if m.get("user") == me for file in m.get("files", ()))
        same = (content.name, content.size)
        return [file["id"] for file in ours if (file.get("name"), file.get("size")) == same]

    def can_edit_in(self, part: Part) -> bool:
        return not has_links(part)

    async def is_open_thread(self, address: Address) -> bool:
        return True  # Slack has no private threads.

    async def download(self, attachment: Json, limit: int) -> bytes:
        return await files.download(self._api, attachment, limit)

    async def _recent_messages(self, chat: str, thread: str | None) -> list[Json] | None:
        """A whole thread or a chat's latest page, in which to look for the bot's own messages."""
        query: Json = {"channel": chat, "include_all_metadata": True}
        try:
            if thread:
                replies = self._api.paginate(
                    "conversations.replies", "messages", ts=thread, **query
                )
                return [message async for message in replies]
            page = await self._api.call("conversations.history", limit=PAGE, **query)
            return list(page["messages"])
        except SlackRefused:
            # The bot may not read this chat. A duplicate is better than a lost message.
            return None

    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        chat = await self._conversation_for_edit(address, message_id)
        # Slack documents no way to turn previews off in an edit, so an edit carries no link.
        fields = NO_PREVIEWS | content(part, buttons, links=False)
        try:
            await self._api.call("chat.update", channel=chat, ts=message_id, **fields)
        except RateLimited as limit:  # Slack limits each method separately.
            limit.edits_only = True
            raise

    async def delete(self, address: Address, message_id: str) -> None:
        chat = await self._conversation_for_edit(address, message_id)
        await self._api.call("chat.delete", channel=chat, ts=message_id)

    async def _conversation_for_edit(self, address: Address, message_id: str) -> str:
        if message_id == RESPONSE:
            raise MessageGone("the answer to a command cannot be changed")
        return await self._conversation(address)

    async def link_to(self, address: Address) -> str | None:
        if not address.thread:
            return f"https://slack.com/app_redirect?channel={address.chat}"
        where = {"channel": address.chat, "message_ts": address.thread}
        return str((await self._api.call("chat.getPermalink", **where))["permalink"])

    async def group_members(self, group: str) -> list[str]:
        return list((await self._api.call("usergroups.users.list", usergroup=group))["users"])

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        if not TIMESTAMP.fullmatch(message_id):
            return  # A slash command leaves no message to react to.
        chat = await self._conversation(address)
        if address.thread:
            # This status exists only in threads, and ends after two minutes or with our next
            # message. The reaction is therefore added too.
            where, status = {"channel_id": chat, "thread_ts": address.thread}, tr("is working…")
            with suppress(ChannelError):
                await self._api.call("assistant.threads.setStatus", status=status * on, **where)
        method = "reactions.add" if on else "reactions.remove"
        try:
            await self._api.call(method, channel=chat, timestamp=message_id, name=WORKING_REACTION)
        except SlackRefused as refusal:
            if refusal.code not in ("already_reacted", "no_reaction"):
                raise

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        parser = await self._identify()
        chat = await self._conversation(incoming.address)
        messages = await self._read(chat, incoming.address.thread, latest=incoming.id)
        earlier = [m for m in messages if Decimal(m["ts"]) < Decimal(incoming.id)]
        del earlier[1 : max(1, len(earlier) - limit + 1)]
        return [await parser.quote(message) for message in earlier]

    def thread_under(self, address: Address, message_id: str) -> Address | None:
        if address.thread or not TIMESTAMP.fullmatch(message_id):
            return None
        return replace(address, thread=message_id)

    async def outside_thread(self, address: Address) -> Address:
        return replace(address, thread=None)

    async def history(self, place: Address, after: str) -> AsyncIterator[Incoming]:
        parser = await self._identify()
        chat = await self._conversation(place)
        for message in await self._read(chat, place.thread, oldest=after):
            if Decimal(message["ts"]) <= Decimal(after):
                continue  # Slack returns a thread's root whatever the range.
            if incoming := await parser.message(chat, message, backlog=True):
                yield incoming

    async def reread(self, address: Address, message_id: str) -> Incoming | None:
        if not TIMESTAMP.fullmatch(message_id):
            return None  # A slash command leaves no message.
        parser, chat = await self._identify(), await self._conversation(address)
        thread = None if address.thread == message_id else address.thread
        span: Json = {"oldest": message_id, "latest": message_id, "inclusive": True}
        for message in await self._read(chat, thread, **span):
            if message["ts"] == message_id and message.get("subtype") != "tombstone":
                return await parser.message(chat, message, backlog=True)
        raise MessageGone("Slack no longer has the message")

    async def chats(
        self, since: float, people: Sequence[str], known: Sequence[Address]
    ) -> list[Address]:
        await self._api.call("auth.test")  # Refresh the scopes, which a reinstall may have changed.
        listed, unlisted = await chat_discovery.conversations(self._api)
        found = []
        for chat in sorted(listed, key=lambda chat: not chat.get("is_im")):
            if not chat.get("is_im"):
                found.append(Address(self.name, chat["id"]))
            elif chat["user"] != "USLACKBOT" and not chat.get("is_user_deleted"):
                self._direct[chat["user"]] = chat["id"]
                found.append(Address(self.name, chat["user"], private=True))
        if "im" in unlisted:
            found += [Address(self.name, person, private=True) for person in people]
        return list(dict.fromkeys([*found, *(known if unlisted else ())]))

    async def activity(
        self, chat: Address, since: float, threads: Sequence[Address]
    ) -> list[Address]:
        conversation = await self._conversation(chat)
        return await chat_discovery.activity(self._api, conversation, chat, since, threads)

    async def recent(self, place: Address, limit: int) -> list[Quote]:
        parser, chat = await self._identify(), await self._conversation(place)
        if place.thread:
            messages = (await self._read(chat, place.thread))[-limit:]
        else:
            page = await self._api.call("conversations.history", channel=chat, limit=limit)
            messages = page["messages"][::-1]
        return list(await asyncio.gather(*map(parser.quote, messages)))

    async def group_name(self, chat: str) -> str | None:
        return await group_chats.name(self._api, chat)

    async def group_names(self) -> dict[str, str]:
        return await group_chats.names(self._api)

    async def may_write(self, chat: str, user: str) -> bool:
        return await group_chats.has_member(self._api, chat, user)

    def cursor_at(self, moment: float) -> str:
        return f"{moment:.6f}"

    async def _read(self, chat: str, thread: str | None, **span: str | bool) -> list[Json]:
        """The messages of a chat or thread, oldest first."""
        method = "conversations.replies" if thread else "conversations.history"
        pages = self._api.paginate(method, "messages", channel=chat, ts=thread, **span)
        try:
            found = {Decimal(message["ts"]): message async for message in pages}
        except SlackRefused as refusal:
            if refusal.code == "thread_not_found":
                return []
            raise
        return [found[ts] for ts in sorted(found)]

    def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        return checks.check(self._api)

    async def close(self) -> None:
        if self._parser is not None:
            await self._parser.close()
        await self._api.close()
