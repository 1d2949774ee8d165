"""Sends, edits and deletes the bot's messages and files, and the reactions that offer buttons.

Every event leaves through `_put`, which encrypts it if the room is encrypted.
"""

import asyncio
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from urllib.parse import urlencode

from nio.crypto import encrypt_attachment

from sayso.channels import files
from sayso.channels.caches import BoundedCache
from sayso.channels.markup import Part
from sayso.channels.markup.matrix import as_html
from sayso.channels.matrix import body, buttons
from sayso.channels.matrix.client import Client, MatrixRefused, path
from sayso.channels.matrix.encryption import ENCRYPTED, Encryption
from sayso.channels.matrix.reader import Reader
from sayso.channels.matrix.rooms import Room, Rooms
from sayso.channels.port import ChannelError, MessageGone, RateLimited, Unreachable
from sayso.runtime.core.i18n import language, use_language
from sayso.runtime.core.tasks import cancel_and_wait
from sayso.runtime.core.values import Address, Button, File, Json, digest, new_id

THROTTLED_SECONDS = 600  # For this long after a rate limit, only what matters most is sent.
FALLBACK_CHARACTERS = 500  # Of an edit, for clients that cannot show it in place.
PICTURES = ("image/jpeg", "image/png", "image/gif", "image/webp")


@dataclass(slots=True)
class _Sent:
    """One of the bot's messages."""

    room: Room
    reactions: dict[str, str] = field(default_factory=dict)  # The ids of the bot's own, by symbol.
    reacting: asyncio.Task[None] | None = None


