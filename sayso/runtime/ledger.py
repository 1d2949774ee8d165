"""Read a session's current branch out of its ledger."""

from sayso.runtime.ports.store import Below, Tx
from sayso.runtime.records import Entry, Run, Session

# A turn reads no more than this, so its cost does not grow with the session. The window moves in
# steps, because each move costs the provider's cache of the request's prefix.
WINDOW, STEP = 500, 100


def branch(tx: Tx, session_id: str, *, before: int, limit: int) -> list[Entry]:
    """The last `limit` entries on the way to entry `before`, oldest first."""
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
    """What a run's requests are made from: the latest entries, and all of a resuming run's."""
    entries = branch(tx, session.id, before=session.last_entry + 1, limit=WINDOW)
    if len(entries) < WINDOW:
        return entries
    start = -(-entries[0].seq // STEP) * STEP
    entries = [entry for entry in entries if entry.seq >= start]
    if resuming:
        own = tx.entries.find(
            session_id=session.id, seq=Below(start), run_id=resuming.id, order="seq"
        )
        entries = [entry for entry in own if entry.kind != "branch"] + entries
    return entries
