"""The rooms that the bot is in, the invitations to others, and each person's direct chat."""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace

from sayso.channels.matrix.client import Client, MatrixRefused, path
from sayso.channels.matrix.state import State
from sayso.channels.port import ChannelError, Invitation, Receiver, Undeliverable
from sayso.runtime.core.values import Address, Json

INVITATION, ENCRYPTED_ROOM = "invitation/", "encrypted/"  # Prefixes in the state.
INVITATION_SECONDS = 86_400  # How long an invitation waits for its sender to be let in.
MAX_INVITATIONS = 100
JOIN_SECONDS = 60  # Joining a room on another server can be slow.
FRESH_SECONDS = 2  # How long a sync is trusted to say that a direct chat is still private.
ENCRYPTION = {"type": "m.room.encryption", "content": {"algorithm": "m.megolm.v1.aes-sha2"}}


@dataclass(slots=True)
class Room:
    id: str
    encrypted: bool = False
    name: str = ""
    members: dict[str, str] = field(default_factory=dict)  # Names by id, of the invited too.
    joined: set[str] = field(default_factory=set)
    needs_invitation: bool = True
    is_world_readable: bool = False
    power_levels: Json = field(default_factory=dict)
    creators: tuple[str, ...] = ()  # Those who outrank every power level.
    encrypting: asyncio.Lock = field(default_factory=asyncio.Lock)

    def update(self, event: Json) -> None:
        """Apply a state event."""
        content, subject = event.get("content", {}), event["state_key"]
        match event["type"], subject:
            case "m.room.member", _:
                self.members.pop(subject, None)
                self.joined.discard(subject)
                if content.get("membership") in ("join", "invite"):
                    self.members[subject] = str(content.get("displayname") or subject)
                if content.get("membership") == "join":
                    self.joined.add(subject)
            case "m.room.encryption", "":
                self.encrypted = True  # No later event turns it off.
            case "m.room.join_rules", "":
                self.needs_invitation = content.get("join_rule") in ("invite", "knock")
            case "m.room.history_visibility", "":
                self.is_world_readable = content.get("history_visibility") == "world_readable"
            case "m.room.name", "":
                self.name = str(content.get("name") or "")
            case "m.room.power_levels", "":
                self.power_levels = content
            case "m.room.create", "" if content.get("room_version") == "12":
                self.creators = (event["sender"], *content.get("additional_creators", ()))

    def name_of(self, user: str) -> str:
        """Return a member's name, with their id if someone else here has taken the same name."""
        name = self.members.get(user, user)
        return f"{name} ({user})" if list(self.members.values()).count(name) > 1 else name

    def may_write(self, user: str) -> bool:
        levels, kind = self.power_levels, "m.room.encrypted" if self.encrypted else "m.room.message"
        needed = levels.get("events", {}).get(kind, levels.get("events_default", 0))
        held = levels.get("users", {}).get(user, levels.get("users_default", 0))
        return user in self.joined and (user in self.creators or int(held) >= int(needed))