class Sender:
    def __init__(
        self, client: Client, rooms: Rooms, encryption: Encryption, reader: Reader
    ) -> None:
        self._client, self._rooms = client, rooms
        self._encryption, self._reader = encryption, reader
        self._language = language.get()
        self._sent: BoundedCache[_Sent] = BoundedCache()
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def is_throttled(self) -> bool:
        return time.monotonic() - self._client.limited_at < THROTTLED_SECONDS

    async def _put(self, room: Room, kind: str, content: Json, key: str) -> str:
        """Send an event. If an earlier try with this key arrived, return that event's id."""
        # A reaction holds only a symbol, and clients and servers expect it in the clear.
        if room.encrypted and kind != "m.reaction":
            kind, content = ENCRYPTED, await self._encryption.encrypt(room, kind, content)
        target = path("v3/rooms/{}/send/{}/{}", room.id, kind, digest(key))
        return str((await self._client.call("PUT", target, content))["event_id"])

    # Text

    async def send(
        self, address: Address, part: Part, offered: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        room, content = await self._rooms.open(address), self._content(part, offered)
        event_id = await self._put(room, "m.room.message", content | _in_thread(address), key)
        if doubtful:  # The event may be an earlier try, with other content.
            if (raw := await self._reader.fetch(room, event_id)) is None:
                return await self.send(address, part, offered, key=key + event_id, doubtful=True)
            shown = (self._reader.current(room, raw) or raw)["content"]
            if any(shown.get(name) != value for name, value in content.items()):
                await self._replace(room, event_id, content)
        sent = await self._recall(room, event_id) if doubtful else _Sent(room)
        self._sent[event_id] = sent
        self._offer(event_id, sent, offered)
        return event_id

    async def edit(
        self, address: Address, event_id: str, part: Part, offered: Sequence[Button]
    ) -> None:
        sent = await self._find(address, event_id)
        await self._replace(sent.room, event_id, self._content(part, offered))
        self._offer(event_id, sent, offered)

    async def delete(self, address: Address, event_id: str) -> None:
        await self._redact((await self._find(address, event_id)).room, event_id)
        self.forget(event_id)

    def forget(self, event_id: str) -> None:
        """Note that an event has been deleted."""
        self._sent.pop(event_id, None)

    def _content(self, part: Part, offered: Sequence[Button]) -> Json:
        plain, html, assigned = part.plain, part.rich, buttons.assign(offered)
        if assigned:
            with use_language(self._language):
                legend = f"\n\n{buttons.legend(assigned)}"
            plain, html = plain + legend, html and html + as_html(legend)
        users = [mention.id for mention in part.mentions]
        content = {
            "msgtype": "m.text",
            "body": plain,
            # With this field, even an empty one, neither a name nor @room in the text pings anyone.
            "m.mentions": {"user_ids": users} if users else {},
            "com.beeper.linkpreviews": [],  # Asks for no previews, in the clients that know it.
            buttons.FIELD: {symbol: button.data for symbol, button in assigned.items()},
        }
        return content | (
            {"format": "org.matrix.custom.html", "formatted_body": html} if html else {}
        )

    async def _replace(self, room: Room, event_id: str, content: Json) -> None:
        edit = {
            "msgtype": "m.text",
            "body": f"* {content['body'][:FALLBACK_CHARACTERS]}",
            "m.mentions": {},
            "m.new_content": content,
            "m.relates_to": {"rel_type": "m.replace", "event_id": event_id},
        }
        await self._put(room, "m.room.message", edit, new_id())

    async def _redact(self, room: Room, event_id: str) -> None:
        target = path("v3/rooms/{}/redact/{}/{}", room.id, event_id, digest("redact", event_id))
        await self._client.call("PUT", target, {})

    async def _find(self, address: Address, event_id: str) -> _Sent:
        """Find a message of the bot's. A homeserver would accept an edit of a deleted one."""
        sent = self._sent.get(event_id)
        if room := sent.room if sent else self._rooms.find(address):
            await self._rooms.refresh(room)
        # A direct chat that someone else has entered must get no more of a person's messages.
        is_current = sent and self._rooms.joined.get(sent.room.id) is sent.room
        if sent and is_current and self._rooms.address(sent.room).chat == address.chat:
            return sent
        room = self._rooms.find(address)
        if room is None or await self._reader.fetch(room, event_id) is None:
            raise MessageGone("the message has been deleted, or its room has been left")
        sent = self._sent[event_id] = await self._recall(room, event_id)
        return sent

    # Reactions

    async def _recall(self, room: Room, event_id: str) -> _Sent:
        """Look up the reactions that the bot added to a message before this connection."""
        found = await self._reader.relations(room, event_id, "m.annotation", 100)
        own = (event for event in found if event["sender"] == self._client.user_id)
        return _Sent(room, {body.relation(e).get("key", ""): e["event_id"] for e in own})

    def _offer(self, event_id: str, sent: _Sent, offered: Sequence[Button]) -> None:
        """Make the bot's own reactions match the buttons, so that choosing one takes one tap.

        The message does not wait for them, because it can be answered only once its id is stored.
        """
        if not (offered or sent.reactions or sent.reacting):
            return
        wanted = buttons.assign(offered)
        task = asyncio.create_task(self._react(event_id, sent, wanted, sent.reacting))
        sent.reacting = task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _react(
        self,
        event_id: str,
        sent: _Sent,
        wanted: dict[str, Button],
        earlier: asyncio.Task[None] | None,
    ) -> None:
        if earlier:
            await asyncio.wait([earlier])
        # The message names its reactions, so people can add any that are missing here.
        with suppress(ChannelError):
            for symbol, button in wanted.items():
                if symbol not in sent.reactions and not (
                    button.style == "plain" and self.is_throttled
                ):
                    await self._add_reaction(event_id, sent, symbol)
            for symbol in () if self.is_throttled else sent.reactions.keys() - wanted.keys():
                await self._redact(sent.room, sent.reactions.pop(symbol))

    async def _add_reaction(self, event_id: str, sent: _Sent, symbol: str) -> None:
        content = {
            "m.relates_to": {"rel_type": "m.annotation", "event_id": event_id, "key": symbol}
        }
        for _ in range(3):
            try:
                sent.reactions[symbol] = await self._put(sent.room, "m.reaction", content, new_id())
                return
            except RateLimited as limit:
                await asyncio.sleep(limit.wait)
            except MatrixRefused:  # An earlier try has arrived, or the room allows no reactions.
                return

    # Files

    async def send_file(self, address: Address, file: File, data: bytes, *, key: str) -> str:
        room = await self._rooms.open(address)
        content: Json = {
            "msgtype": "m.image" if file.media_type in PICTURES else "m.file",
            "body": file.name,
            "filename": file.name,
            "info": {"mimetype": file.media_type, "size": len(data)},
            "m.mentions": {},
            buttons.FIELD: {},
        }
        if room.encrypted:  # The upload then shows neither the file's name nor its type.
            data, cipher = await asyncio.to_thread(encrypt_attachment, data)
            content["file"] = cipher | {"url": await self._upload(data, "application/octet-stream")}
        else:
            content["url"] = await self._upload(data, file.media_type, filename=file.name)
            await self._rooms.refresh(room)
            if room.encrypted:
                raise Unreachable("the room became encrypted during an upload")
        return await self._put(room, "m.room.message", content | _in_thread(address), key)

    async def _upload(self, data: bytes, media_type: str, **query: str) -> str:
        target = f"/_matrix/media/v3/upload?{urlencode(query)}"
        stored = await self._client.call_with(
            "POST", target, data, media_type, files.TRANSFER_SECONDS
        )
        return str(stored["content_uri"])

    async def close(self) -> None:
        await cancel_and_wait(self._tasks)


def _in_thread(address: Address) -> Json:
    if not (root := address.thread):
        return {}
    fallback = {"is_falling_back": True, "m.in_reply_to": {"event_id": root}}
    return {"m.relates_to": {"rel_type": "m.thread", "event_id": root} | fallback}
