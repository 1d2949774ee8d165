"""Find or open the session for a message, and the checks that it must pass."""

import re

from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent, Session
from sayso.runtime.core.values import Exposure, Person, digest, new_id
from sayso.runtime.people import access
from sayso.runtime.unit_of_work import UnitOfWork

TITLE_LENGTH = 80


def agent(work: UnitOfWork, person: Person, which: int | str, *, delegated: bool = False) -> Agent:
    """An agent that can work for this person, by id or by name."""
    agents, rosters = work.tx.agents, work.people.rosters
    found = None if isinstance(which, int) else agents.get(tenant=person.tenant, name=which)
    if found is None and re.fullmatch("[0-9]{1,10}", str(which)):
        found = agents.get(tenant=person.tenant, id=int(which))
    if found is None or not access.may_use(work.tx, person, found, rosters, delegated=delegated):
        raise NotFound(
            Text(
                "There is no agent {name} that {person} may use.",
                name=repr(which),
                person=person.name,
            )
        )
    if not found.enabled:
        raise Conflict(Text("The agent {name} is switched off.", name=repr(found.name)))
    return found


def of_conversation(work: UnitOfWork, tenant: str, conversation: str) -> Session | None:
    session = work.tx.sessions.lock(tenant=tenant, conversation=conversation, open=True)
    return session and work.hold(session)


def latest(work: UnitOfWork, tenant: str, conversation: str) -> Session | None:
    """Open or closed. A chat's choice of agent and model outlasts `/new` through it."""
    found = work.tx.sessions.find(
        tenant=tenant, conversation=conversation, order="-created_at", limit=1
    )
    return found[0] if found else None


def folder_prefix(tenant: str, whose: str) -> str:
    """A person's folders share it, so they can be found after their sessions are gone."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", whose)[:48].strip("-")
    return f"{label}-{digest(tenant, whose)[:12]}-"


def title(first_message: str) -> str:
    return " ".join(first_message[: TITLE_LENGTH * 4].split())[:TITLE_LENGTH]


def worn_out(work: UnitOfWork, session: Session) -> str | None:
    """Why a session takes no more messages, if it does not."""
    limits = work.limits
    if not session.open:
        return "is closed"
    if limits.session_idle and work.now - session.active_at > limits.session_idle:
        return "has expired"
    if limits.max_turns_per_session and session.turns >= limits.max_turns_per_session:
        return Text("has reached its limit of {limit} turns", limit=limits.max_turns_per_session)
    return None


def check_workspace(work: UnitOfWork, tenant: str, name: str | None) -> None:
    if name and name not in (named := work.config.workspaces.serving(tenant)):
        choices = ", ".join(named) or "none"
        raise Invalid(
            Text(
                "The settings have no workspace {name}. They have: {choices}.",
                name=repr(name),
                choices=choices,
            )
        )


def check_workspace_use(person: Person, agent: Agent, name: str | None) -> None:
    if not access.may_use_workspace(person, agent, name):
        raise Forbidden(
            Text(
                "The agent {agent} is not given the workspace {name}, so only an admin can use it.",
                agent=repr(agent.name),
                name=repr(name),
            ),
            field="workspace",
        )


def close(work: UnitOfWork, session: Session) -> None:
    """Its conversation is free for a new session. Runs that it already holds still finish."""
    session.open = False
    work.tx.sessions.update({"id": session.id}, open=False)  # Now, before the next one is added.


def create(
    work: UnitOfWork,
    agent: Agent,
    *,
    owner: str | None,
    conversation: str | None,
    workspace: str | None,
) -> Session:
    check_workspace(work, agent.tenant, workspace := workspace or agent.workspace)
    session_id = new_id()
    # A conversation keeps its folder through all of its sessions.
    name = conversation or session_id
    folder = folder_prefix(agent.tenant, owner or name) + digest(name)[:12]
    last = latest(work, agent.tenant, conversation) if conversation else None
    session = Session(
        id=session_id,
        tenant=agent.tenant,
        agent_id=agent.id,
        owner=owner,
        conversation=conversation,
        title="",
        exposure=Exposure(),
        model=last.model if last and last.agent_id == agent.id else None,
        workspace=workspace,
        folder=last.folder if last else folder,
        created_at=work.now,
        active_at=work.now,
    )
    work.tx.sessions.add(session)
    return work.hold(session)
