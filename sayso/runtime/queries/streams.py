"""Event streams of a session or a run.

A stream subscribes to the hub, catches up from the store, and then yields live events.
"""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator

from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import LAST_EVENTS, Event, Run
from sayso.runtime.core.states import ACTIVE, WORKING, Status
from sayso.runtime.core.values import Person
from sayso.runtime.node.hub import Hub, Mailbox
from sayso.runtime.ports.store import Above, Store, Tx
from sayso.runtime.queries import lookup

PAGE = 200

Events = AsyncGenerator[Event, None]


class Streams:
    """Event streams for clients. The caller must already have checked access to the session."""

    def __init__(self, store: Store, hub: Hub) -> None:
        self._store = store
        self._hub = hub

    async def after(self, session_id: str, seen: int) -> Events:
        """Yield the session's events after the one with the id `seen`, until the engine stops."""
        with self._hub.subscribe(session_id) as mailbox:
            async for event in self._follow(session_id, seen, mailbox, []):
                yield event

    async def _follow(
        self, session_id: str, seen: int, mailbox: Mailbox, page: list[Event]
    ) -> Events:
        """Yield `page`, then the mailbox's events. Catch up from the store after any gap."""
        while True:
            if page:
                for event in page:
                    seen = event.seq or seen
                    yield event
                page = []
                await asyncio.sleep(0)  # A long catch-up must not block the event loop.
            elif mailbox.behind:
                page = await self._catch_up(session_id, seen, mailbox)
            elif mailbox.events:
                event = mailbox.events.popleft()
                if event.seq > seen + 1:  # An event from another node was lost or is late.
                    mailbox.missed()
                elif not event.seq or event.seq > seen:
                    seen = event.seq or seen
                    yield event
            elif mailbox.closed:
                return
            else:
                mailbox.changed.clear()
                await mailbox.changed.wait()

    async def _catch_up(self, session_id: str, seen: int, mailbox: Mailbox) -> list[Event]:
        """Read a page of stored events. Events that come later will be in the mailbox.

        The last page ends with a snapshot of the answer that is being streamed, if there is one.
        """
        mailbox.behind = False
        mailbox.events.clear()
        draft = self._hub.partial_answer(session_id)
        page = await self._store.read(
            lambda tx: tx.events.find(
                session_id=session_id, seq=Above(seen), order="seq", limit=PAGE
            ),
            snapshot=False,
        )
        if len(page) == PAGE:
            mailbox.behind = True
            return page
        first_live = min((event.seq for event in mailbox.events if event.seq), default=math.inf)
        page = [event for event in page if event.seq < first_live]
        if draft is None:
            return page
        types = [event.type for event in page if event.run_id == draft.run_id]
        has_stopped = types and types[-1] in LAST_EVENTS
        return page if has_stopped else [*page, draft.snapshot]

    async def latest(self, session_id: str) -> Events:
        """Yield the events of the session's latest run so far, and then all later events."""

        def read(tx: Tx) -> tuple[Run | None, int]:
            """Return the run to start from, and the id of the session's last event.

            That is the run of the last event, unless a newer run is about to start.
            """
            last_events = tx.events.find(session_id=session_id, order="-seq", limit=1)
            newest = tx.runs.find(session_id=session_id, order="-created_at", limit=1)
            busy = tx.runs.count(session_id=session_id, status=WORKING)
            if newest and (not last_events or (newest[0].status == Status.QUEUED and not busy)):
                return newest[0], last_events[0].seq if last_events else 0
            if not last_events:
                return None, 0
            return tx.runs.get(id=last_events[0].run_id), last_events[0].seq

        run, last_id = await self._store.read(read)
        start = run.after_event if run else last_id
        async with contextlib.aclosing(self.after(session_id, start)) as events:
            async for event in events:
                is_past = 0 < event.seq <= last_id  # An event that is not stored has the `seq` 0.
                if not is_past or (run and event.run_id == run.id):
                    yield event

    async def turn(self, run: Run, seen: int | None = None) -> Events:
        """Yield a run's events, from its start or after `seen`, until it ends or is suspended."""
        seen = run.after_event if seen is None else seen

        def final_event_from(tx: Tx) -> int:
            """Return the lowest id that the event which ends this stream can have.

            A run that was suspended and resumed has earlier `LAST_EVENTS`, which must not end it.
            """
            session = tx.sessions.get(id=run.session_id)
            current = tx.runs.get(id=run.id)
            if session and current and _continues(current):
                return session.last_event + 1
            where = {"session_id": run.session_id, "seq": Above(run.after_event), "run_id": run.id}
            return next((event.seq for event in tx.events.find(order="-seq", limit=1, **where)), 0)

        # Subscribe before reading, or the first text of a quick model could be missed.
        with self._hub.subscribe(run.session_id) as mailbox:
            page = await self._catch_up(run.session_id, seen, mailbox)
            end = await self._store.read(final_event_from)
            if end <= seen:
                return
            async for event in self._follow(run.session_id, seen, mailbox, page):
                if event.run_id == run.id:
                    yield event
                    if event.type in LAST_EVENTS and event.seq >= end:
                        return

    async def result(self, run: Run) -> Run:
        """Wait until the run ends or is suspended, or the engine stops. Return its latest state."""
        with self._hub.subscribe(run.session_id, only=LAST_EVENTS) as mailbox:
            while True:
                mailbox.events.clear()
                mailbox.changed.clear()
                current = await self._store.read(lambda tx: tx.runs.get(id=run.id), snapshot=False)
                if current is None or mailbox.closed or not _continues(current):
                    return current or run
                await mailbox.changed.wait()


def run_to_resume(tx: Tx, viewer: Person, stream_key: str, seen: int) -> Run:
    """Return the run whose stream a client is resuming, after the event with the id `seen`."""
    if (stored := tx.inbox.get(key=stream_key)) is None or stored.run_id is None:
        raise NotFound("There is no stream to resume. To send this, leave out Last-Event-ID.")
    run = lookup.run(tx, viewer, stored.run_id)
    if seen < run.after_event:  # The same text was sent again later, and took over the key.
        event = tx.events.get(session_id=run.session_id, seq=seen)
        earlier = event and tx.runs.get(id=event.run_id, content=run.content)
        run = earlier or run
    return run


def has_events_after(tx: Tx, run: Run, seen: int) -> bool:
    later = tx.events.find(
        session_id=run.session_id, run_id=run.id, seq=Above(seen), order="seq", limit=1
    )
    return bool(later)


def _continues(run: Run) -> bool:
    """Return whether the run will go on without any action by a person."""
    return run.status in ACTIVE or run.pause_reason == "delegation"
