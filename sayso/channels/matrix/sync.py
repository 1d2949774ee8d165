"""The sync loop, which passes each room's events to the receiver and then stores its position.

The homeserver gives every event after a position, however old that is. So the position is stored
only after the events before it, and a crash repeats events but skips none.
"""

import asyncio
import heapq
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple, NoReturn

import orjson

from sayso.channels.matrix import body
from sayso.channels.matrix.client import CALL_SECONDS, Client, MatrixRefused, path
from sayso.channels.matrix.encryption import Encryption
from sayso.channels.matrix.reader import Reader, seconds
from sayso.channels.matrix.rooms import Room, Rooms
from sayso.channels.matrix.sender import Sender
from sayso.channels.matrix.state import State
from sayso.channels.port import ChannelError, Receiver
from sayso.runtime.core.i18n import tr
from sayso.runtime.core.tasks import wait_for_event
from sayso.runtime.core.values import Json

POSITION, KNOWN_ROOM, UNDECRYPTED = "position", "room/", "undecrypted/"  # Names in the state.
POLL_SECONDS = 25
POSITION_SECONDS = 2  # The position is stored no more often, since a repeated event does no harm.
FIRST_SYNC_SECONDS = 300  # The first sync holds the state of every room.
INVITATION_CHECK_SECONDS = 10
BATCH = 100
NEW_ROOM_PAGES = 10  # How far back to look for the bot's invitation.
KEY_WAIT_SECONDS, MAX_UNDECRYPTED = 7 * 86_400, 500
_NOTHING = {"not_types": ["*"]}
FILTER = orjson.dumps(
    {
        "presence": _NOTHING,
        "account_data": _NOTHING,
        "room": {"timeline": {"limit": 50}, "ephemeral": _NOTHING, "account_data": _NOTHING},
    }
).decode()

Delivery = Callable[[], Awaitable[object]]  # One call to the receiver.


class _Event(NamedTuple):
    room: Room
    raw: Json
    backlog: bool


