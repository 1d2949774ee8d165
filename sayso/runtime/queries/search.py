"""A person's search of the conversations that they may see, by words or by an id."""

import asyncio
from dataclasses import dataclass

from sayso.runtime.core.records import Run, Session
from sayso.runtime.core.values import Person
from sayso.runtime.people.identity import can_see_session
from sayso.runtime.ports import search
from sayso.runtime.ports.search import ConversationIndex, Excerpt, Match
from sayso.runtime.ports.store import Store, Tx
from sayso.runtime.queries import listings

EXCERPT_CHARACTERS = 240
# A message is indexed once its run begins. So this many of the latest runs that wait, were
# cancelled or failed are also looked through.
RECENT_RUNS, RECENT_CHARACTERS = 200, 5000
CURSOR = "^([0-9]{1,15}|run-[0-9a-f]{32})?$"  # A place in the index, or among the runs of an id.


@dataclass(frozen=True, slots=True)
class Hit:
    session: Session
    run: Run | None  # History that an OpenAI client brought along has none.
    seq: int | None  # None if the hit is not a ledger entry.
    role: str
    at: float
    excerpt: Excerpt


@dataclass(frozen=True, slots=True)
class Results:
    hits: list[Hit]
    cursor: str | None  # For the next page, or None on the last.
    is_complete: bool = True  # False while a backlog of messages is being indexed.


async def find(
    store: Store, index: ConversationIndex, viewer: Person, query: str, cursor: str, limit: int
) -> Results:
    """Find the runs with this id or, if there are none, the messages with these words."""

    def with_id(tx: Tx) -> list[Hit]:
        before = cursor.removeprefix("run-")
        runs = listings.runs_with_id(tx, viewer, query, before, limit + 1)
        return _hits_for_runs(tx, index, viewer, runs, query)

    if not cursor.isdigit() and ((hits := await store.read(with_id, in_thread=True)) or cursor):
        last = hits[limit - 1].run if len(hits) > limit else None
        return Results(hits[:limit], f"run-{last.id}" if last else None)

    def not_started(tx: Tx) -> list[Hit]:
        runs = listings.runs_not_started(tx, viewer, RECENT_RUNS)
        runs = [run for run in runs if index.has_words(run.content[:RECENT_CHARACTERS], query)]
        return _hits_for_runs(tx, index, viewer, runs, query)

    def owners(tx: Tx) -> tuple[list[Session], list[Run]]:
        entries = [match.entry for match in matches]
        return (
            tx.sessions.find(id=tuple({entry.session_id for entry in entries})),
            tx.runs.find(id=tuple({entry.run_id for entry in entries})),
        )

    is_complete = await index.catch_up()
    matches = await index.find(_scope(viewer), query, limit + 1, int(cursor or 0))
    sessions, runs = await store.read(owners, in_thread=True)
    visible = {session.id: session for session in sessions if can_see_session(viewer, session)}
    by_id = {run.id: run for run in runs}
    hits = await asyncio.to_thread(
        lambda: [
            _hit(index, match, session, by_id.get(match.entry.run_id), query)
            for match in matches[:limit]
            if (session := visible.get(match.entry.session_id))
        ]
    )
    hits += [] if cursor else await store.read(not_started, in_thread=True)
    hits.sort(key=lambda hit: (hit.at, hit.seq or 0), reverse=True)
    return Results(hits, str(matches[limit - 1].place) if matches[limit:] else None, is_complete)


def _scope(viewer: Person) -> str:
    if viewer.role == "admin":
        return search.tenant_scope(viewer.tenant)
    return search.owner_scope(viewer.tenant, viewer.id)


def _hit(
    index: ConversationIndex, match: Match, session: Session, run: Run | None, query: str
) -> Hit:
    entry, text = match.entry, match.text
    # Show the person's own words, unless the match is in a file or a quotation that came with them.
    is_built = run and entry.message.role == "user" and run.content != text
    if run and is_built and run.content in text and index.has_words(run.content, query):
        text = run.content
    excerpt = index.excerpt(text, query, EXCERPT_CHARACTERS)
    return Hit(session, run, entry.seq, entry.message.role, entry.created_at, excerpt)


def _hits_for_runs(
    tx: Tx, index: ConversationIndex, viewer: Person, runs: list[Run], query: str
) -> list[Hit]:
    sessions = {s.id: s for s in tx.sessions.find(id=tuple({run.session_id for run in runs}))}
    return [
        Hit(
            sessions[run.session_id],
            run,
            None,
            "user",
            run.created_at,
            index.excerpt(run.content, query, EXCERPT_CHARACTERS),
        )
        for run in runs
        if can_see_session(viewer, sessions[run.session_id])
    ]
