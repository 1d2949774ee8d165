"""Turns a room's events into messages, clicks and quotes, and fetches the events they refer to."""

import re
from contextlib import suppress
from dataclasses import replace

from sayso.channels import addressing, commands
from sayso.channels.commands import votes
from sayso.channels.matrix import body, buttons
from sayso.channels.matrix.client import Client, MatrixRefused, path
from sayso.channels.matrix.encryption import ENCRYPTED, Encryption
from sayso.channels.matrix.rooms import Room, Rooms
from sayso.channels.port import ChannelError, Click, Incoming, Quote
from sayso.runtime.core.values import Json

UNREADABLE = "[A message that could not be read.]"
EDITS = 20  # How many of a card's latest edits are searched for the one that a person saw.
MAX_PAGES = 5


class Reader:
    def __init__(
        self,
        client: Client,
        rooms: Rooms,
        encryption: Encryption,
        heard_bots: frozenset[tuple[str, str]],
    ) -> None:
        self._client, self._rooms, self._encryption = client, rooms, encryption
        self._me, self._heard_bots = client.user_id, heard_bots

    # Fetching

    async def fetch(self, room: Room, event_id: str) -> Json | None:
        """Return an event as the homeserver has it, or None if it is deleted or hidden."""
        try:
            event = await self._client.call("GET", path("v3/rooms/{}/event/{}", room.id, event_id))
        except MatrixRefused:
            return None
        return event if event.get("content") else None

    async def relations(self, room: Room, event_id: str, kind: str, limit: int) -> list[Json]:
        """Return the latest events that have this relation to an event, newest first."""
        target = path("v1/rooms/{}/relations/{}/{}", room.id, event_id, kind, dir="b", limit=limit)
        return list((await self._client.call("GET", target))["chunk"])

    def current(self, room: Room, raw: Json) -> Json | None:
        """Return a fetched message with its latest edit, or None if it cannot be decrypted."""
        if (event := self._encryption.decrypt(room.id, raw)) is None:
            return None
        edit = raw.get("unsigned", {}).get("m.relations", {}).get("m.replace", {})
        clear = self._encryption.decrypt(room.id, edit) if "content" in edit else None
        return body.with_edit(event, clear)

    # Quotes

    def quote(self, room: Room, raw: Json) -> Quote:
        text, files = UNREADABLE, tuple[Json, ...]()
        if event := self.current(room, raw):
            with suppress(LookupError, TypeError, AttributeError):
                text, files = body.read(event)
        sender = raw["sender"]
        name, ours = room.name_of(sender), sender == self._me
        return Quote(raw["event_id"], name, text, files, seconds(raw), ours)

    async def thread(self, room: Room, root: str, limit: int, before: str = "") -> list[Quote]:
        """Return a thread's root and its latest messages, oldest first."""
        replies = await self.relations(room, root, "m.thread", 2 * limit)
        if before in (ids := [reply["event_id"] for reply in replies]):
            replies = replies[ids.index(before) + 1 :]
        roots = [found] if (found := await self.fetch(room, root)) else []
        events = roots + replies[: limit - len(roots)][::-1]
        return [self.quote(room, event) for event in events if event.get("content")]

    async def recent(self, room: Room, limit: int) -> list[Quote]:
        """Return a room's latest messages outside threads, oldest first."""
        found: list[Json] = []
        start = None
        for _ in range(MAX_PAGES):  # Edits and reactions take up much of a page.
            page = await self.page(room, start)
            for event in page["chunk"]:
                is_message = event["type"] in (*body.KINDS, ENCRYPTED) and event.get("content")
                if is_message and "rel_type" not in body.relation(event):
                    found.append(event)
            if len(found) >= limit or not (start := page.get("end")):
                break
        return [self.quote(room, event) for event in reversed(found[:limit])]

    async def page(self, room: Room, start: str | None, end: str | None = None) -> Json:
        """Return a page of a room's events, going back in time from one position to another."""
        query = {"dir": "b", "limit": 100, "from": start, "to": end}
        return dict(await self._client.call("GET", path("v3/rooms/{}/messages", room.id, **query)))

    # Reactions

    async def click(self, room: Room, reaction: Json) -> Click | None:
        """Return the click that a reaction stands for, if the message offered it at that time."""
        target, symbol = body.related(reaction, "m.annotation"), body.relation(reaction).get("key")
        if not (target and buttons.may_be_button(symbol)):
            return None
        raw = await self.fetch(room, target)
        if raw is None or raw["sender"] != self._me:
            return None
        edits = await self.relations(room, target, "m.replace", EDITS)
        own = (edit for edit in edits if edit["sender"] == self._me)
        seen = next((edit for edit in own if seconds(edit) <= seconds(reaction)), None)
        if (card := self._encryption.decrypt(room.id, raw)) is None:
            return None
        card = body.with_edit(card, seen and self._encryption.decrypt(room.id, seen))
        if (data := buttons.data_for(str(symbol), card["content"])) is None:
            return None
        user, address = reaction["sender"], self._rooms.address(room, body.related(raw, "m.thread"))
        return Click(user, room.name_of(user), data, id=reaction["event_id"], address=address)

    # Messages

    async def message(self, room: Room, event: Json, *, backlog: bool) -> Incoming | None:
        """Translate a decrypted message or edit. Returns None if it is not to be passed on."""
        edited_at = None
        if target := body.related(event, "m.replace"):
            raw = await self.fetch(room, target)
            original = raw and self._encryption.decrypt(room.id, raw)
            if not original or (edited := body.with_edit(original, event)) is original:
                return None
            event, edited_at = edited, seconds(event)
        content, user = event["content"], event["sender"]
        is_heard = (room.id, user) in self._heard_bots
        # Bots mark their messages as notices. Sayso does not, since a notice alerts nobody.
        if not is_heard and (content.get("msgtype") == "m.notice" or buttons.FIELD in content):
            return None
        thread = body.related(event, "m.thread")
        address = self._rooms.address(room, thread)
        opens_thread = not (thread or address.private)
        incoming = Incoming(
            id=event["event_id"],
            address=replace(address, thread=event["event_id"]) if opens_thread else address,
            user=user,
            name=room.name_of(user),
            text="",
            sent_at=seconds(event),
            addressed=address.private or self._me in body.mentioned(content),
            opens_thread=opens_thread,
            backlog=backlog,
            edited_at=edited_at,
        )
        try:
            text, files = body.read(event)
        except (LookupError, TypeError, AttributeError) as error:
            return replace(incoming, fault=error)
        if not (text or files):
            return None
        incoming = replace(incoming, text=text.strip(), files=files)
        if is_heard:
            return replace(incoming, addressed=False, from_bot=True)
        if reply_id := body.replied_to(event):
            incoming = replace(incoming, reply_to=await self._replied_to(room, reply_id))
        return self._with_addressing(room, incoming, content)

    async def _replied_to(self, room: Room, event_id: str) -> Quote:
        with suppress(ChannelError):
            if raw := await self.fetch(room, event_id):
                return self.quote(room, raw)
        # The id is kept, so that `!approve` cannot be taken for the answer to another card.
        return Quote(event_id, "someone", UNREADABLE)

    def _with_addressing(self, room: Room, incoming: Incoming, content: Json) -> Incoming:
        """Say whom a message speaks to, and take the bot's name out of its text."""
        pills, reply, text = body.pills(content), incoming.reply_to, incoming.text
        label = pills.pop(self._me, None)
        found = None
        if label or self._me in text:
            names = "|".join(map(re.escape, (self._me, label or self._me)))
            found = re.search(rf"(?<![\w/])@?(?:{names})(?![\w-]|\.\w)[:,]? ?", text)
        elif incoming.addressed or not incoming.address.private:
            name = re.escape(room.members.get(self._me) or self._me)
            found = re.match(rf"@?{name}[:,]\s+|@{name}\s+", text, re.IGNORECASE)
        if found:
            text = (text[: found.start()] + text[found.end() :]).strip()
        answers_us = bool(reply and reply.ours)
        # A client lists the author of the message that is replied to among the mentions.
        is_called = bool(found or label) or (incoming.addressed and not answers_us)
        is_called |= incoming.address.private
        others = "|".join(re.escape(name) for name in pills.values() if name)
        calls_others = bool(others) and addressing.speaks_to_others(text, re.compile(others))
        incoming = replace(
            incoming,
            text=text,
            addressed=is_called or answers_us,
            unmentioned=answers_us and not is_called,
            for_others=calls_others or bool(reply and not (reply.ours or is_called)),
        )
        command = commands.command_name(incoming)
        if command in votes.FOR_APPROVERS or (command and incoming.addressed):
            incoming = replace(incoming, addressed=True, unmentioned=False)
            if incoming.opens_thread and command != "plan":  # It is about the room itself.
                address = replace(incoming.address, thread=None)
                return replace(incoming, address=address, opens_thread=False)
        return incoming


def seconds(event: Json) -> float:
    return float(event["origin_server_ts"]) / 1000
