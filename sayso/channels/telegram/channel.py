"""The Telegram channel, which polls for updates and sends, edits and deletes messages."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from aiogram.types import BufferedInputFile

from sayso.channels import files
from sayso.channels.commands import MENU
from sayso.channels.markup import Part
from sayso.channels.markup.layout import button_rows, utf16_head
from sayso.channels.markup.telegram import render
from sayso.channels.port import (
    Abilities,
    ChannelError,
    Click,
    Incoming,
    MarkupRefused,
    MessageGone,
    Misconfigured,
    Moved,
    Quote,
    RateLimited,
    Receiver,
)
from sayso.channels.telegram import checks, group_chats, local_files
from sayso.channels.telegram.api import Api, BadRequest
from sayso.channels.telegram.parser import COMMENTS, MessageParser
from sayso.channels.telegram.updates import KINDS, UpdateGrouper, pass_on
from sayso.channels.telegram.webhook import TelegramWebhook, is_ours
from sayso.channels.webhook import WebhookChannel
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Address, Button, File, Json, Mention
from sayso.runtime.ports.services import Unfetchable

log = logging.getLogger(__name__)

BATCH = 100
POLL_SECONDS = 25
GRACE_SECONDS = 10  # A poll that is this much overdue is on a dead connection.
# The pause between polls while an album is held back, as those return at once.
GATHER_SECONDS = 0.1
KEYBOARD_ROWS = 20
SUPERGROUP = "-100"  # The start of a supergroup's id.
PHOTO_TYPES, PHOTO_BYTES = ("image/jpeg", "image/png"), 10 * 2**20
GONE_ERRORS = ("message to edit", "message to delete", "message can't be", "message_id_invalid")
CHAT_ERRORS = ("not found", "rights", "topic_", "chat_", "peer_id_invalid")


class TelegramChannel(WebhookChannel):
    # Telegram allows about 1 message a second in a chat, 20 a minute in a group and 30 a second in
    # all. Previews and typing indicators must leave room for the answers.
    abilities = Abilities(
        typing_seconds=5,
        preview_seconds=1,
        group_preview_seconds=4,
        courtesies_per_minute=900,
        upload_bytes=50 * 2**20,
        mentions=True,
    )

    def __init__(
        self,
        name: str,
        *,
        token: str,
        api_base: str | None = None,
        proxy: str | None = None,
        webhook_url: str | None = None,
    ) -> None:
        self.name = name
        self._api = Api(token, api_base, proxy)
        self.hook: TelegramWebhook | None = (
            TelegramWebhook(self._api, token, webhook_url) if webhook_url else None
        )
        self._background_tasks: set[asyncio.Task[None]] = set()
        self._menu_set = False
        self._parser: MessageParser | None = None

    async def listen(self, receiver: Receiver) -> None:
        me = await self._api.call("getMe")
        parser = self._parser = MessageParser(self.name, me, self.heard_bots)
        if not self._menu_set:
            self._run_in_background(self._set_menu())
        if self.hook:
            await self.hook.run(parser, receiver, partial(self._click, receiver))
        updates = await self._first_poll()
        receiver.connected()
        backlog, grouper = True, UpdateGrouper()
        while True:
            grouped = grouper.take(updates)
            await self._pass_on(grouped.ready, parser, receiver, backlog=backlog)
            backlog = backlog and (len(updates) == BATCH or grouped.holding)
            if grouped.holding:
                await asyncio.sleep(GATHER_SECONDS)
            # Polling with this offset acknowledges the earlier updates.
            updates = await self._poll(grouped.offset, wait=0 if backlog else POLL_SECONDS)

    async def _first_poll(self) -> list[Json]:
        try:
            return await self._poll(None, wait=0)
        except Misconfigured:
            if not is_ours((await self._api.call("getWebhookInfo"))["url"], self.name):
                raise
        # An earlier start with `webhook = true` left it. Its updates are kept.
        await self._api.call("deleteWebhook")
        return await self._poll(None, wait=0)

    async def _poll(self, offset: int | None, *, wait: int) -> list[Json]:
        while True:
            try:
                updates: list[Json] = await self._api.call(
                    "getUpdates",
                    seconds=wait + GRACE_SECONDS,
                    offset=offset,
                    limit=BATCH,
                    timeout=wait,
                    allowed_updates=KINDS,
                )
                return updates
            except RateLimited as limit:
                await asyncio.sleep(limit.wait)

    async def _pass_on(
        self, groups: list[list[Json]], parser: MessageParser, receiver: Receiver, *, backlog: bool
    ) -> None:
        on_click, before = partial(self._click, receiver), math.inf if backlog else 0
        calls = [pass_on(group, parser, receiver, on_click, before=before) for group in groups]
        for outcome in await asyncio.gather(*calls, return_exceptions=True):
            if outcome is not None:
                raise outcome

    async def _click(self, receiver: Receiver, query_id: str, click: Click) -> None:
        self._run_in_background(self._answer(query_id, await receiver.click(click)))

    async def _answer(self, query_id: str, line: str) -> None:
        shown = utf16_head(line, 200)
        with suppress(Exception):  # It may be too late to show the line. The click still counts.
            await self._api.call("answerCallbackQuery", callback_query_id=query_id, text=shown)

    async def _set_menu(self) -> None:
        commands = [{"command": name, "description": tr(text)} for name, text in MENU.items()]
        try:
            await self._api.call("setMyCommands", commands=commands)
            self._menu_set = True
        except Exception as error:  # Commands work without it, and the next connection tries again.
            log.warning("%s: the command menu was not set: %s", self.name, error)

    def _run_in_background(self, call: Coroutine[Any, Any, None]) -> None:
        """Run a call that the next poll should not wait for."""
        task = asyncio.create_task(call, name=f"{self.name} background call")
        self._background_tasks.add(task)
        task.add_done_callback(self._background_tasks.discard)

    def render(self, markdown: str) -> list[Part]:
        return render(markdown)

    def render_with_mentions(self, markdown: str, mentions: Sequence[Mention]) -> list[Part]:
        return render(markdown, mentions)

    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        # The Bot API has no idempotency key and no history, so a doubtful message is sent again.
        try:
            return await self._post("sendMessage", address, **_content(part, buttons))
        except BadRequest as error:
            raise _translate_refusal(error, part) from None

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str:
        upload, seconds = BufferedInputFile(data, file.name), files.TRANSFER_SECONDS
        if file.media_type in PHOTO_TYPES and file.size <= PHOTO_BYTES:
            # An image too long or thin for a photo is sent as a document.
            with suppress(BadRequest):
                return await self._post("sendPhoto", address, seconds=seconds, photo=upload)
        return await self._post("sendDocument", address, seconds=seconds, document=upload)

    async def _post(self, method: str, address: Address, **fields: Any) -> str:
        if address.thread and (post := address.thread.removeprefix(COMMENTS)) != address.thread:
            reply = {"message_id": int(post.partition(":")[0]), "allow_sending_without_reply": True}
            # A comment appears under the post only if it is a reply.
            fields["reply_parameters"] = reply
        fields["message_thread_id"] = _topic(address)
        sent = await self._api.call(method, chat_id=address.chat, **fields)
        return str(sent["message_id"])

    async def is_open_thread(self, address: Address) -> bool:
        return True  # Every member of a group can read all its topics.

    def thread_under(self, address: Address, message_id: str) -> Address | None:
        # Telegram has no threads under messages, so each message is sent as a reply to this one.
        if (address.thread or "").startswith(COMMENTS):
            return None
        thread = ":".join(filter(None, (COMMENTS + message_id, address.thread)))
        return Address(address.channel, address.chat, thread, address.private)

    async def download(self, attachment: Json, limit: int) -> bytes:
        try:  # A file's id stays valid, but its path expires after an hour.
            seconds = files.TRANSFER_SECONDS  # The server answers once it has the whole file.
            found = await self._api.call("getFile", seconds=seconds, file_id=attachment["ref"])
        except BadRequest as error:
            if error.says("too big"):
                raise Unfetchable("Telegram gives bots no file over 20 MB.") from None
            raise
        if not (path := found["file_path"]).startswith("/"):
            return (await files.get(self._api.file_url(path), limit, self._api.proxy))[0]
        relative = local_files.inside_bot_folder(path, self._api.token)
        if (data := await asyncio.to_thread(local_files.read, path, limit)) is not None:
            return data
        for served in (relative, path):  # A web server in front of it may serve either form.
            with suppress(files.FileUnavailable):
                return (await files.get(self._api.file_url(served), limit, self._api.proxy))[0]
        raise Unfetchable(
            "The Bot API server keeps it in a folder that I cannot read. "
            "Give Sayso that server's working directory, under the same path."
        )

    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        fields = _locate(address, message_id) | _content(part, buttons)
        try:
            await self._api.call("editMessageText", **fields)
        except Moved as error:
            raise MessageGone(str(error)) from None
        except BadRequest as error:
            if not error.says("message is not modified"):
                raise _translate_refusal(error, part) from None

    async def delete(self, address: Address, message_id: str) -> None:
        try:
            await self._api.call("deleteMessage", **_locate(address, message_id))
        except (BadRequest, Moved) as error:
            raise MessageGone(str(error)) from None

    async def link_to(self, address: Address) -> str | None:
        if not address.chat.startswith(SUPERGROUP):  # A basic group has no address.
            return None
        # A link must name a message. The first one stands for the group.
        message = (address.thread or "1").removeprefix(COMMENTS).partition(":")[0]
        return f"https://t.me/c/{address.chat.removeprefix(SUPERGROUP)}/{message}"

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        if on:  # The indicator ends by itself, or with our next message.
            await self._api.call(
                "sendChatAction",
                chat_id=address.chat,
                message_thread_id=_topic(address),
                action="typing",
            )

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        post = self._parser and self._parser.post_above(incoming.address)
        return [post] if post else []

    async def group_name(self, chat: str) -> str | None:
        return (await group_chats.find(self._api, chat)).get("title")

    async def may_write(self, chat: str, user: str) -> bool:
        return await group_chats.may_write(self._api, chat, user)

    def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        return checks.check(self._api, self.name, uses_webhook=bool(self.hook), alone=alone)

    async def close(self) -> None:
        await cancel_and_wait(self._background_tasks)
        await self._api.close()


def _topic(address: Address) -> str | None:
    if address.thread and address.thread.startswith(COMMENTS):
        return address.thread.partition(":")[2] or None
    return address.thread


def _locate(address: Address, message_id: str) -> Json:
    # Older databases hold the ids of messages in a migrated group as CHAT/NUMBER.
    moved_to, _, number = message_id.rpartition("/")
    return {"chat_id": moved_to or address.chat, "message_id": number}


def _content(part: Part, buttons: Sequence[Button]) -> Json:
    fields: Json = {"text": part.plain, "link_preview_options": {"is_disabled": True}}
    if part.rich is not None:
        fields |= {"text": part.rich["text"], "entities": part.rich["entities"] or None}
    if buttons:  # An edit without a keyboard removes the old keyboard.
        keyboard = [
            [_button(button) for button in row] for row in button_rows(buttons, KEYBOARD_ROWS)
        ]
        fields["reply_markup"] = {"inline_keyboard": keyboard}
    return fields


def _button(button: Button) -> Json:
    style = {} if button.style == "plain" else {"style": button.style}
    return {"text": button.label, "callback_data": button.data, **style}


def _translate_refusal(error: BadRequest, part: Part) -> ChannelError:
    if error.says(*GONE_ERRORS):
        return MessageGone(str(error))
    if part.rich is not None and (error.says("entit") or not error.says(*CHAT_ERRORS)):
        return MarkupRefused(str(error))
    return error
