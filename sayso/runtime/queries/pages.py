"""Pages of what a person may see, newest first. Only a search costs more as more is stored."""

import re

import orjson

from sayso.runtime.approvals.voters import may_see
from sayso.runtime.core.records import Decision, Run, Session
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people.access import of_agents
from sayso.runtime.people.identity import sees
from sayso.runtime.ports.store import Below, Between, Containing, Tx

_TIME_DIGITS = 12  # An id begins with the millisecond in which it was made.
_TOGETHER_MS = 1000  # A run's ids are made within so long of each other.


def sessions(tx: Tx, person: Person, before: float | None, limit: int) -> list[Session]:
    where = (
        _scope(person, "owner")
        | of_agents(person)
        | ({"active_at": Below(before)} if before else {})
    )
    return tx.sessions.find(order="-active_at", limit=limit, parent_id=None, **where)


def runs(tx: Tx, person: Person, status: Status | None, before: str, limit: int) -> list[Run]:
    where = _runs(tx, person, before) | ({"status": status} if status else {})
    return tx.runs.find(order="-id", limit=limit, **where)


def saying(tx: Tx, person: Person, words: str, before: str, limit: int) -> list[Run]:
    """Runs whose message or answer holds these words. This one reads until it has found enough."""
    found = {
        run.id: run
        for field in ("content", "answer")
        for run in tx.runs.find(
            order="-id", limit=limit, **(_runs(tx, person, before) | {field: Containing(words)})
        )
    }
    return [found[run_id] for run_id in sorted(found, reverse=True)[:limit]]


def identified(tx: Tx, person: Person, some_id: str, before: str, limit: int) -> list[Run]:
    """Runs by their own id, or that of their message, turn, trace, session or approval."""
    found = tx.runs.find(client_message_id=some_id)
    if re.fullmatch("[0-9a-f]{8,32}", ours := some_id.lower()):
        begins = Between(ours, f"{ours}g")  # A card shows only the start of its id.
        asked = tx.decisions.find(id=begins, limit=limit)
        found += tx.runs.find(id=tuple(decision.run_id for decision in asked))
        found += tx.runs.find(id=ours) + tx.runs.find(session_id=ours)
        made = int(ours[:_TIME_DIGITS], 16)
        near = Between(*(f"{made + way * _TOGETHER_MS:012x}" for way in (-1, 1)))
        for field in ("message_id", "turn_id", "trace_id"):
            where: Json = {"id": near, field: ours}
            found += tx.runs.find(**where)
    held = tx.sessions.find(id=tuple({run.session_id for run in found}))
    seen = {session.id for session in held if sees(person, session)}
    unique = {run.id: run for run in found if run.session_id in seen and run.id < (before or "g")}
    return [unique[run_id] for run_id in sorted(unique, reverse=True)[:limit]]


def delegated(tx: Tx, run: Run, until: float) -> list[Run]:
    """The runs of its sub-agents."""
    meanwhile = Between(run.id[:_TIME_DIGITS], f"{int(until * 1000) + _TOGETHER_MS:012x}")
    children = tx.sessions.distinct("id", id=meanwhile, parent_id=run.session_id)
    found = tx.runs.find(session_id=tuple(children), order="id")
    return [child for child in found if child.callers and child.callers[-1].run_id == run.id]


def lately_decided(tx: Tx, person: Person, limit: int) -> list[Decision]:
    """Of the tenant's last few, those that the person may see."""
    entries = tx.audit.find(kind="settled", tenant=person.tenant, order="-seq", limit=limit)
    ids = tuple(orjson.loads(entry.facts)["request"] for entry in entries)
    found = [decision for decision in tx.decisions.find(id=ids) if may_see(tx, person, decision)]
    return sorted(found, key=lambda decision: ids.index(decision.id))


def _runs(tx: Tx, person: Person, before: str) -> Json:
    where = _scope(person, "sender_id") | ({"id": Below(before)} if before else {})
    if limited := of_agents(person):
        where["session_id"] = tuple(
            tx.sessions.distinct("id", **_scope(person, "owner"), **limited)
        )
    return where


def _scope(person: Person, whose: str) -> Json:
    return {"tenant": person.tenant} | ({} if person.role == "admin" else {whose: person.id})
