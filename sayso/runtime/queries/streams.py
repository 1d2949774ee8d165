"""Follow a session or a run: subscribe, catch up from the store, then go on live."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator

from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import LAST_EVENTS, Event, Run
from sayso.runtime.core.states import IN_LANE, WORKING, Status
from sayso.runtime.core.values import Person
from sayso.runtime.node.hub import Hub, Mailbox
from sayso.runtime.ports.store import Above, Store, Tx
from sayso.runtime.queries import lookup

PAGE = 200

Events = AsyncGenerator[Event, None]


class Streams:
    """Streams of events, for clients that watch a session or a run."""

    def __init__(self, store: Store, hub: Hub) -> None:
        self._store = store
        self._hub = hub

    async def after(self, session_id: str, seen: int) -> Events:
        """The session's events after stored event `seen`, until the engine stops."""
        with self._hub.subscribe(session_id) as mailbox:
            async for event in self._follow(session_id, seen, mailbox, []):
                yield event

    async def _follow(
        self, session_id: str, seen: int, mailbox: Mailbox, page: list[Event]
    ) -> Events:
        while True:
            if page:
                for event in page:
                    seen = event.seq or seen
                    yield event
                page = []
                await asyncio.sleep(0)  # A long catch-up must not hold up the runs.
            elif mailbox.behind:
                page = await self._catch_up(session_id, seen, mailbox)
            elif mailbox.events:
                event = mailbox.events.popleft()
                if event.seq > seen + 1:  # Another node's news was lost, or has been overtaken.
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
        """A page of the events up to this instant. Later events will be in the mailbox."""
        mailbox.behind = False
        mailbox.events.clear()
        so_far = self._hub.so_far(session_id)
        page = await self._store.read(
            lambda tx: tx.events.find(
                session_id=session_id, seq=Above(seen), order="seq", limit=PAGE
            ),
            snapshot=False,
        )
        if len(page) == PAGE:
            mailbox.behind = True
            return page
        live = min((event.seq for event in mailbox.events if event.seq), default=math.inf)
        page = [event for event in page if event.seq < live]
        own = [event.type for event in page if so_far and event.run_id == so_far.run_id]
        return (
            page if so_far is None or (own and own[-1] in LAST_EVENTS) else [*page, so_far.snapshot]
        )

    async def latest(self, session_id: str) -> Events:
        """The session's latest run so far, then all that follows."""

        def read(tx: Tx) -> tuple[Run | None, int]:
            """The run that was last heard of, unless a newer one is about to begin."""
            heard = tx.events.find(session_id=session_id, order="-seq", limit=1)
            newest = tx.runs.find(session_id=session_id, order="-created_at", limit=1)
            busy = tx.runs.count(session_id=session_id, status=WORKING)
            if newest and (not heard or (newest[0].status == Status.QUEUED and not busy)):
                return newest[0], heard[0].seq if heard else 0
            return (tx.runs.get(id=heard[0].run_id), heard[0].seq) if heard else (None, 0)

        run, now = await self._store.read(read)
        async with contextlib.aclosing(
            self.after(session_id, run.after_event if run else now)
        ) as events:
            async for event in events:
                if not 0 < event.seq <= now or (run and event.run_id == run.id):
                    yield event

    async def turn(self, run: Run, seen: int | None = None) -> Events:
        """One run's events, from its start or after `seen`, until it has ended or come to rest."""
        seen = run.after_event if seen is None else seen

        def last_at_or_after(tx: Tx) -> int:
            """A run that has gone on after a rest has earlier last events, which end nothing."""
            session = tx.sessions.get(id=run.session_id)
            now = tx.runs.get(id=run.id)
            if session and now and _goes_on(now):
                return session.last_event + 1
            own = {"session_id": run.session_id, "seq": Above(run.after_event), "run_id": run.id}
            return next((event.seq for event in tx.events.find(order="-seq", limit=1, **own)), 0)

        # Listening comes before any read, in which a quick model would write its first words.
        with self._hub.subscribe(run.session_id) as mailbox:
            page = await self._catch_up(run.session_id, seen, mailbox)
            end = await self._store.read(last_at_or_after)
            if end <= seen:
                return
            async for event in self._follow(run.session_id, seen, mailbox, page):
                if event.run_id == run.id:
                    yield event
                    if event.type in LAST_EVENTS and event.seq >= end:
                        return

    async def result(self, run: Run) -> Run:
        with self._hub.subscribe(run.session_id, only=LAST_EVENTS) as mailbox:
            while True:
                mailbox.events.clear()
                mailbox.changed.clear()
                now = await self._store.read(lambda tx: tx.runs.get(id=run.id), snapshot=False)
                if now is None or mailbox.closed or not _goes_on(now):
                    return now or run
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


def _goes_on(run: Run) -> bool:
    """Whether it will reach its next last event without anyone's doing."""
    return run.status in IN_LANE or run.pause_reason == "delegation"
