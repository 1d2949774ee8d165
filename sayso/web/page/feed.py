"""Keep one browser up to date. Each update is drawn from the store, so none can be missed."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import orjson

from sayso.runtime.admin import tokens
from sayso.runtime.core import i18n
from sayso.runtime.core.records import Run
from sayso.runtime.core.states import ENDED, IN_LANE
from sayso.runtime.core.values import Json, Person
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import lookup, turns
from sayso.web.page import frame, render

FRAME_SECONDS = 0.08  # The least time between updates,
REST_FACTOR = 4  # or this many times what the last one took to draw.
# No event tells of a queued message, a wish to pause, or what goes on in other sessions.
BUSY_POLL_SECONDS = 0.3
POLL_SECONDS = 2
HEARTBEAT_SECONDS = 10  # A script cannot see keep-alive comments, and must notice a dead line.

Drafts = dict[str, tuple[str, str]]  # By run: its answer and its thinking so far.


class Feed:
    def __init__(
        self, engine: Engine, viewer: Person, session_id: str, fork: Run | None, language: str
    ) -> None:
        """`session_id` is empty in a new chat. A `fork` shows the branch that it set aside."""
        self._fork, self._language = fork, language
        self._engine, self._viewer, self._session_id = engine, viewer, session_id
        self._activity: turns.Activity | None = None
        self._turns: dict[str, render.DrawnTurn] = {}
        self._drafts: Drafts = {}
        self._waiting: int | None = None
        self._sent: dict[str, dict[str, int]] = {}  # By region, then by key: a hash of the HTML.

    async def frames(self, cookie: str | None) -> AsyncGenerator[bytes, None]:
        """Until the gateway stops, or the sign-in that it came with ends."""
        polled = spoke = float("-inf")
        with self._engine.node.hub.subscribe(self._session_id) as mailbox:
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
        draft = self._engine.node.hub.so_far(self._session_id)
        drafts = {draft.run_id: (draft.text, draft.thinking)} if draft else {}
        if stale or drafts != self._drafts:
            update["turns"] = await asyncio.to_thread(self._draw, stale, drafts)
        if "order" in update:
            update["busy"] = self._busy
        return update

    def _read_changes(self, tx: Tx) -> tuple[Json, list[turns.StoredTurn]]:
        """If the session has changed, return its new order of turns and the turns to render."""
        activity = turns.activity(tx, self._viewer, self._session_id)
        if activity == self._activity:
            return {}, []
        self._activity = activity
        # A turn above the latest page may be on the screen too, so it is followed until it ends.
        followed = tuple(key for key, turn in self._turns.items() if turn.run.status not in ENDED)
        page: list[Run] = []
        more, runs = False, {}
        if session := activity.session:
            page, more = turns.page(tx, session, fork=self._fork)
            followed_runs = turns.runs_by_id(tx, session, followed)
            runs = {run.id: run for run in (*page, *activity.unfinished_runs, *followed_runs)}
        for run_id in self._turns.keys() - runs.keys():
            del self._turns[run_id], self._sent[run_id]
        stale = [run for run in runs.values() if run.id in followed or run.id not in self._turns]
        return {"order": [run.id for run in page], "more": more}, turns.load(tx, stale)

    def _draw(self, stale: list[turns.StoredTurn], drafts: Drafts) -> list[Json]:
        with i18n.use_language(self._language):
            fresh = {turn.run.id: render.turn(turn, self._viewer) for turn in stale}
            self._turns |= fresh
            self._drafts = drafts
            return [
                turn.view(self._news(run_id, turn.fragments(*drafts.get(run_id, ()))))
                for run_id, turn in self._turns.items()
                if run_id in fresh or run_id in drafts
            ]

    async def _surroundings(self) -> Json:
        """The viewer's conversations, and how many requests wait."""
        viewer = self._viewer
        sessions, waiting = await self._engine.read(
            lambda tx: (lookup.own_sessions(tx, viewer), frame.waiting(tx, viewer))
        )

        def draw() -> render.Fragments:
            with i18n.use_language(self._language):
                return {
                    s.id: render.fragment(
                        "link", viewer, session=s, current=s.id == self._session_id
                    )
                    for s in sessions
                }

        update: Json = {} if waiting == self._waiting else {"waiting": waiting}
        before, self._waiting = self._sent.get("conversations"), waiting
        news = self._news("conversations", await asyncio.to_thread(draw))
        if before is None or any(news.values()) or list(news) != list(before):
            update["conversations"] = list(news.items())
        return update

    def _news(self, region: str, fragments: render.Fragments) -> Json:
        """The fragments, with None for each that the browser already has."""
        before = self._sent.get(region, {})
        self._sent[region] = now = {key: hash(html) for key, html in fragments.items()}
        return {key: None if before.get(key) == now[key] else fragments[key] for key in now}
