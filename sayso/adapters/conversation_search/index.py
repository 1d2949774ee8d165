"""Keeps the index of conversations up to date, and searches it.

A turn does none of this work. New messages are indexed once a minute, and before each search.
"""

import asyncio
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from sayso.adapters.conversation_search import matching, words
from sayso.runtime.core.errors import RowLocked
from sayso.runtime.core.records import Entry, MessageTerms, Session
from sayso.runtime.core.values import Json, digest, join_paragraphs
from sayso.runtime.ports.search import Match, scopes_of
from sayso.runtime.ports.store import Between, Store, Tx

INTERVAL_SECONDS, CATCH_UP_SECONDS = 60, 2
SESSIONS_AT_ONCE, ENTRIES_AT_ONCE = 50, 200
MAX_PARTIAL_TERMS = 8  # Of a query.
_MARKS = ("indexed_entry", "last_entry", "title")


@dataclass(frozen=True, slots=True)
class _Batch:
    """The rows for one session's entries after `after`, up to and including `through`."""

    session_id: str
    after: int
    through: int
    rows: Sequence[MessageTerms]
    title: str  # As it was when the rows were made.


class MessageIndex:
    def __init__(self, store: Store) -> None:
        self._store, self._indexing = store, asyncio.Lock()

    async def run(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_SECONDS)
            began = time.monotonic()
            while await self._index_some():  # A backlog gets at most half of the time.
                await asyncio.sleep(time.monotonic() - began)
                began = time.monotonic()

    async def catch_up(self) -> bool:
        deadline = time.monotonic() + CATCH_UP_SECONDS
        while await self._index_some():
            if time.monotonic() > deadline:
                return False
        return True

    async def find(self, scope: str, query: str, limit: int, before: int = 0) -> list[Match]:
        def job(tx: Tx) -> list[Match]:
            own = scope_term(scope)
            readings = [[own, *terms] for terms in words.readings(query)]
            terms = next((one for one in readings if matching.newest(tx, one, 1)), None)
            ids = matching.newest(tx, terms, limit, before) if terms else []
            rows = tx.message_terms.find(id=tuple(ids), order="-id")
            found = ((row, tx.entries.get(session_id=row.session_id, seq=row.seq)) for row in rows)
            return [Match(row.id, e, _said(e, _replies(tx, [e]))) for row, e in found if e]

        return await self._store.read(job, in_thread=True)

    has_words = staticmethod(words.has_words)
    excerpt = staticmethod(words.excerpt)

    async def find_closest(self, scope: str, query: str, limit: int) -> list[Entry]:
        """Like `find`, but follow its results with messages that have only some of the words."""

        def job(tx: Tx) -> list[Entry]:
            if not (terms := words.query_terms(query)):
                return []
            own = scope_term(scope)
            ids, weights = set(matching.newest(tx, [own, *terms], limit)), dict.fromkeys(terms, 1.0)
            if len(ids) < limit and len(terms) > 1:
                for term in terms[:MAX_PARTIAL_TERMS]:
                    ids.update(found := matching.newest(tx, [own, term], limit))
                    weights[term] += len(found) < limit  # A rare word counts double.
            rows = tx.message_terms.find(id=tuple(ids), order="-id")
            rows.sort(key=lambda row: -sum(weights.get(term, 0) for term in row.terms.split()))
            return _entries(tx, rows[:limit])

        return await self._store.read(job, in_thread=True)

    async def _index_some(self) -> bool:
        """Index one batch, and return whether more may be waiting."""
        async with self._indexing:
            if not (batches := await self._store.read(_next_batches, in_thread=True)):
                return False
            stored = await self._store.write(partial(_store_batches, batches), in_thread=True)
        size = sum(batch.through - batch.after for batch in batches)
        return stored > 0 and (len(batches) == SESSIONS_AT_ONCE or size >= ENTRIES_AT_ONCE)


def scope_term(scope: str) -> str:
    """Turn a scope into a term that no text can produce."""
    return f"§{digest(scope)[:24]}"


