"""Finds, creates and closes sessions, and checks the agent and workspace that they use."""

import re
from dataclasses import replace

from sayso.runtime.core.errors import Conflict, Forbidden, Invalid, NotFound
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent, Session
from sayso.runtime.core.values import Address, Exposure, Person, digest, new_id
from sayso.runtime.people import access
from sayso.runtime.runs import chat_defaults
from sayso.runtime.unit_of_work import UnitOfWork


def agent(
    work: UnitOfWork,
    person: Person,
    name_or_id: int | str,
    *,
    delegated: bool = False,
    at: Address | None = None,
) -> Agent:
    """Look up an agent by id or name.

    Raises `Refused` unless it is enabled and this person may use it. With `at`, that chat's own
    agent may be used too, and the result has the chat's own workspace as its default.
    """
    chat = work.people.chat_profile(at)
    agents, rosters = work.tx.agents, work.people.rosters
    found = (
        None if isinstance(name_or_id, int) else agents.get(tenant=person.tenant, name=name_or_id)
    )
    if found is None and re.fullmatch("[0-9]{1,10}", str(name_or_id)):
        found = agents.get(tenant=person.tenant, id=int(name_or_id))
    if found is None or not (
        (chat.agent and found.is_named(chat.agent))
        or access.may_use(work.tx, person, found, rosters, delegated=delegated)
    ):
        raise NotFound(
            Text(
                "There is no agent {name} that {person} may use.",
                name=repr(name_or_id),
                person=person.name,
            )
        )
    if not found.enabled:
        raise Conflict(Text("The agent {name} is switched off.", name=repr(found.name)))
    return replace(found, workspace=chat.workspace) if chat.workspace else found


def conversation_key(person: Person, agent_id: int, name: str) -> str:
    """Return the `Session.conversation` for a name that an HTTP caller chose."""
    return f"{person.id}/{agent_id}/{name}"


def of_conversation(work: UnitOfWork, tenant: str, conversation: str) -> Session | None:
    """Lock and return the conversation's open session, if it has one."""
    session = work.tx.sessions.lock(tenant=tenant, conversation=conversation, open=True)
    return session and work.track_session(session)


def latest(work: UnitOfWork, tenant: str, conversation: str) -> Session | None:
    """Return the newest session, open or closed. It carries the choices of a chat across `/new`."""
    found = work.tx.sessions.find(
        tenant=tenant, conversation=conversation, order="-created_at", limit=1
    )
    return found[0] if found else None


def folder_prefix(tenant: str, owner: str) -> str:
    """Return the prefix by which a person's folders can be found, even without their sessions."""
    label = re.sub(r"[^A-Za-z0-9]+", "-", owner)[:48].strip("-")
    return f"{label}-{digest(tenant, owner)[:12]}-"


def why_unusable(work: UnitOfWork, session: Session) -> str | None:
    """Return why a session accepts no more messages, or None if it does accept them."""
    limits = work.limits
    if not session.open:
        return "is closed"
    if limits.session_idle and work.now - session.active_at > limits.session_idle:
        return "has expired"
    if limits.max_turns_per_session and session.turns >= limits.max_turns_per_session:
        return Text("has reached its limit of {limit} turns", limit=limits.max_turns_per_session)
    return None


def check_workspace(work: UnitOfWork, tenant: str, name: str | None) -> None:
    if name and name not in (named := work.config.workspaces.for_tenant(tenant)):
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


def offered_workspaces(work: UnitOfWork, agent: Agent) -> list[str | None]:
    """Return the workspaces that a chat can choose from, starting with the agent's default.

    None stands for the conversation's own folder. Names that the settings lack are left out.
    """
    known = (None, *work.config.workspaces.for_tenant(agent.tenant))
    return [name for name in dict.fromkeys((agent.workspace, *agent.workspaces)) if name in known]


def chosen_workspace(
    work: UnitOfWork, agent: Agent, conversation: str, address: Address
) -> str | None:
    """Return the workspace that a chat chose for this agent, if the agent still offers it."""
    if not agent.workspaces:
        return None
    if last := latest(work, agent.tenant, conversation):
        chosen = last.workspace if last.agent_id == agent.id else None
    else:
        chosen = chat_defaults.get(work.tx, address).workspace
    return chosen if chosen in offered_workspaces(work, agent) else None


def starter(work: UnitOfWork, tenant: str, conversation: str) -> str | None:
    """Return the id of the person who started a shared conversation. `/new` does not change it."""
    first = work.tx.sessions.find(
        tenant=tenant, conversation=conversation, order="created_at", limit=1
    )
    if not first:
        return None
    # A session from an earlier version names nobody, and nor does one whose starter was erased.
    senders = work.tx.runs.pluck("sender_id", session_id=first[0].id, order="created_at", limit=1)
    return first[0].started_by or next(iter(senders), "")


def close(work: UnitOfWork, session: Session) -> None:
    """Close a session, so that its conversation can get a new one. Its queued runs still finish."""
    session.open = False
    # Written now, because a conversation can have only one open session.
    work.tx.sessions.update({"id": session.id}, open=False)


def create(
    work: UnitOfWork,
    agent: Agent,
    *,
    owner: str | None,
    conversation: str | None,
    workspace: str | None,
    address: Address | None = None,
    started_by: str | None = None,
) -> Session:
    check_workspace(work, agent.tenant, workspace := workspace or agent.workspace)
    session_id = new_id()
    # A conversation keeps its folder through all of its sessions.
    name = conversation or session_id
    folder = folder_prefix(agent.tenant, owner or name) + digest(name)[:12]
    last = latest(work, agent.tenant, conversation) if conversation else None
    model = last.model if last and last.agent_id == agent.id else None
    if address and not last and len(models := work.config.models.by_name) > 1:
        model = chosen if (chosen := chat_defaults.get(work.tx, address).model) in models else None
    session = Session(
        id=session_id,
        tenant=agent.tenant,
        agent_id=agent.id,
        owner=owner,
        conversation=conversation,
        title="",
        exposure=Exposure(),
        model=model,
        started_by=None if owner else started_by,
        workspace=workspace,
        folder=last.folder if last else folder,
        created_at=work.now,
        active_at=work.now,
    )
    work.tx.sessions.add(session)
    return work.track_session(session)
