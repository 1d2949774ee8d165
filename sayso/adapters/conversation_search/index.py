"""Keeps the index of conversations up to date, and searches it.

A turn does none of this work. New messages are indexed once a minute, and before each search.
"""

import asyncio
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

from sayso.adapters.conversation_search import matching
from sayso.adapters.knowledge import tokenizer
from sayso.runtime.core.errors import RowLocked
from sayso.runtime.core.records import Entry, MessageTerms, Session
from sayso.runtime.core.values import digest
from sayso.runtime.ports.search import scopes_of
from sayso.runtime.ports.store import Between, Store, Tx

INTERVAL_SECONDS, CATCH_UP_SECONDS = 60, 2
SESSIONS_AT_ONCE, ENTRIES_AT_ONCE = 50, 200
MAX_TERMS, MAX_PARTIAL_TERMS = 32, 8  # Of a query.
_MARKS = ("indexed_entry", "last_entry")


@dataclass(frozen=True, slots=True)
class _Batch:
    """The rows for one session's entries after `after`, up to and including `through`."""

    session_id: str
    after: int
    through: int
    rows: Sequence[MessageTerms]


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

    async def find(self, scope: str, query: str, limit: int) -> list[Entry]:
        def job(tx: Tx) -> list[Entry]:
            terms = query_terms(query)
            ids = matching.newest(tx, [scope_term(scope), *terms], limit) if terms else []
            return _entries(tx, tx.message_terms.find(id=tuple(ids), order="-id"))

        return await self._store.read(job, in_thread=True)

    async def find_closest(self, scope: str, query: str, limit: int) -> list[Entry]:
        """Like `find`, but follow its results with messages that have only some of the words."""

        def job(tx: Tx) -> list[Entry]:
            if not (terms := query_terms(query)):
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


def query_terms(query: str) -> list[str]:
    weights = tokenizer.of_query(query)
    return ([term for term, weight in weights.items() if weight >= 1] or list(weights))[:MAX_TERMS]


def scope_term(scope: str) -> str:
    """Turn a scope into a term that no text can produce."""
    return f"§{digest(scope)[:24]}"


def _entries(tx: Tx, rows: Sequence[MessageTerms]) -> list[Entry]:
    found = (tx.entries.get(session_id=row.session_id, seq=row.seq) for row in rows)
    return [entry for entry in found if entry]


def _next_batches(tx: Tx) -> list[_Batch]:
    batches, room = [], ENTRIES_AT_ONCE
    for session_id in matching.waiting_sessions(tx, SESSIONS_AT_ONCE):
        [after], [last] = (tx.sessions.pluck(name, id=session_id) for name in _MARKS)
        through = min(last, after + room)
        try:
            session = tx.sessions.get(id=session_id)
            rows = _rows(tx, session, through) if session and not session.parent_id else []
        except ValueError:  # The engine reports a damaged row when its session is used.
            rows = []
        batches.append(_Batch(session_id, after, through, rows))
        if not (room := room - (through - after)):
            break
    return batches


def _rows(tx: Tx, session: Session, through: int) -> list[MessageTerms]:
    new = Between(session.indexed_entry, through + 1)
    entries = [
        entry
        for entry in tx.entries.find(session_id=session.id, seq=new, kind="message", order="seq")
        if session.indexed_entry < entry.seq <= through
        and entry.message.role != "tool"
        and entry.message.content
    ]
    runs = {run.id: run for run in tx.runs.find(id=tuple({entry.run_id for entry in entries}))}
    return [
        MessageTerms(
            tenant=session.tenant,
            session_id=session.id,
            seq=entry.seq,
            terms=" ".join(
                [
                    *map(scope_term, scopes_of(session, runs.get(entry.run_id), entry)),
                    *dict.fromkeys(tokenizer.terms(entry.message.content)),
                ]
            ),
        )
        for entry in entries
    ]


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
        where = {"id": batch.session_id, "indexed_entry": batch.after}
        if tx.sessions.update(where, indexed_entry=batch.through):
            numbers = tuple(row.seq for row in batch.rows)
            left = tx.entries.pluck("seq", session_id=batch.session_id, seq=numbers)
            tx.message_terms.add(*(row for row in batch.rows if row.seq in left))
            stored += 1
    return stored
