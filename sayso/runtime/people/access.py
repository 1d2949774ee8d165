"""Decides which agents and workspaces a person may use, for chats, the API and delegation alike."""

from collections.abc import Mapping
from types import MappingProxyType

from sayso.runtime.core import clock
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import FIRST_AGENT, OPERATOR, WEB, Json, Person
from sayso.runtime.people.identity import Roster
from sayso.runtime.ports.store import Tx

Rosters = Mapping[str, Roster]  # By channel. People who use a token need no roster.
_NO_ROSTERS: Rosters = MappingProxyType({})


def may_use(
    tx: Tx, person: Person, agent: Agent, rosters: Rosters = _NO_ROSTERS, *, delegated: bool = False
) -> bool:
    """Whether a person may use an agent. The channel's settings or the person's token decide."""
    if not person.reaches(agent.tenant):
        return False
    if person.channel != WEB:
        return person.channel in rosters and agent.is_named(*rosters[person.channel].agents)
    if person.role == "admin":
        return True
    if not (held := tx.tokens.find(tenant=person.tenant, person_id=person.id, kind="api")):
        # A program that embeds Sayso identifies its own users, and chooses their agents itself.
        return not delegated or _token_allows(tx, person, agent)
    # A schedule or a waiting run may have outlived the token that it was created with.
    live = {token.person for token in held if token.expires_at > clock.now()}
    return _token_allows(tx, person, agent) and (
        person in live or any(_token_allows(tx, holder, agent) for holder in live)
    )


def usable_agents(
    tx: Tx,
    person: Person,
    /,
    rosters: Rosters = _NO_ROSTERS,
    *,
    delegated: bool = False,
    **where: object,
) -> list[Agent]:
    """Return the agents that this person may use, in order of id."""
    found = tx.agents.find(tenant=person.tenant, order="id", limit=None, **where)
    return [agent for agent in found if may_use(tx, person, agent, rosters, delegated=delegated)]


def named_agents(tx: Tx, person: Person, *names: int | str) -> list[Agent]:
    """Return the agents that a chat's settings name, in order of id."""
    found = tx.agents.find(tenant=person.tenant, order="id")
    return [agent for agent in found if agent.is_named(*names)]


def may_use_workspace(person: Person, agent: Agent, workspace: str | None) -> bool:
    """An admin may use any workspace. Others get the agent's, or the conversation's own folder."""
    return person.role == "admin" or workspace in (None, agent.workspace, *agent.workspaces)


def tenant_filter(person: Person) -> Json:
    """Return the `where` condition that limits rows to the tenants that this person can see."""
    return {} if person == OPERATOR else {"tenant": person.tenant}


def agent_filter(person: Person) -> Json:
    """Return the `where` condition that limits rows to the agents that a token lists."""
    return {} if person.agents is None else {"agent_id": person.agents}


def _token_allows(tx: Tx, holder: Person, agent: Agent) -> bool:
    """A token that lists no agents allows the first agent, and any agent without private data."""
    if holder.role == "admin":
        return True
    if holder.agents is not None:
        return agent.id in holder.agents
    return agent.id == FIRST_AGENT or not (
        agent.workspace
        or agent.workspaces
        or tx.documents.find(agent_id=agent.id, current=True, limit=1)
    )
