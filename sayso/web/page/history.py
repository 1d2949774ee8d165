"""Read a session's turns for the page, a few at a time."""

from dataclasses import dataclass, field

from sayso.runtime.core.records import Decision, Entry, Event, Run
from sayso.runtime.ports.store import Above, Below, Tx

PAGE = 20


@dataclass(frozen=True, slots=True)
class Turn:
    """A run, and all that is stored about it."""

    run: Run
    entries: list[Entry] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    decisions: dict[str, Decision] = field(default_factory=dict)


def page(
    tx: Tx, session_id: str, before: Run | None = None, *, fork: Run | None = None
) -> tuple[list[Run], bool]:
    """A branch's last runs, oldest first, and whether it has earlier ones.

    The branch is the current one, or the one that `fork` set aside.
    It goes by runs and not by the ledger, which knows nothing of a message that never began.
    """
    found: list[Run] = []
    while len(found) <= PAGE:
        end = _first_try(tx, before) if before else fork
        where = {"created_at": Below(end.created_at)} if end else {}
        runs = tx.runs.find(
            session_id=session_id, order="-created_at", limit=PAGE + 1 - len(found), **where
        )
        cut = next((number for number, run in enumerate(runs, 1) if run.replaces), None)
        found += runs[:cut]
        if cut is None:
            break
        before = found[-1]
    return found[:PAGE][::-1], len(found) > PAGE


def turns(tx: Tx, runs: list[Run]) -> list[Turn]:
    """These runs of one session, in full."""
    if not runs:
        return []
    found = {run.id: Turn(run) for run in runs}
    session_id, ids = runs[0].session_id, tuple(found)
    start = Above(min(run.after_event for run in runs))
    for entry in tx.entries.find(session_id=session_id, run_id=ids, order="seq"):
        found[entry.run_id].entries.append(entry)
    for event in tx.events.find(session_id=session_id, run_id=ids, seq=start, order="seq"):
        found[event.run_id].events.append(event)
    for decision in tx.decisions.find(session_id=session_id, run_id=ids):
        found[decision.run_id].decisions[decision.id] = decision
    return list(found.values())


def _first_try(tx: Tx, run: Run) -> Run:
    """The turn whose place this one has taken. As in the ledger, both must have begun."""
    while run.replaces and run.run_version:
        replaced = tx.runs.get(session_id=run.session_id, turn_id=run.replaces)
        if replaced is None or not replaced.run_version:
            break
        run = replaced
    return run
