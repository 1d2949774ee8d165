"""Keep one browser up to date. Each update is drawn from the store, so none can be missed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import orjson

from sayso.runtime import lookup, tokens
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Decision, Run
from sayso.runtime.states import ENDED, IN_LANE, UNFINISHED
from sayso.runtime.values import Json, Person
from sayso.web.page import history, render

FRAME_SECONDS = 0.08  # The least time between updates,
REST_FACTOR = 4  # or this many times what the last one took to draw.
# No event tells of a queued message, a wish to pause, or what goes on in other sessions.
BUSY_POLL_SECONDS = 0.3
POLL_SECONDS = 2
HEARTBEAT_SECONDS = 10  # A script cannot see keep-alive comments, and must notice a dead line.
MAX_REQUESTS = 50


class Feed:
    def __init__(self, engine: Engine, viewer: Person, session_id: str) -> None:
        """`session_id` is empty in a new chat."""
        self._engine, self._viewer, self._session_id = engine, viewer, session_id
        self._stamp: object = None
        self._page: list[Run] = []
        self._turns: dict[str, render.DrawnTurn] = {}
        self._drafts: dict[str, str] = {}
        self._requests: tuple[str, ...] = ()
        self._sent: dict[str, dict[str, int]] = {}  # By region, then by key: a hash of the HTML.

    async def frames(self, cookie: str | None) -> AsyncGenerator[bytes, None]:
        """Until the gateway stops, or the sign-in that it came with ends."""
        polled = spoke = float("-inf")
        with self._engine.deps.hub.subscribe(self._session_id) as mailbox:
            while not mailbox.closed:
                mailbox.events.clear()
                mailbox.changed.clear()
                began = time.monotonic()
                update = await self._conversation()
                if "order" in update or began - polled >= POLL_SECONDS:
                    if cookie and not await self._signed_in(cookie):
                        return
                    update |= await self._surroundings()
                    polled = began
                cost = time.monotonic() - began
                if update or began - spoke >= HEARTBEAT_SECONDS:
                    yield b"data: %s\n\n" % orjson.dumps(update)
                    spoke = began
                await asyncio.sleep(max(FRAME_SECONDS, cost * REST_FACTOR))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BUSY_POLL_SECONDS if self._busy else POLL_SECONDS):
                        await mailbox.changed.wait()

    @property
    def _busy(self) -> bool:
        return any(turn.run.status in IN_LANE for turn in self._turns.values())

    async def _signed_in(self, cookie: str) -> bool:
        return bool(await self._engine.read(lambda tx: tokens.holder(tx, cookie, "browser")))

    async def _conversation(self) -> Json:
        update, stale = await self._engine.read(self._read_changes)
        draft = self._engine.deps.hub.drafts.get(self._session_id)
        drafts = {draft.run.id: draft.text} if draft else {}
        if stale or drafts != self._drafts:
            update["turns"] = await asyncio.to_thread(self._draw, stale, drafts)
        if "order" in update:
            update["busy"] = self._busy
        return update

    def _read_changes(self, tx: Tx) -> tuple[Json, list[history.Turn]]:
        session = tx.sessions.get(id=self._session_id)
        unfinished = tx.runs.find(session_id=self._session_id, status=UNFINISHED)
        waits = [tx.decisions.get(id=run.decision_id) for run in unfinished if run.decision_id]
        if (stamp := (session, unfinished, waits)) == self._stamp:
            return {}, []
        self._stamp = stamp
        self._page, more = history.page(tx, self._session_id)
        # A turn above the latest page may be on the screen too, so it is followed to its end.
        followed = tuple(key for key, turn in self._turns.items() if turn.run.status not in ENDED)
        runs = {run.id: run for run in (*self._page, *unfinished, *tx.runs.find(id=followed))}
        for run_id in self._turns.keys() - runs.keys():
            del self._turns[run_id], self._sent[run_id]
        stale = [run for run in runs.values() if run.id in followed or run.id not in self._turns]
        return {"order": [run.id for run in self._page], "more": more}, history.turns(tx, stale)

    def _draw(self, stale: list[history.Turn], drafts: dict[str, str]) -> list[Json]:
        fresh = {turn.run.id: render.turn(turn, self._viewer) for turn in stale}
        self._turns |= fresh
        self._drafts = drafts
        return [
            turn.view(self._news(run_id, turn.fragments(drafts.get(run_id, ""))))
            for run_id, turn in self._turns.items()
            if run_id in fresh or run_id in drafts
        ]

    async def _surroundings(self) -> Json:
        """The viewer's conversations, and the requests that the latest turns do not show."""
        viewer = self._viewer
        sessions = await self._engine.read(lambda tx: lookup.own_sessions(tx, viewer))
        requests = await self._engine.read(self._read_requests)

        def draw() -> dict[str, render.Fragments]:
            links = {
                s.id: render.fragment("link", viewer, session=s, current=s.id == self._session_id)
                for s in sessions
            }
            cards = {d.id: render.fragment("request", viewer, decision=d) for d in requests}
            return {"conversations": links, "requests": cards}

        update = {}
        for region, fragments in (await asyncio.to_thread(draw)).items():
            before = self._sent.get(region)
            news = self._news(region, fragments)
            if before is None or any(news.values()) or list(news) != list(before):
                update[region] = list(news.items())
        return update

    def _read_requests(self, tx: Tx) -> list[Decision]:
        """One that was shown stays a while once settled, to say who decided."""
        here = {run.id for run in self._page}
        pending = [
            decision
            for decision in lookup.decisions(tx, self._viewer, "pending")
            if decision.run_id not in here and decision.asked_of in (None, self._viewer.id)
        ]
        settled = [d for d in tx.decisions.find(id=self._requests) if d.status != "pending"]
        chosen = [*pending, *reversed(settled)][:MAX_REQUESTS]
        self._requests = tuple(decision.id for decision in chosen)
        return sorted(chosen, key=lambda decision: decision.created_at)

    def _news(self, region: str, fragments: render.Fragments) -> Json:
        """The fragments, with None for each that the browser already has."""
        before = self._sent.get(region, {})
        self._sent[region] = now = {key: hash(html) for key, html in fragments.items()}
        return {key: None if before.get(key) == now[key] else fragments[key] for key in now}
