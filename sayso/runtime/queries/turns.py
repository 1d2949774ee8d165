"""Read a session's turns, a page at a time, with their messages, events and decisions."""

from dataclasses import dataclass, field, replace
from functools import partial

from sayso.runtime.approvals import voters
from sayso.runtime.core.records import Decision, Entry, Event, Run, Session
from sayso.runtime.core.values import Person
from sayso.runtime.people.identity import can_see_session, last_erasure
from sayso.runtime.ports.store import Above, Below, Between, Tx
from sayso.runtime.queries import lookup

PAGE = 20
FIRST_RANGE = 1000  # Of events.
_ENDINGS, _NO_BOUND = ("complete", "error", "cancel"), 2**62


@dataclass(frozen=True, slots=True)
class StoredTurn:
    """A run, and everything that is stored about it."""

    run: Run
    entries: list[Entry] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    decisions: dict[str, Decision] = field(default_factory=dict)
    viewers_groups: frozenset[str] = frozenset()  # Read only if a decision names a group.


@dataclass(frozen=True, slots=True)
class Activity:
    """The records that change while a session is active. Compare two to detect a change."""

    session: Session | None
    unfinished_runs: list[Run]
    awaited_decisions: list[Decision | None]
    last_erasure: str | None = None  # An erasure can delete or change turns that have ended.


def activity(tx: Tx, viewer: Person, session_id: str) -> Activity:
    """Read a session's activity. It is empty if the viewer can see no such session."""
    session = tx.sessions.get(id=session_id)
    if session is None or not can_see_session(viewer, session):
        return Activity(None, [], [])
    runs = lookup.unfinished_runs(tx, session)
    awaited = [lookup.awaited_decision(tx, run) for run in runs if run.decision_id]
    return Activity(session, runs, awaited, last_erasure(tx, session.tenant))


def runs_by_id(tx: Tx, session: Session, run_ids: tuple[str, ...]) -> list[Run]:
    """Return the session's runs that have these ids."""
    return [run for run in tx.runs.find(id=run_ids) if run.session_id == session.id]


def page(
    tx: Tx, session: Session, before: Run | None = None, *, fork: Run | None = None
) -> tuple[list[Run], bool]:
    """Return a branch's latest runs, oldest first, and whether it has earlier runs.

    The branch is the current one or, with `fork`, the one that this retry or edit replaced. This
    reads runs instead of the ledger, because the ledger has no entry for a run that never started.
    """
    found: list[Run] = []
    while len(found) <= PAGE:
        end = _first_attempt(tx, before) if before else fork
        where = {"created_at": Below(end.created_at)} if end else {}
        runs = tx.runs.find(
            session_id=session.id, order="-created_at", limit=PAGE + 1 - len(found), **where
        )
        # Stop after a retry or an edit. The next round skips the runs that it replaced.
        cut = next((number for number, run in enumerate(runs, 1) if run.replaces), None)
        found += runs[:cut]
        if cut is None:
            break
        before = found[-1]
    return found[:PAGE][::-1], len(found) > PAGE


def fork_to_show(tx: Tx, session: Session, run: Run) -> Run | None:
    """Return a `fork` for `page` that shows this run, or None if the latest page shows it."""
    if any(shown.id == run.id for shown in page(tx, session)[0]):
        return None
    later = tx.runs.find(
        session_id=session.id, created_at=Above(run.created_at), order="created_at", limit=PAGE // 2
    )
    # A retry or an edit may have set the run aside, so the page ends before the first of those.
    return next((other for other in later if other.replaces), later[-1] if later else None)


def load(tx: Tx, runs: list[Run], viewer: Person | None = None) -> list[StoredTurn]:
    """Read everything that is stored about these runs, which must belong to one session."""
    if not runs:
        return []
    found = {run.id: StoredTurn(run) for run in runs}
    session_id, ids = runs[0].session_id, tuple(found)
    stored, end = _events_of(tx, runs)
    for event in stored:
        found[event.run_id].events.append(event)
    span = Between(min(run.after_entry for run in runs) + 1, _last_entry(tx, runs[-1], end))
    for entry in tx.entries.find(session_id=session_id, run_id=ids, seq=span, order="seq"):
        found[entry.run_id].entries.append(entry)
    for decision in tx.decisions.find(session_id=session_id, run_id=ids):
        found[decision.run_id].decisions[decision.id] = decision
    decisions = (decision for turn in found.values() for decision in turn.decisions.values())
    if viewer and (in_groups := voters.groups_for(tx, viewer, *decisions)):
        return [replace(turn, viewers_groups=in_groups) for turn in found.values()]
    return list(found.values())


def _events_of(tx: Tx, runs: list[Run]) -> tuple[list[Event], int | None]:
    """Return the runs' events and, if all have ended, the `seq` of the event that ended the last.

    Events have no index by run. Reading growing ranges keeps old turns of a long session cheap.
    """
    session_id, open_ids = runs[0].session_id, {run.id for run in runs}
    last = max(tx.sessions.pluck("last_event", id=session_id), default=0)
    find = partial(tx.events.find, session_id=session_id, run_id=tuple(open_ids), order="seq")
    found, seen, size = list[Event](), min(run.after_event for run in runs), FIRST_RANGE
    while open_ids and seen < last:
        found += (more := find(seq=Between(seen + 1, seen + size)))
        open_ids -= {event.run_id for event in more if event.type in _ENDINGS}
        seen, size = seen + size, size * 4
    return found, None if open_ids else found[-1].seq


def _last_entry(tx: Tx, run: Run, end: int | None) -> int:
    """Return a `seq` that is not below that of any entry written up to the event `end`."""
    if end is None:
        return _NO_BOUND
    later = {"created_at": Above(run.created_at), "after_event": Above(end - 1)}
    bounds = tx.runs.pluck(
        "after_entry", session_id=run.session_id, order="created_at", limit=1, **later
    )
    return max(bounds, default=0) or _NO_BOUND


def _first_attempt(tx: Tx, run: Run) -> Run:
    """Follow retries and edits back to the original run.

    As in the ledger, one run replaces another only if both of them have started.
    """
    while run.replaces and run.run_version:
        replaced = tx.runs.get(session_id=run.session_id, turn_id=run.replaces)
        if replaced is None or not replaced.run_version:
            break
        run = replaced
    return run