def _entries(tx: Tx, rows: Sequence[MessageTerms]) -> list[Entry]:
    found = (tx.entries.get(session_id=row.session_id, seq=row.seq) for row in rows)
    return [entry for entry in found if entry]


def _next_batches(tx: Tx) -> list[_Batch]:
    batches, room = [], ENTRIES_AT_ONCE
    for session_id in matching.waiting_sessions(tx, SESSIONS_AT_ONCE):
        [after], [last], [title] = (tx.sessions.pluck(name, id=session_id) for name in _MARKS)
        through = min(last, after + room)
        try:
            session = tx.sessions.get(id=session_id)
            rows = _rows(tx, session, through) if session and not session.parent_id else []
        except ValueError:  # The engine reports a damaged row when its session is used.
            rows = []
        batches.append(_Batch(session_id, after, through, rows, title))
        if not (room := room - (through - after)):
            break
    return batches


def _rows(tx: Tx, session: Session, through: int) -> list[MessageTerms]:
    new: Json = {"session_id": session.id, "seq": Between(session.indexed_entry + 1, through)}
    indexed = set(tx.message_terms.pluck("seq", **new))
    found = tx.entries.find(kind=("message", "aside"), order="seq", **new)
    entries = [entry for entry in found if entry.seq not in indexed]
    replies, rows = _replies(tx, entries), []
    runs = {run.id: run for run in tx.runs.find(id=tuple({entry.run_id for entry in entries}))}
    for entry in entries:
        title = session.title if entry.seq == 1 and session.named else ""
        if text := f"{_said(entry, replies)} {title}".strip():
            scopes = map(scope_term, scopes_of(session, runs.get(entry.run_id), entry))
            terms = " ".join([*scopes, *dict.fromkeys(words.terms_of(text))])
            place: Json = {"tenant": session.tenant, "session_id": session.id, "seq": entry.seq}
            rows.append(MessageTerms(terms=terms, **place))
    return rows


def _said(entry: Entry, replies: Mapping[str | None, str]) -> str:
    """Return what a person or the agent said in an entry. A tool's output does not count."""
    message = entry.message
    if message.role == "tool":
        return replies.get(message.call_id, "")
    # Of the text between the engine and the model, people see only the results of a plan's steps.
    return message.content if entry.kind == "message" or message.role == "assistant" else ""


def _replies(tx: Tx, entries: Sequence[Entry]) -> dict[str | None, str]:
    """Return, by call, the agent's question with its answer, or the reasons given with votes."""
    results = [entry for entry in entries if entry.message.role == "tool"]
    if not results:
        return {}
    runs, replies = tuple({entry.run_id for entry in results}), dict[str | None, str]()
    for decision in tx.decisions.find(session_id=results[0].session_id, run_id=runs):
        if call := decision.call:
            question = (
                str(call.arguments.get("question", "")) if decision.kind == "question" else ""
            )
            said = (replies.get(call.id, ""), question, *(vote.reason for vote in decision.votes))
            replies[call.id] = join_paragraphs(*said)
    return replies


def _store_batches(batches: Sequence[_Batch], tx: Tx) -> int:
    """Store each batch that no other node has stored, and return how many those were."""
    stored = 0
    for batch in batches:
        try:  # The session's lock also keeps its entries from being erased meanwhile.
            tx.sessions.claim(id=batch.session_id)
        except RowLocked:
            continue
        except ValueError:  # It is locked, although it is damaged.
            pass
        where = {"id": batch.session_id, "indexed_entry": batch.after, "title": batch.title}
        if tx.sessions.update(where, indexed_entry=batch.through):
            numbers = tuple(row.seq for row in batch.rows)
            left = tx.entries.pluck("seq", session_id=batch.session_id, seq=numbers)
            done = tx.message_terms.pluck("seq", session_id=batch.session_id, seq=numbers)
            tx.message_terms.add(*(r for r in batch.rows if r.seq in left and r.seq not in done))
            stored += 1
    return stored
