"""Reads a session's current branch from its ledger.

The ledger is append-only. A retry or an edit adds a `branch` entry, which makes readers skip back
to an earlier entry. A run's summary of its tool calls points back too, past the entries that it
covers, so that a long run does not read them again each time that it resumes.
"""

from collections.abc import Iterator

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


def is_summarized_with(entry: Entry, run_id: str) -> bool:
    """Whether a later summary of this run's tool calls replaces the entry."""
    message = entry.message
    is_call = bool(message.calls or message.call_id)
    return entry.run_id == run_id and (is_call or entry.kind == "summary")


def last_not_summarized(tx: Tx, session: Session, run_id: str) -> int:
    """Return the `parent` for a run's new summary: the last entry that stays in view."""
    for entry in _backwards(tx, session):
        if not is_summarized_with(entry, run_id):
            return entry.seq
    return 0


def recent(tx: Tx, session: Session, resuming: Run | None) -> list[Entry]:
    """Return a run's history: the entries that no compaction covers, and all of its own.

    Most of the tool calls that a summary covers are left out.
    """
    entries, start = [], 0
    for entry in _backwards(tx, session):
        if entry.seq <= start:
            break
        entries.append(entry)
        if entry.kind == "compaction":
            start = max(start, entry.parent or 0)
    entries.reverse()
    # A turn that began before the compaction's end, and continued after it, is needed whole.
    asked = {None, *(call.id for entry in entries for call in entry.message.calls)}
    ids = {entry.run_id for entry in entries if entry.message.call_id not in asked}
    if resuming and not _has_opening(entries, resuming):
        ids.add(resuming.id)
    if ids and start:
        where = {
            "seq": Below(start + 1),
            "run_id": tuple(ids),
            "kind": ("message", "aside", "summary"),
        }
        entries[:0] = tx.entries.find(session_id=session.id, order="seq", limit=None, **where)
    return entries


def _backwards(tx: Tx, session: Session) -> Iterator[Entry]:
    """Yield the current branch, newest first, without the entries that a summary points past."""
    before = session.last_entry + 1
    while before > 1 and (page := branch(tx, session.id, before=before, limit=PAGE)):
        for entry in reversed(page):
            if entry.seq < before:
                yield entry
                skips = entry.kind == "summary" and entry.parent is not None
                before = (entry.parent or 0) + 1 if skips else entry.seq
        if len(page) < PAGE:
            return


def _has_opening(entries: list[Entry], run: Run) -> bool:
    """Whether the entries include the run's first one, so that no earlier ones need be sought."""
    first = next((entry.message for entry in entries if entry.run_id == run.id), None)
    return first is not None and (first.role, first.content) == ("user", run.model_content)