class Sync:
    def __init__(
        self,
        client: Client,
        state: State,
        rooms: Rooms,
        encryption: Encryption,
        reader: Reader,
        sender: Sender,
        receiver: Receiver,
    ) -> None:
        self._client, self._state, self._rooms = client, state, rooms
        self._encryption, self._reader, self._sender = encryption, reader, sender
        self._receiver = receiver
        self._undecrypted: dict[str, Json] = state.under(UNDECRYPTED)  # By the event's id.
        self._new_rooms: list[str] = []  # The rooms that the latest sync was the first to show.
        self._has_moved, self._next_position_at = False, 0.0
        self._invited = asyncio.Event()

    async def run(self, connected: Callable[[], None]) -> NoReturn:
        since: str | None = self._state.get(POSITION)
        sync = await self._fetch(since, is_first=True)
        events = await self._take(sync, since, is_first=True)
        if since is None:  # Only from now on is a message sure to be fetched.
            await self._pass_on(events, sync["next_batch"])
        connected()
        # A join can be slow, so it has a task of its own.
        joining = asyncio.create_task(self._answer_invitations(), name="invitations")
        try:
            while not joining.done():
                await self._pass_on(events, since := sync["next_batch"])
                sync = await self._fetch(since, is_first=False)
                events = await self._take(sync, since, is_first=False)
            await joining
        finally:
            joining.cancel()
            await asyncio.gather(joining, return_exceptions=True)

    async def _answer_invitations(self) -> NoReturn:
        while True:
            self._invited.clear()
            await self._rooms.answer_invitations()
            await wait_for_event(self._invited, INVITATION_CHECK_SECONDS)

    async def _fetch(self, since: str | None, *, is_first: bool) -> Json:
        target = path(
            "v3/sync",
            since=since,
            filter=FILTER,
            full_state="true" if is_first else None,
            # Synapse keeps an answer for two minutes, and would give it again to the same request.
            timeout=time.time_ns() // 1000 % 1000 if is_first else POLL_SECONDS * 1000,
        )
        limit = FIRST_SYNC_SECONDS if is_first else POLL_SECONDS + CALL_SECONDS
        return dict(await self._client.call("GET", target, seconds=limit))

    # Finding the new events

    async def _take(self, sync: Json, since: str | None, *, is_first: bool) -> list[_Event]:
        """Apply a sync's keys and changes of state, and return the events to pass on, in order."""
        rooms, timelines = sync.get("rooms", {}), {}
        for room_id in (*rooms.get("leave", ()), *rooms.get("invite", ())):
            self._rooms.left(room_id)
            self._state.delete(KNOWN_ROOM + room_id)
        for room_id, news in rooms.get("invite", {}).items():
            self._rooms.invited(room_id, news.get("invite_state", {}).get("events", ()))
            self._invited.set()
        for room_id, news in rooms.get("join", {}).items():
            timeline = timelines[room_id] = news.get("timeline", {})
            events = [*news.get("state", {}).get("events", ()), *timeline.get("events", ())]
            self._rooms.update(room_id, events)
            members = (e.get("state_key", "") for e in events if e["type"] == "m.room.member")
            self._encryption.devices_changed(members)
        self._rooms.synced_at = time.monotonic()
        await self._encryption.take(sync)
        by_room = [self._now_readable()] if is_first or sync.get("to_device") else []
        self._new_rooms = [each for each in timelines if not self._state.get(KNOWN_ROOM + each)]
        for room_id, timeline in timelines.items() if since else ():
            room = self._rooms.joined[room_id]
            events = await self._with_gap(room, timeline, since)
            others = (e for e in events if e["sender"] != self._client.user_id)
            by_room.append([_Event(room, e, is_first) for e in others if "state_key" not in e])
        return list(heapq.merge(*by_room, key=lambda event: seconds(event.raw)))

    async def _with_gap(self, room: Room, timeline: Json, since: str | None) -> list[Json]:
        """Return a room's new events, with those that the sync left out because there were many.

        A room that was just joined comes with its history. Of that, only what was written after the
        bot's invitation is new.
        """
        events: list[Json] = timeline.get("events", [])
        start = timeline.get("prev_batch") if timeline.get("limited") else None
        is_new, pages = room.id in self._new_rooms, 0
        while start:
            if is_new and (self._own(events, "invite") or pages == NEW_ROOM_PAGES):
                break
            try:
                page = await self._reader.page(room, start, None if is_new else since)
            except MatrixRefused:  # The bot has been removed meanwhile.
                break
            events, start, pages = page["chunk"][::-1] + events, page.get("end"), pages + 1
        if not is_new:
            return events
        return events[self._own(events, "invite") or self._own(events, "join") or len(events) :]

    def _own(self, events: list[Json], membership: str) -> int:
        """Return the index after the bot's latest event with this membership, or 0 if none."""
        own = (
            index
            for index, event in enumerate(events, 1)
            if event.get("state_key") == self._client.user_id
            and event["content"].get("membership") == membership
        )
        return max(own, default=0)

    # Passing them on

    async def _pass_on(self, events: list[_Event], position: str) -> None:
        for start in range(0, len(events), BATCH):
            batch = events[start : start + BATCH]
            deliveries = await _all([partial(self._translate, event) for event in batch])
            await _all([delivery for delivery in deliveries if callable(delivery)])
        for event in events:
            event_id = event.raw["event_id"]
            if event_id in self._undecrypted and self._encryption.decrypt(event.room.id, event.raw):
                self._stop_waiting(event_id)
        # The bot's own messages also end a poll, and are not worth a commit.
        self._has_moved |= bool(events)
        is_due = self._has_moved and time.monotonic() >= self._next_position_at
        if is_due or self._new_rooms or self._state.get(POSITION) is None:
            self._has_moved, self._next_position_at = False, time.monotonic() + POSITION_SECONDS
            for room_id in self._new_rooms:
                self._state.put(KNOWN_ROOM + room_id, True)
            self._state.put(POSITION, position)
        await self._state.save()

    async def _translate(self, event: _Event) -> Delivery | None:
        try:
            return await self._delivery_for(*event)
        except ChannelError as error:
            if not isinstance(error, MatrixRefused):
                raise
            return partial(self._receiver.unreadable, error)
        except Exception as error:  # The same event would fail again.
            return partial(self._receiver.unreadable, error)

    async def _delivery_for(self, room: Room, raw: Json, backlog: bool) -> Delivery | None:
        receiver = self._receiver
        if (event := self._encryption.decrypt(room.id, raw)) is None:
            return await self._wait_for_key(room, raw)
        if event["type"] == "m.room.redaction":
            target = str(event.get("redacts") or event["content"].get("redacts"))
            self._sender.forget(target)
            self._stop_waiting(target)
            return partial(receiver.deleted, self._rooms.address(room).chat, target)
        if event["type"] == "m.reaction":
            click = await self._reader.click(room, event)
            return partial(receiver.click, click) if click else None
        if event["type"] not in body.KINDS:
            return None
        if incoming := await self._reader.message(room, event, backlog=backlog):
            await self._rooms.prefer(room)
        return partial(receiver.message, incoming) if incoming else None

    # Messages whose key has not come

    async def _wait_for_key(self, room: Room, raw: Json) -> Delivery | None:
        """Keep a message until its key arrives, and tell its sender once for each missing key."""
        user, key = raw["sender"], str(raw["content"].get("session_id"))[:64]
        is_first = all(waiting["key"] != key for waiting in self._undecrypted.values())
        waiting = {"room": room.id, "event": raw, "key": key, "at": time.time()}
        self._undecrypted[raw["event_id"]] = waiting
        self._state.put(UNDECRYPTED + raw["event_id"], waiting, user=user)
        if len(self._undecrypted) > MAX_UNDECRYPTED:
            self._stop_waiting(next(iter(self._undecrypted)))
        if is_first:
            await self._encryption.repair(room, raw)
        address = self._rooms.address(room, body.related(raw, "m.thread"))
        text = tr(
            "I could not decrypt a message from {name}, and will read it if its key arrives. If "
            "this goes on, send /discardsession in Element, and write again.",
            name=room.name_of(user),
        )
        # In a group, most messages are not for the bot, so it does not say this for each one.
        return partial(
            self._receiver.notify,
            address,
            user,
            text,
            key=raw["event_id"] if address.private else key,
        )

    def _now_readable(self) -> list[_Event]:
        events = []
        for event_id, waiting in list(self._undecrypted.items()):
            room = self._rooms.joined.get(waiting["room"])
            if room is None or time.time() - waiting["at"] > KEY_WAIT_SECONDS:
                self._stop_waiting(event_id)
            elif self._encryption.decrypt(room.id, waiting["event"]):
                events.append(_Event(room, waiting["event"], backlog=True))
        return sorted(events, key=lambda event: seconds(event.raw))

    def _stop_waiting(self, event_id: str) -> None:
        self._undecrypted.pop(event_id, None)
        self._state.delete(UNDECRYPTED + event_id)


async def _all(calls: list[Delivery]) -> list[object]:
    """Start the calls in order, wait for all of them, and raise the first error."""
    outcomes = await asyncio.gather(*(call() for call in calls), return_exceptions=True)
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
    return outcomes
