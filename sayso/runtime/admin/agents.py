"""Creates, changes and deletes agents. Each run reads its agent's row, so edits need no restart."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from sayso.runtime.core import json_checks, versions
from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound, for_field
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent, Run
from sayso.runtime.core.states import SUSPENDED, UNFINISHED, FinishReason, Status
from sayso.runtime.core.values import DEFAULT_TENANT, FIRST_AGENT, Person
from sayso.runtime.execution.graphs import GRAPHS
from sayso.runtime.people import access
from sayso.runtime.people.identity import can_see_session
from sayso.runtime.ports.knowledge import lock_knowledge_base
from sayso.runtime.ports.store import Tx
from sayso.runtime.runs import sessions
from sayso.runtime.unit_of_work import UnitOfWork

FIRST_NAME = "assistant"
FIRST_MAX_ITERATIONS = 100  # Enough to find a fault in a project, fix it and test the fix.
AgentState = Literal[
    "IDLE", "PLANNING", "EXECUTING", "RUNNING", "WAITING_USER_INPUT", "DONE", "FAILED", "ERROR"
]
_ENDED_AS: dict[Status, AgentState] = {
    Status.COMPLETED: "DONE",
    Status.FAILED: "FAILED",
    Status.CANCELLED: "IDLE",
}


@dataclass(frozen=True, slots=True)
class AgentReference:
    """A setting that names an agent, and that renaming or deleting the agent would break."""

    key: str  # Such as `channels.team.agent`.
    agent: int | str  # An id or a name.
    tenants: tuple[str, ...]  # The tenants whose agents it can refer to. Empty means all.
    any_case: bool = False

    def names(self, agent: Agent) -> bool:
        """Whether this reference refers to the agent."""
        if self.tenants and agent.tenant not in self.tenants:
            return False
        if self.any_case:
            return str(self.agent).casefold() in (str(agent.id), agent.name.casefold())
        return agent.is_named(self.agent)


def ensure_first(work: UnitOfWork) -> None:
    if not work.tx.agents.count(tenant=DEFAULT_TENANT):
        first = Agent(
            tenant=DEFAULT_TENANT,
            name=FIRST_NAME,
            description="A general assistant with every tool.",
            max_iterations=FIRST_MAX_ITERATIONS,
        )
        work.tx.agents.add(first)


def get(tx: Tx, person: Person, agent_id: int) -> Agent:
    if (agent := tx.agents.get(id=agent_id)) is None or not access.may_use(tx, person, agent):
        raise NotFound(Text("There is no agent {name}.", name=agent_id))
    return agent


def state(tx: Tx, person: Person, agent: Agent, session_id: str | None = None) -> AgentState:
    """Derive an agent's state from the runs that this person can see, preferring active ones."""
    where: dict[str, Any] = {"tenant": agent.tenant, "agent_id": agent.id}
    where |= {"id": session_id} if session_id else {}
    unfinished = tx.runs.find(status=UNFINISHED)
    among: dict[str, Any] = {"id": tuple({run.session_id for run in unfinished})} | where
    busy = tx.sessions.find(**among)
    visible = {session.id for session in busy if can_see_session(person, session)}
    runs = [run for run in unfinished if run.session_id in visible]
    if not runs:
        where |= {} if person.role == "admin" else {"owner": person.id}
        for session in tx.sessions.find(order="-active_at", limit=1, archived=False, **where):
            runs = tx.runs.find(session_id=session.id, order="-created_at", limit=1)
    latest = max(runs, key=lambda run: (run.status not in SUSPENDED, run.position), default=None)
    return _state_of(latest) if latest else "IDLE"


def create(work: UnitOfWork, by: Person, fields: dict[str, Any]) -> Agent:
    _require_admin(by)
    agent = Agent(tenant=by.tenant, **fields)
    _check(work, agent, fields)
    work.tx.agents.add(agent)
    [agent] = work.tx.agents.find(tenant=by.tenant, name=agent.name)
    work.audit("agent_made", by, agent=agent.id, fields=fields)
    return agent


def update(
    work: UnitOfWork,
    by: Person,
    agent_id: int,
    fields: dict[str, Any],
    references: Sequence[AgentReference],
    version: str | None = None,
) -> Agent:
    work.tx.agents.lock(id=agent_id)
    agent = replace(before := get(work.tx, by, agent_id), **fields)
    _require_admin(by)
    versions.check(version, before)
    _check(work, agent, _new_values(before, fields))
    if lost := [r.key for r in references if r.names(before) and not r.names(agent)]:
        raise Conflict(
            Text(
                "The settings name this agent in {keys}. Put its id, {id}, there and reload "
                "before you rename it.",
                keys=", ".join(lost),
                id=agent.id,
            ),
            field="name",
        )
    if fields:
        work.tx.agents.update({"id": agent.id}, **fields)
        work.audit("agent_changed", by, tenant=agent.tenant, agent=agent.id, fields=fields)
    return agent


