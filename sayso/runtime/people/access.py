"""Which agents and workspaces a person may use. Chat, the API and delegation all ask here."""

from collections.abc import Mapping
from types import MappingProxyType

from sayso.runtime.core import clock
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import FIRST_AGENT, OPERATOR, WEB, Json, Person
from sayso.runtime.people.identity import Roster
from sayso.runtime.ports.store import Tx

Rosters = Mapping[str, Roster]  # By channel. Callers that come by token need none.
_NO_ROSTERS: Rosters = MappingProxyType({})


def may_use(
    tx: Tx, person: Person, agent: Agent, rosters: Rosters = _NO_ROSTERS, *, delegated: bool = False
) -> bool:
    """In a chat, the channel's settings decide. On the web, the person's token does."""
    if not person.reaches(agent.tenant):
        return False
    if person.channel != WEB:
        return person.channel in rosters and agent.is_named(*rosters[person.channel].agents)
    if person.role == "admin":
        return True
    if not (held := tx.tokens.find(tenant=person.tenant, person_id=person.id, kind="api")):
        # A program that embeds Sayso names its people, and chooses their agents itself.
        return not delegated or _token_allows(tx, person, agent)
    # A schedule or a waiting run may have outlived the token that it was made with.
    live = {token.person for token in held if token.expires_at > clock.now()}
    return _token_allows(tx, person, agent) and (
        person in live or any(_token_allows(tx, holder, agent) for holder in live)
    )


def usable(
    tx: Tx,
    person: Person,
    /,
    rosters: Rosters = _NO_ROSTERS,
    *,
    delegated: bool = False,
    **where: object,
) -> list[Agent]:
    """The agents of the person's tenant that they may use, by id."""
    found = tx.agents.find(tenant=person.tenant, order="id", limit=None, **where)
    return [agent for agent in found if may_use(tx, person, agent, rosters, delegated=delegated)]


def may_use_workspace(person: Person, agent: Agent, workspace: str | None) -> bool:
    """An admin may use any. Others have the agent's own, or the conversation's own folder."""
    return person.role == "admin" or workspace in (None, agent.workspace)


def _token_allows(tx: Tx, holder: Person, agent: Agent) -> bool:
    """A token that names no agents has the first one, and those that hold no private data."""
    if holder.role == "admin":
        return True
    if holder.agents is not None:
        return agent.id in holder.agents
    return agent.id == FIRST_AGENT or not (
        agent.workspace or tx.documents.find(agent_id=agent.id, current=True, limit=1)
    )


def within(person: Person) -> Json:
    """The condition for the rows of the tenants that they can see."""
    return {} if person == OPERATOR else {"tenant": person.tenant}


def of_agents(person: Person) -> Json:
    """The condition for the rows of the agents that their token is limited to."""
    return {} if person.agents is None else {"agent_id": person.agents}
