"""Reads a session's current branch from its ledger.

The ledger is append-only. A retry or an edit adds a `branch` entry, which makes readers skip back
to an earlier entry.
"""

from sayso.runtime.core.records import Entry, Run, Session
from sayso.runtime.ports.store import Below, Tx

PAGE = 100


def branch(tx: Tx, session_id: str, *, before: int, limit: int) -> list[Entry]:
    """Return the last `limit` entries of the branch that leads to entry `before`, oldest first."""
    found: list[Entry] = []
    while len(found) < limit:
        page = tx.entries.find(
            session_id=session_id, seq=Below(before), order="-seq", limit=limit - len(found)
        )
        fork = next((i for i, entry in enumerate(page) if entry.kind == "branch"), None)
        found += page[:fork]
        if fork is None:
            break
        before = (page[fork].parent or 0) + 1
    return found[::-1]


def recent(tx: Tx, session: Session, resuming: Run | None) -> list[Entry]:
    """Return a run's history: the entries that no compaction covers, and all of its own."""
    entries: list[Entry] = []
    before, start = session.last_entry + 1, 0
    while before > start + 1:
        limit = max(PAGE, len(entries) // 2)
        page = branch(tx, session.id, before=before, limit=limit)
        entries[:0] = page
        start = max([start, *(e.parent or 0 for e in page if e.kind == "compaction")])
        before = page[0].seq if len(page) == limit else 0
    # A turn that began before the compaction's end, and continued after it, is needed whole.
    entries = [entry for entry in entries if entry.seq > start]
    asked = {None, *(call.id for entry in entries for call in entry.message.calls)}
    ids = {entry.run_id for entry in entries if entry.message.call_id not in asked}
    ids |= {resuming.id} if resuming else set()
    if ids and start:
        where = {
            "seq": Below(start + 1),
            "run_id": tuple(ids),
            "kind": ("message", "aside", "summary"),
        }
        entries[:0] = tx.entries.find(session_id=session.id, order="seq", limit=None, **where)
    return entries
