"""Paginated lists and searches of the records that a person may see.

A `before` or `after` argument is the cursor: the sort key of the last item of the previous page.
Sessions, runs and decisions are listed newest first, and agents and schedules by id.
"""

import re
from collections.abc import Iterable
from functools import partial

from sayso.runtime.core.records import Agent, Run, Schedule, Session
from sayso.runtime.core.states import Status
from sayso.runtime.core.values import Json, Person
from sayso.runtime.people import access
from sayso.runtime.people.identity import can_see_session
from sayso.runtime.ports.store import Above, Below, Between, Tx
from sayso.runtime.queries import visibility
from sayso.runtime.runs.sessions import conversation_key
from sayso.runtime.schedules import operations

_TIME_DIGITS = 12  # An id begins with its creation time in milliseconds, in hexadecimal.
_ID_SPREAD_MS = 1000  # The ids that belong to one run are created within this time of each other.
_AFTER_ALL_IDS = "g"  # This letter sorts after every hexadecimal digit.


def agents(tx: Tx, viewer: Person, after: int, limit: int | None) -> list[Agent]:
    """List the agents that the viewer may use. The operator gets those of all tenants."""
    found = tx.agents.find(order="id", id=Above(after), **access.tenant_filter(viewer))
    return [agent for agent in found if access.may_use(tx, viewer, agent)][:limit]


def tenant_agents(tx: Tx, viewer: Person, after: int, limit: int) -> list[Agent]:
    """List the agents that the viewer may use in the tenant that they are acting in."""
    return access.usable_agents(tx, viewer, id=Above(after))[:limit]


def agent_names(tx: Tx, viewer: Person, sessions: Iterable[Session]) -> dict[int, str]:
    """Return the names of these sessions' agents, by id."""
    ids = tuple({session.agent_id for session in sessions})
    found = tx.agents.find(id=ids, **visibility.own_tenant(viewer))
    return {agent.id: agent.name for agent in found}


def all_agent_names(tx: Tx, viewer: Person) -> dict[int, str]:
    """Return agents' names by id, to label the things that the viewer can see."""
    return {agent.id: agent.name for agent in tx.agents.find(**access.tenant_filter(viewer))}


def schedules(tx: Tx, viewer: Person, after: str, limit: int) -> list[Schedule]:
    where = operations.scope(tx, viewer)
    found = tx.schedules.find(id=Above(after), order="id", limit=limit, **where)
    return [operations.with_agent_problem(tx, schedule) for schedule in found]


def sessions(
    tx: Tx,
    viewer: Person,
    before: str,
    limit: int,
    *,
    archived: bool = False,
    mine: bool = False,
    agent_id: int | None = None,
    name: str | None = None,
) -> list[Session]:
    """List sessions by their last activity, without those of sub-agents.

    `before` is empty, or a `views.session_cursor`. With `name`, list the sessions of the viewer's
    conversation of that name, whether or not they are archived.
    """
    where = visibility.own_sessions(viewer) if mine else visibility.sessions(viewer)
    if agent_id is not None:
        if agent_id not in where.get("agent_id", (agent_id,)):
            return []
        where["agent_id"] = agent_id
    if name is None:
        where["archived"] = archived
    else:
        agents = tx.agents.pluck("id", tenant=viewer.tenant)
        keys = tuple(conversation_key(viewer, one, name) for one in agents)
        where["id"] = tuple(tx.sessions.pluck("id", conversation=keys))
    find = partial(tx.sessions.find, parent_id=None, **where)
    time, _, last_id = before.partition("_")
    found = find(order="-active_at", limit=limit, active_at=Below(float(time or "inf")))
    # Either end of the page may cut through the sessions of one instant.
    if len(found) == limit:
        found += find(active_at=found[-1].active_at)
    if time:
        found += [session for session in find(active_at=float(time)) if session.id < last_id]
    by_place = {(session.active_at, session.id): session for session in found}
    return [by_place[place] for place in sorted(by_place, reverse=True)[:limit]]


def runs(tx: Tx, viewer: Person, status: Status | None, before: str, limit: int) -> list[Run]:
    where = _runs_before(tx, viewer, before) | ({"status": status} if status else {})
    return tx.runs.find(order="-id", limit=limit, **where)


def runs_not_started(tx: Tx, viewer: Person, among: int) -> list[Run]:
    """List runs that never began, and so are in no ledger, out of the latest `among` by status."""
    latest = partial(tx.runs.pluck, "id", order="-id", limit=among, **visibility.runs(tx, viewer))
    statuses = (Status.QUEUED, Status.PAUSED, Status.CANCELLED, Status.FAILED)
    ids = tuple(run_id for status in statuses for run_id in latest(status=status))
    unread = (run for run in tx.runs.find(id=ids, run_version=0) if not run.callers)
    return sorted(unread, key=lambda run: run.id, reverse=True)


def sub_agent_runs(tx: Tx, run: Run, until: float) -> list[Run]:
    """List the runs that this run delegated before the time `until`, oldest first."""
    meanwhile = Between(run.id[:_TIME_DIGITS], _id_prefix(int(until * 1000) + _ID_SPREAD_MS))
    child_sessions = tx.sessions.distinct("id", id=meanwhile, parent_id=run.session_id)
    found = tx.runs.find(session_id=tuple(child_sessions), order="id")
    return [child for child in found if child.callers and child.callers[-1].run_id == run.id]


def runs_with_id(tx: Tx, viewer: Person, query: str, before: str, limit: int) -> list[Run]:
    """Find runs by their own id or the id of their message, turn, trace, session or approval."""
    found = tx.runs.find(client_message_id=query)
    if re.fullmatch("[0-9a-f]{8,32}", hex_id := query.lower()):
        with_prefix = Between(hex_id, hex_id + _AFTER_ALL_IDS)  # A card shows only an id's start.
        decisions = tx.decisions.find(id=with_prefix, limit=limit)
        found += tx.runs.find(id=tuple(decision.run_id for decision in decisions))
        found += tx.runs.find(id=hex_id) + tx.runs.find(session_id=hex_id)
        # These fields have no index, so search only the runs that were created at about that time.
        created = int(hex_id[:_TIME_DIGITS], 16)
        nearby = Between(_id_prefix(created - _ID_SPREAD_MS), _id_prefix(created + _ID_SPREAD_MS))
        for field in ("message_id", "turn_id", "trace_id"):
            where: Json = {"id": nearby, field: hex_id}
            found += tx.runs.find(**where)
    their_sessions = tx.sessions.find(id=tuple({run.session_id for run in found}))
    visible = {session.id for session in their_sessions if can_see_session(viewer, session)}
    bound = before or _AFTER_ALL_IDS
    by_id = {run.id: run for run in found if run.session_id in visible and run.id < bound}
    return [by_id[run_id] for run_id in sorted(by_id, reverse=True)[:limit]]


def _runs_before(tx: Tx, viewer: Person, before: str) -> Json:
    return visibility.runs(tx, viewer) | ({"id": Below(before)} if before else {})


def _id_prefix(milliseconds: int) -> str:
    return f"{milliseconds:0{_TIME_DIGITS}x}"