class Rooms:
    """Matrix has no direct chats, only rooms that an account's `m.direct` list calls direct.

    Such a room counts as one only while nobody else is in it, or may enter or read it.
    """

    def __init__(self, channel: str, client: Client, state: State, receiver: Receiver) -> None:
        self.joined: dict[str, Room] = {}
        self.synced_at = 0.0  # When the latest sync was applied, by the monotonic clock.
        self._channel, self._client, self._state, self._receiver = channel, client, state, receiver
        self._direct: dict[str, list[str]] = {}  # Each person's rooms. The last is the one in use.
        self._invitations: dict[str, Json] = state.under(INVITATION)  # By room.
        self._changing = asyncio.Lock()  # Held while a room is joined, created or listed as direct.

    @property
    def _direct_path(self) -> str:
        return path("v3/user/{}/account_data/m.direct", self._client.user_id)

    async def load(self) -> None:
        try:
            self._direct = await self._client.call("GET", self._direct_path)
        except MatrixRefused as refusal:
            if refusal.status != 404:
                raise

    def update(self, room_id: str, events: Iterable[Json]) -> Room:
        """Apply the state events among these to a room that the bot is in."""
        if (room := self.joined.get(room_id)) is None:
            was_encrypted = bool(self._state.get(ENCRYPTED_ROOM + room_id))
            room = self.joined[room_id] = Room(room_id, was_encrypted)
            self._drop_invitation(room_id)
        for event in events:
            if "state_key" in event:
                room.update(event)
        if room.encrypted:
            self._state.put(ENCRYPTED_ROOM + room_id, True)
        return room

    async def refresh(self, room: Room) -> None:
        """Before a send, learn whether a room has become encrypted or has ceased to be private.

        The sync that tells of it may be stuck, or may wait behind a backlog.
        """
        synced_at = self.synced_at
        if time.monotonic() - synced_at >= FRESH_SECONDS and self.person_in(room):
            events = await self._client.call("GET", path("v3/rooms/{}/state", room.id))
            if self.synced_at == synced_at:  # Otherwise that sync may be the newer of the two.
                self.update(room.id, events)
        elif not room.encrypted:  # Plain text is never sent on the word of a sync.
            try:
                await self._client.call("GET", path("v3/rooms/{}/state/m.room.encryption", room.id))
                room.encrypted = True
            except MatrixRefused as refusal:
                if refusal.status != 404:
                    raise

    def left(self, room_id: str) -> None:
        self.joined.pop(room_id, None)
        self._drop_invitation(room_id)

    # Addresses

    def person_in(self, room: Room) -> str | None:
        """Return the other person, if the room is a direct chat."""
        if len(room.members) != 2 or room.is_world_readable or not room.needs_invitation:
            return None
        return next((user for user in room.members if room.id in self._direct.get(user, ())), None)

    def address(self, room: Room, thread: str | None = None) -> Address:
        person = self.person_in(room)
        return Address(self._channel, person or room.id, thread, private=person is not None)

    def group(self, chat: str) -> Room:
        room = self.joined.get(chat)
        if room is None or self.person_in(room):
            raise Undeliverable(f"the bot is in no group with the id {chat}")
        return room

    def find(self, address: Address) -> Room | None:
        if not address.private:
            return self.joined.get(address.chat)
        rooms = map(self.joined.get, reversed(self._direct.get(address.chat, ())))
        return next((r for r in rooms if r and self.person_in(r) == address.chat), None)

    async def open(self, address: Address) -> Room:
        """Return an address's room. A person who has no direct chat is invited to a new one."""
        while room := self.find(address):
            await self.refresh(room)
            if self.find(address) is room:
                return room
        if not address.private:
            raise Undeliverable(f"the bot is not in the room {address.chat}")
        await self.answer_invitations(address.chat)
        async with self._changing:
            return self.find(address) or await self._create_direct_chat(address.chat)

    async def _create_direct_chat(self, user: str) -> Room:
        if not (user.startswith("@") and ":" in user):
            raise Undeliverable(f"{user!r} is not a Matrix id")
        # Synapse would accept an invitation for a local user who does not exist.
        try:
            await self._client.call("GET", path("v3/profile/{}", user))
        except MatrixRefused as refusal:
            if refusal.status == 404:
                raise Undeliverable(f"there is no user {user}") from None
        settings = {"preset": "trusted_private_chat", "initial_state": [ENCRYPTION]}
        request = settings | {"is_direct": True, "invite": [user]}
        made = await self._client.call("POST", path("v3/createRoom"), request, seconds=JOIN_SECONDS)
        await self._list_as_direct(user, made["room_id"])
        return await self._fetch(made["room_id"])

    async def _fetch(self, room_id: str) -> Room:
        """Learn a new room's state at once, since nothing may be sent there without it."""
        return self.update(
            room_id, await self._client.call("GET", path("v3/rooms/{}/state", room_id))
        )

    async def prefer(self, room: Room) -> None:
        """Answer a person in this room from now on, if they have several direct chats."""
        if (user := self.person_in(room)) and self._direct[user][-1] != room.id:
            async with self._changing:
                await self._list_as_direct(user, room.id)

    async def _list_as_direct(self, user: str, room_id: str) -> None:
        others = [other for other in self._direct.get(user, ()) if other != room_id]
        direct = self._direct | {user: [*others, room_id]}
        await self._client.call("PUT", self._direct_path, direct)
        self._direct = direct

    # Invitations

    def invited(self, room_id: str, events: Iterable[Json]) -> None:
        """Keep an invitation until it is answered. A sync reports it only once."""
        self.left(room_id)
        # Another server may have put anything here. Our own adds the real invitation last.
        with suppress(LookupError, TypeError, AttributeError):
            members = {e["state_key"]: e for e in events if e["type"] == "m.room.member"}
            own = members[self._client.user_id]
            user = str(own["sender"])
            name = members.get(user, {}).get("content", {}).get("displayname")
            invitation = {
                "user": user,
                "name": str(name or user),
                "direct": own["content"].get("is_direct") is True,
                "at": time.time(),
            }
            self._state.put(INVITATION + room_id, invitation, user=user)
            self._invitations[room_id] = invitation

    async def answer_invitations(self, sender: str | None = None) -> None:
        """Join the rooms to which allowed people have invited the bot, and decline other groups.

        A stranger's invitation to a direct chat waits, because an admin may let them in.
        """
        for room_id, invitation in list(self._invitations.items()):
            if sender in (None, invitation["user"]):
                async with self._changing:
                    if room_id in self._invitations:
                        await self._answer(room_id, invitation)

    async def _answer(self, room_id: str, stored: Json) -> None:
        user, is_direct = stored["user"], stored["direct"]
        invitation = Invitation(room_id, user, stored["name"], private=is_direct)
        may_wait = time.time() - stored["at"] < INVITATION_SECONDS
        try:
            if await self._receiver.invited(invitation):
                if is_direct:
                    await self._list_as_direct(user, room_id)
                join = path("v3/rooms/{}/join", room_id)
                await self._client.call("POST", join, {}, seconds=JOIN_SECONDS)
                # An invitation only claims to be to a direct chat, and hides who else is there.
                room, as_group = await self._fetch(room_id), replace(invitation, private=False)
                is_group = is_direct and not self.person_in(room)
                if is_group and not await self._receiver.invited(as_group):
                    await self._leave(room_id)
            elif is_direct and may_wait and len(self._invitations) <= MAX_INVITATIONS:
                return
            else:
                await self._leave(room_id)
        except ChannelError as error:
            if may_wait and not isinstance(error, Undeliverable):
                return  # It is tried again, and other rooms must not wait for it.
            await self._receiver.unreadable(ChannelError(f"{room_id} was not joined: {error}"))
        self._drop_invitation(room_id)

    async def _leave(self, room_id: str) -> None:
        reason = {"reason": "Only people on this bot's list can invite it."}
        with suppress(MatrixRefused):
            await self._client.call("POST", path("v3/rooms/{}/leave", room_id), reason)

    def _drop_invitation(self, room_id: str) -> None:
        self._invitations.pop(room_id, None)
        self._state.delete(INVITATION + room_id)
