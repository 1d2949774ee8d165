"""Look up sessions, runs, decisions and schedules on a person's behalf.

A record that the viewer may not see raises `NotFound`, exactly as a missing record does.
"""

from collections.abc import Iterator
from itertools import islice

from sayso.runtime.approvals.voters import may_see
from sayso.runtime.core.errors import Conflict, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import (
    Agent,
    Decision,
    Delivery,
    Entry,
    Plan,
    Run,
    Session,
)
from sayso.runtime.core.states import UNFINISHED, Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.history import ledger
from sayso.runtime.people.access import tenant_filter
from sayso.runtime.people.identity import can_see_session
from sayso.runtime.ports.store import Above, Below, Tx
from sayso.runtime.schedules import operations

MAX_LISTED = 1000


def session(tx: Tx, viewer: Person, session_id: str, agent_id: int | None = None) -> Session:
    """Return a session. If `agent_id` is given, the session must belong to that agent."""
    found = tx.sessions.get(id=session_id)
    if (
        found is None
        or not can_see_session(viewer, found)
        or agent_id not in (None, found.agent_id)
    ):
        raise NotFound("There is no such session.")
    return found


def unfinished_runs(tx: Tx, session: Session) -> list[Run]:
    """Return the session's queued, running and suspended runs, oldest first."""
    runs = tx.runs.find(session_id=session.id, status=UNFINISHED)
    return sorted(runs, key=lambda run: run.created_at)


def session_agent(tx: Tx, session: Session) -> Agent | None:
    """Return the session's agent, or None if the agent has been deleted."""
    return tx.agents.get(id=session.agent_id, tenant=session.tenant)


def history(
    tx: Tx, session: Session, *, before: int | None = None, limit: int = MAX_LISTED
) -> list[Entry]:
    """Return the latest entries of the current branch, oldest first.

    For the previous page, pass the `seq` of the oldest entry as `before`.
    """
    return ledger.branch(tx, session.id, before=before or session.last_entry + 1, limit=limit)


def run(tx: Tx, viewer: Person, run_id: str) -> Run:
    """Return a run, if the viewer may see its session or the decision that it waits for."""
    found = tx.runs.get(id=run_id)
    if found and (its_session := tx.sessions.get(id=found.session_id)):
        awaited = found.decision_id and tx.decisions.get(id=found.decision_id)
        if can_see_session(viewer, its_session) or (awaited and may_see(tx, viewer, awaited)):
            return found
    raise NotFound("There is no such run.")


def run_and_session(tx: Tx, viewer: Person, run_id: str) -> tuple[Run, Session]:
    """Return a run and its session, if the viewer may see the whole session.

    Use this before showing a run's files or events, which an approver may not see.
    """
    found = tx.runs.get(id=run_id)
    its_session = tx.sessions.get(id=found.session_id) if found else None
    if found is None or its_session is None or not can_see_session(viewer, its_session):
        raise NotFound("There is no such run.")
    return found, its_session


def run_with_plan(tx: Tx, viewer: Person, plan_id: str) -> tuple[Run, Plan]:
    """Return a plan with its latest run. A retry continues the plan of the run that it replaces."""
    found = max(tx.runs.find(plan_id=plan_id), key=lambda run: run.created_at, default=None)
    its_session = tx.sessions.get(id=found.session_id) if found else None
    if not (found and found.plan and its_session and can_see_session(viewer, its_session)):
        raise NotFound("There is no such plan.")
    return found, found.plan


def run_of_turn(tx: Tx, session: Session, turn_id: str) -> Run | None:
    return tx.runs.get(session_id=session.id, turn_id=turn_id)


def blocked_run(tx: Tx, viewer: Person, run_id: str) -> tuple[Run, str]:
    """Return a run that needs recovery, and the id of the decision that unblocks it.

    The decision is checked instead of the status, because the run may be waiting for a sub-agent
    whose own run is the blocked one.
    """
    found = run(tx, viewer, run_id)
    decision_id = found.decision_id
    if decision_id is None or not tx.decisions.count(id=decision_id, kind=("outcome", "change")):
        raise Conflict(
            Text(
                "The run is {status}, not {wanted}.",
                status=found.status,
                wanted=Status.RECOVERY_BLOCKED,
            )
        )
    return found, decision_id


def awaited_decision(tx: Tx, run: Run) -> Decision | None:
    """Return the decision that the run waits for, which may be a sub-agent's."""
    return tx.decisions.get(id=run.decision_id, tenant=run.tenant) if run.decision_id else None


def deliveries(tx: Tx, viewer: Person, schedule_id: str, after: int, limit: int) -> list[Delivery]:
    """Return a page of a webhook's stored deliveries, oldest first."""
    source = operations.get(tx, viewer, schedule_id).id
    return tx.deliveries.find(source=source, id=Above(after), order="id", limit=limit)


def decision(tx: Tx, viewer: Person, decision_id: str) -> Decision:
    found = tx.decisions.get(id=decision_id)
    if found is None or not may_see(tx, viewer, found):
        raise NotFound("There is no such request.")
    return found


def decisions(
    tx: Tx, viewer: Person, status: str | None, before: str | None = None, limit: int = MAX_LISTED
) -> list[Decision]:
    """Return the latest decisions, oldest first.

    For the previous page, pass the id of the oldest decision as `before`.
    """
    return list(islice(newest_decisions(tx, viewer, status, before, limit), limit))[::-1]


def newest_decisions(
    tx: Tx, viewer: Person, status: str | None, before: str | None, batch_size: int, **where: object
) -> Iterator[Decision]:
    """Yield the decisions that the viewer may see, newest first."""
    where |= tenant_filter(viewer) | ({"status": status} if status else {})
    cursor = decision(tx, viewer, before) if before else None
    return (d for d in _decisions_before(tx, where, cursor, batch_size) if may_see(tx, viewer, d))


def _decisions_before(
    tx: Tx, where: Json, cursor: Decision | None, batch_size: int
) -> Iterator[Decision]:
    """Yield decisions in descending order of time and then id, reading them in growing batches."""
    if cursor:
        same_time = tx.decisions.find(order="-id", created_at=cursor.created_at, **where)
        yield from (d for d in same_time if d.id < cursor.id)
    bound = {"created_at": Below(cursor.created_at)} if cursor else {}
    while batch := tx.decisions.find(order="-created_at", limit=batch_size, **where, **bound):
        # The limit may have cut through the decisions of one instant, so read those in full.
        oldest = batch[-1].created_at
        batch = [d for d in batch if d.created_at > oldest]
        batch += tx.decisions.find(created_at=oldest, **where)
        yield from sorted(batch, key=lambda d: (d.created_at, d.id), reverse=True)
        bound, batch_size = {"created_at": Below(oldest)}, batch_size * 2
