"""Streams updates of the chat page to one browser.

Each update is rendered from the store, and events only trigger it, so no change can be missed.
"""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator

import orjson

from sayso.runtime.admin import tokens
from sayso.runtime.core import i18n
from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.states import ACTIVE, ENDED
from sayso.runtime.core.values import Json, Person
from sayso.runtime.engine import Engine
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import approvals, listings, turns
from sayso.runtime.runs import titles
from sayso.web.page import render

FRAME_SECONDS = 0.08  # The minimum time between updates.
BACKOFF_FACTOR = 4  # The pause is also at least this many times as long as the last update took.
# The feed also polls, because queued messages, pause requests and other sessions emit no event.
BUSY_POLL_SECONDS = 0.3
POLL_SECONDS = 2
# A script cannot see keep-alive comments, so it needs empty updates to detect a dead connection.
HEARTBEAT_SECONDS = 10
LISTED, MAX_LISTED = 50, 500  # The conversations in the sidebar: at first, and after Show more.

Drafts = dict[str, tuple[str, str]]  # The answer and the thinking streamed so far, by run id.


class Feed:
    def __init__(
        self,
        engine: Engine,
        viewer: Person,
        session_id: str,
        fork: Run | None,
        language: str,
        listed: int,
    ) -> None:
        """`session_id` is empty in a new chat. With `fork`, show the branch that it replaced."""
        self._fork, self._language, self._listed = fork, language, listed
        self._sessions: list[Session] | None = None  # The sidebar's, as the browser has them.
        self._engine, self._viewer, self._session_id = engine, viewer, session_id
        self._activity: turns.Activity | None = None
        self._turns: dict[str, render.RenderedTurn] = {}
        self._drafts: Drafts = {}
        self._waiting: int | None = None
        # A hash of each fragment that the browser has, by region and then by key.
        self._sent: dict[str, dict[str, int]] = {}

    async def frames(self, cookie: str | None) -> AsyncGenerator[bytes, None]:
        """Yield server-sent events, until the gateway stops or the cookie's sign-in ends."""
        last_poll = last_sent = float("-inf")
        with self._engine.node.hub.subscribe(self._session_id) as mailbox:
            while not mailbox.closed:
                mailbox.events.clear()
                mailbox.changed.clear()
                began = time.monotonic()
                update = await self._conversation_update()
                if self._session_id and self._activity and self._activity.session is None:
                    return  # The session has been deleted.
                if "order" in update or began - last_poll >= POLL_SECONDS:
                    if cookie and not await self._signed_in(cookie):
                        return
                    update |= await self._sidebar_update()
                    last_poll = began
                cost = time.monotonic() - began
                if update or began - last_sent >= HEARTBEAT_SECONDS:
                    yield b"data: %s\n\n" % orjson.dumps(update)
                    last_sent = began
                await asyncio.sleep(max(FRAME_SECONDS, cost * BACKOFF_FACTOR))
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(BUSY_POLL_SECONDS if self._busy else POLL_SECONDS):
                        await mailbox.changed.wait()

    @property
    def _busy(self) -> bool:
        return any(turn.run.status in ACTIVE for turn in self._turns.values())

    async def _signed_in(self, cookie: str) -> bool:
        return bool(await self._engine.read(lambda tx: tokens.holder(tx, cookie, "browser")))

    async def _conversation_update(self) -> Json:
        update, stale = await self._engine.read(self._read_changes)
        draft = self._engine.node.hub.partial_answer(self._session_id)
        drafts = {draft.run_id: (draft.text, draft.thinking)} if draft else {}
        if stale or drafts != self._drafts:
            update["turns"] = await asyncio.to_thread(self._render_turns, stale, drafts)
        if "order" in update:
            update["busy"] = self._busy
        return update

    def _read_changes(self, tx: Tx) -> tuple[Json, list[turns.StoredTurn]]:
        """If the session has changed, return its new order of turns and the turns to render."""
        activity = turns.activity(tx, self._viewer, self._session_id)
        if activity == self._activity:
            return {}, []
        if self._activity and activity.last_erasure != self._activity.last_erasure:
            for run_id in self._turns:
                del self._sent[run_id]
            self._turns.clear()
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
        order = [run.id for run in page]
        update: Json = {"order": order, "more": more, "erasure": activity.last_erasure}
        if session:
            is_wanted = not session.named and titles.is_rough(session.title, page)
            about = {"title": session.title, "archived": session.archived, "wantsTitle": is_wanted}
            update["session"] = about
        return update, turns.load(tx, stale, self._viewer)

    def _render_turns(self, stale: list[turns.StoredTurn], drafts: Drafts) -> list[Json]:
        with i18n.use_language(self._language):
            rendered = {turn.run.id: render.turn(turn, self._viewer) for turn in stale}
            self._turns |= rendered
            self._drafts = drafts
            return [
                turn.view(self._changed_fragments(run_id, turn.fragments(*drafts.get(run_id, ()))))
                for run_id, turn in self._turns.items()
                if run_id in rendered or run_id in drafts
            ]

    async def _sidebar_update(self) -> Json:
        """Return any changes to the viewer's conversations and to the count of pending requests."""
        viewer, limit = self._viewer, self._listed
        sessions, waiting = await self._engine.read(
            lambda tx: (
                listings.sessions(tx, viewer, "", limit + 1, mine=True),
                approvals.count_awaiting(tx, viewer),
            )
        )

        def render_links() -> render.Fragments:
            with i18n.use_language(self._language):
                return {
                    s.id: render.fragment(
                        "link", viewer, session=s, current=s.id == self._session_id
                    )
                    for s in sessions[:limit]
                }

        update: Json = {} if waiting == self._waiting else {"waiting": waiting}
        self._waiting = waiting
        if sessions != self._sessions:
            self._sessions = sessions
            changed = self._changed_fragments(
                "conversations", await asyncio.to_thread(render_links)
            )
            update |= {"conversations": list(changed.items()), "moreListed": len(sessions) > limit}
        return update

    def _changed_fragments(self, region: str, fragments: render.Fragments) -> Json:
        """Record fragments as sent. Return them, with None for each that the browser has."""
        before = self._sent.get(region, {})
        self._sent[region] = now = {key: hash(html) for key, html in fragments.items()}
        return {key: None if before.get(key) == now[key] else fragments[key] for key in now}
