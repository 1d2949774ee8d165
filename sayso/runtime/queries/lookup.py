"""What a person may read. What they may not is reported as not existing."""

from collections.abc import Iterator
from itertools import islice

from sayso.runtime.approvals.voters import may_see
from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import Decision, Entry, Run, Session
from sayso.runtime.core.values import Json, Person
from sayso.runtime.history import ledger
from sayso.runtime.people.access import of_agents, within
from sayso.runtime.people.identity import sees
from sayso.runtime.ports.store import Below, Tx

MAX_LISTED = 1000


def session(tx: Tx, person: Person, session_id: str, agent_id: int | None = None) -> Session:
    found = tx.sessions.get(id=session_id)
    if found is None or not sees(person, found) or agent_id not in (None, found.agent_id):
        raise NotFound("There is no such session.")
    return found


def own_sessions(tx: Tx, person: Person, limit: int = 50) -> list[Session]:
    return tx.sessions.find(
        tenant=person.tenant,
        owner=person.id,
        parent_id=None,
        order="-active_at",
        limit=limit,
        **of_agents(person),
    )


def run(tx: Tx, person: Person, run_id: str) -> Run:
    found = tx.runs.get(id=run_id)
    if found and (its_session := tx.sessions.get(id=found.session_id)):
        waits_for = found.decision_id and tx.decisions.get(id=found.decision_id)
        if sees(person, its_session) or (waits_for and may_see(tx, person, waits_for)):
            return found
    raise NotFound("There is no such run.")


def history(
    tx: Tx, session: Session, *, before: int | None = None, limit: int = MAX_LISTED
) -> list[Entry]:
    """The current branch, oldest first; `before` an entry's `seq` pages back."""
    return ledger.branch(tx, session.id, before=before or session.last_entry + 1, limit=limit)


def decision(tx: Tx, person: Person, decision_id: str) -> Decision:
    found = tx.decisions.get(id=decision_id)
    if found is None or not may_see(tx, person, found):
        raise NotFound("There is no such request.")
    return found


def decisions(
    tx: Tx, person: Person, status: str | None, before: str | None = None, limit: int = MAX_LISTED
) -> list[Decision]:
    """The newest, oldest first; `before` a request's id pages back."""
    where = within(person) | ({"status": status} if status else {})
    older = _older(tx, where, decision(tx, person, before) if before else None, limit)
    return list(islice((one for one in older if may_see(tx, person, one)), limit))[::-1]


def _older(tx: Tx, where: Json, than: Decision | None, batch: int) -> Iterator[Decision]:
    """Newest first. Those of one instant come together, in the order of their ids."""
    if than:
        twins = tx.decisions.find(order="-id", created_at=than.created_at, **where)
        yield from (twin for twin in twins if twin.id < than.id)
    bound = {"created_at": Below(than.created_at)} if than else {}
    while found := tx.decisions.find(order="-created_at", limit=batch, **where, **bound):
        last = found[-1].created_at
        found = [one for one in found if one.created_at > last]
        found += tx.decisions.find(created_at=last, **where)
        yield from sorted(found, key=lambda one: (one.created_at, one.id), reverse=True)
        bound, batch = {"created_at": Below(last)}, batch * 2
