"""The Matrix channel, which puts the parts of one connection together."""

import asyncio
import re
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace

from nio import EncryptionError
from nio.crypto import decrypt_attachment

from sayso.channels import files
from sayso.channels.markup import Part
from sayso.channels.markup.matrix import link_to, render
from sayso.channels.matrix import checks
from sayso.channels.matrix.client import Client, Login, MatrixRefused, path
from sayso.channels.matrix.encryption import Encryption
from sayso.channels.matrix.reader import Reader
from sayso.channels.matrix.rooms import Rooms
from sayso.channels.matrix.sender import Sender
from sayso.channels.matrix.state import State
from sayso.channels.matrix.sync import Sync
from sayso.channels.port import Abilities, Channel, Incoming, Quote, Receiver, Unreachable
from sayso.runtime.core.diagnostics import Finding
from sayso.runtime.core.values import Address, Button, File, Json, Mention
from sayso.runtime.ports.services import Unfetchable

TYPING_SECONDS = 20
# Synapse lets an account send 12 events a minute, after a burst of 10, unless it is exempt.
THROTTLED_COURTESIES = 3
_MEDIA = re.compile(r"mxc://(\w[\w.:-]*|\[[\w:.]+\](?::\d+)?)/([\w-]+)", re.ASCII)


@dataclass(frozen=True, slots=True)
class _Connection:
    client: Client
    rooms: Rooms
    reader: Reader
    sender: Sender


class MatrixChannel(Channel):
    def __init__(self, name: str, login: Login) -> None:
        self.name, self._login = name, login
        self._connection: _Connection | None = None
        # Each edit is an event that the room keeps for good, so previews are less frequent here.
        self._abilities = Abilities(
            typing_seconds=TYPING_SECONDS,
            preview_seconds=2,
            group_preview_seconds=3,
            courtesies_per_minute=600,
            upload_bytes=50 * 2**20,
            answers_clicks_with_messages=True,
            reads_history=True,
            mentions=True,
            opens_threads=True,
        )

    @property
    def abilities(self) -> Abilities:  # type: ignore[override]
        if self._connection and self._connection.sender.is_throttled:
            return replace(self._abilities, courtesies_per_minute=THROTTLED_COURTESIES)
        return self._abilities

    async def listen(self, receiver: Receiver) -> None:
        state = State(receiver, await receiver.load_state())
        async with AsyncExitStack() as stack:
            client = Client(self._login)
            stack.push_async_callback(client.close)
            stack.callback(setattr, state, "is_closed", True)
            encryption = await Encryption.start(client, state)
            rooms = Rooms(self.name, client, state, receiver)
            await rooms.load()
            with suppress(MatrixRefused):
                media = await client.call("GET", path("v1/media/config"))
                if isinstance(limit := media.get("m.upload.size"), int):
                    self._abilities = replace(self._abilities, upload_bytes=limit)
            reader = Reader(client, rooms, encryption, self.heard_bots)
            sender = Sender(client, rooms, encryption, reader)
            stack.push_async_callback(sender.close)
            stack.callback(setattr, self, "_connection", None)

            def connected() -> None:
                # Only now is it known which rooms are encrypted.
                self._connection = _Connection(client, rooms, reader, sender)
                receiver.connected()

            await Sync(client, state, rooms, encryption, reader, sender, receiver).run(connected)

    @property
    def _live(self) -> _Connection:
        if self._connection is None:
            raise Unreachable("not connected to the homeserver")
        return self._connection

    def render(self, markdown: str) -> list[Part]:
        return render(markdown)

    def render_with_mentions(self, markdown: str, mentions: Sequence[Mention]) -> list[Part]:
        return render(markdown, mentions)

    async def send(
        self, address: Address, part: Part, buttons: Sequence[Button], *, key: str, doubtful: bool
    ) -> str:
        return await self._live.sender.send(address, part, buttons, key=key, doubtful=doubtful)

    async def send_file(
        self, address: Address, file: File, data: bytes, *, key: str, doubtful: bool
    ) -> str:
        return await self._live.sender.send_file(address, file, data, key=key)

    async def copies(self, address: Address, content: Part | File) -> list[str]:
        return []  # The homeserver knows an earlier try by its transaction id.

    async def edit(
        self, address: Address, message_id: str, part: Part, buttons: Sequence[Button]
    ) -> None:
        await self._live.sender.edit(address, message_id, part, buttons)

    async def delete(self, address: Address, message_id: str) -> None:
        await self._live.sender.delete(address, message_id)

    async def download(self, attachment: Json, limit: int) -> bytes:
        if not (media := _MEDIA.fullmatch(attachment["ref"])):
            raise Unfetchable("It is not stored on a Matrix homeserver.")
        url = self._login.homeserver + path("v1/media/download/{}/{}", *media.groups())
        data, _ = await files.get(url, limit, self._login.proxy, self._login.token)
        if "cipher" not in attachment:
            return data
        try:
            return bytes(await asyncio.to_thread(decrypt_attachment, data, *attachment["cipher"]))
        except (EncryptionError, ValueError, TypeError, AttributeError):
            raise Unfetchable("It could not be decrypted.") from None

    async def typing(self, address: Address, message_id: str, *, on: bool) -> None:
        client = self._live.client
        if room := self._live.rooms.find(address):
            target = path("v3/rooms/{}/typing/{}", room.id, client.user_id)
            await client.call("PUT", target, {"typing": on, "timeout": TYPING_SECONDS * 1000})

    async def thread(self, incoming: Incoming, limit: int) -> list[Quote]:
        room, root = self._live.rooms.find(incoming.address), incoming.address.thread
        if not (room and root):
            return []
        return await self._live.reader.thread(room, root, limit, before=incoming.id)

    async def recent(self, place: Address, limit: int) -> list[Quote]:
        if (room := self._live.rooms.find(place)) is None:
            return []
        if place.thread:
            return await self._live.reader.thread(room, place.thread, limit)
        return await self._live.reader.recent(room, limit)

    def thread_under(self, address: Address, message_id: str) -> Address | None:
        return None if address.private or address.thread else replace(address, thread=message_id)

    async def outside_thread(self, address: Address) -> Address:
        return replace(address, thread=None)

    async def is_open_thread(self, address: Address) -> bool:
        return True  # Every member of a room can read all its threads.

    async def link_to(self, address: Address) -> str | None:
        server = self._live.client.user_id.partition(":")[2]
        return f"{link_to(*filter(None, (address.chat, address.thread)))}?via={server}"

    async def group_name(self, chat: str) -> str | None:
        return self._live.rooms.group(chat).name or None

    async def group_names(self) -> dict[str, str]:
        rooms = self._live.rooms
        return {r.id: r.name for r in rooms.joined.values() if r.name and not rooms.person_in(r)}

    async def may_write(self, chat: str, user: str) -> bool:
        return self._live.rooms.group(chat).may_write(user)

    def check(self, *, alone: bool) -> AsyncIterator[Finding]:
        return checks.check(self._login)

    async def close(self) -> None:
        """Do nothing, since `listen` closes all that it opens."""