def delete(
    work: UnitOfWork, by: Person, agent_id: int, references: Sequence[AgentReference]
) -> None:
    """Delete an agent.

    Its sessions stay readable, and its unfinished runs fail when they resume.
    """
    work.tx.agents.lock(id=agent_id)  # Adding a schedule locks its agent too.
    lock_knowledge_base(work.tx, agent_id)
    agent = get(work.tx, by, agent_id)
    _require_admin(by)
    if agent.id == FIRST_AGENT:
        raise Conflict("The first agent answers wherever no other is named. Disable it instead.")
    dependants = [r.key for r in references if r.names(agent)]
    schedules = work.tx.schedules.find(agent_id=agent.id, status=("active", "paused"))
    if dependants := dependants + [f"schedule {schedule.id}" for schedule in schedules]:
        raise Conflict(
            Text(
                "These depend on the agent: {names}. Change or delete them first.",
                names=", ".join(dependants),
            )
        )
    work.tx.agents.delete(id=agent.id)
    work.tx.grants.delete(tenant=agent.tenant, agent_id=agent.id)
    work.audit("agent_deleted", by, tenant=agent.tenant, agent=agent.id, name=agent.name)
    work.tx.documents.update({"agent_id": agent.id}, current=False)


def _state_of(run: Run) -> AgentState:
    if run.status == Status.RECOVERY_BLOCKED or run.finish_reason == FinishReason.ERROR_FALLBACK:
        return "ERROR"
    if run.status in _ENDED_AS:
        return _ENDED_AS[run.status]
    if run.pause_reason in ("approval", "question", "budget", "connect", "user"):
        return "WAITING_USER_INPUT"
    if run.checkpoint and run.checkpoint.node in ("plan_generation", "planning", "refining"):
        return "PLANNING"
    return "EXECUTING" if run.plan else "RUNNING"


def _require_admin(person: Person) -> None:
    if person.role != "admin":
        raise Forbidden("Only an admin can change agents.")


def _new_values(before: Agent, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the fields that differ from the agent's. Of a list, return only the added items."""
    new = {name: value for name, value in fields.items() if value != getattr(before, name)}
    for name in new.keys() & {"tools", "workspaces"}:
        had = getattr(before, name) or ()
        new[name] = [item for item in new[name] or () if item not in had]
    return new


def _check(work: UnitOfWork, agent: Agent, fields: dict[str, Any]) -> None:
    """Validate new values. Old ones may name things that have gone, and must not block a change."""
    same_name = work.tx.agents.get(tenant=agent.tenant, name=agent.name)
    if same_name and same_name.id != agent.id:
        raise Conflict(
            Text("There is already an agent called {name}.", name=repr(agent.name)), field="name"
        )
    with for_field("workspace"):
        sessions.check_workspace(work, agent.tenant, fields.get("workspace"))
    with for_field("workspaces"):
        for workspace in fields.get("workspaces", ()):
            sessions.check_workspace(work, agent.tenant, workspace)
    if (schema := fields.get("output_schema")) is not None:
        with for_field("outputSchema"):
            json_checks.check_schema(schema)
    tools = work.config.tools.listable(agent.tenant)
    # Nobody knows the tools of a server that is down, so any name with its prefix passes.
    sources = work.config.tools.conditions(agent.tenant)
    down = tuple(f"{s.name}__" for s in sources if s.kind == "mcp" and s.problem)
    named = [name for name in fields.get("tools") or () if not name.startswith(down)]
    unknown_tools = work.config.tools.unmatched(named, tools)
    for field, what, name, known in (
        ("agentType", "agent type", fields.get("agent_type"), GRAPHS),
        ("model", "model", fields.get("model"), work.config.models.by_name),
        ("tools", "tool", next(iter(unknown_tools), None), tools),
    ):
        if name is not None and name not in known:
            choices = ", ".join(known)
            raise Invalid(
                Text(
                    "The {what} {name} is not supported. Choose from: {choices}.",
                    what=what,
                    name=repr(name),
                    choices=choices,
                ),
                field=field,
            )
