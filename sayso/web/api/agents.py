"""Routes to create, read, update and delete agents."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import AfterValidator, ConfigDict, Field, StringConstraints

from sayso.runtime.admin import agent_warnings, agents
from sayso.runtime.core import views
from sayso.runtime.core.i18n import sentences
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import Json
from sayso.runtime.execution import graphs
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import listings, lookup
from sayso.web import schemas
from sayso.web.auth import caller, read_as_caller, write_as_caller
from sayso.web.etags import IfMatch, tagged
from sayso.web.http import AGENT_ID, Body, Envelope, engine, envelope
from sayso.web.pagination import AfterNumber, Limit
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("agents", "/api/v1")

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Line = Annotated[str, Field(max_length=2000)]


def _without_defaults(schema: Json) -> None:
    for field in schema["properties"].values():
        field.pop("default", None)


def _unique(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


class AgentFields(Body):
    # Only the fields that a request gives are used, so these defaults are never stored.
    model_config = ConfigDict(json_schema_extra=_without_defaults)

    # These three are ignored. They are accepted so that a response can be sent back as a request.
    id: int | None = None
    tenant: str | None = None
    warning: str | None = None
    name: Name = ""
    description: Line = ""
    agent_type: Annotated[Name, AfterValidator(str.lower)] = ""
    system_prompt: str = Field("", max_length=100_000)
    max_iterations: int = Field(1, ge=1, le=1000)
    enabled: bool = True
    icon: Line = ""
    tags: Line = ""
    model: Name | None = None
    tools: tuple[Name, ...] | None = Field(None, max_length=1000)
    workspace: Name | None = None
    workspaces: Annotated[tuple[Name, ...], Field(max_length=1000), AfterValidator(_unique)] = ()
    approve_plan: bool = False
    output_schema: Json | None = None


class NewAgent(AgentFields):
    name: Name


class AgentState(Schema):
    agent_id: int
    state: str


class AgentType(Schema):
    agent_type: str
    description: str
    nodes: list[str]


async def _views(found: Sequence[Agent]) -> list[Json]:
    """Return agents as JSON. The system prompt may be confidential, so only admins get it."""
    config = engine().config
    hidden = {} if caller().role == "admin" else {"systemPrompt": ""}

    def view(tx: Tx, agent: Agent) -> Json:
        warnings = agent_warnings.find(tx, config, agent)
        return views.agent(agent) | {"warning": sentences(*warnings) if warnings else None} | hidden

    return await engine().read(lambda tx: [view(tx, agent) for agent in found])


async def _respond(agent: Agent) -> Envelope[schemas.Agent]:
    [view] = await _views([agent])
    response = envelope(view)
    return tagged(response, agent) if caller().role == "admin" else response


def _given_fields(body: AgentFields) -> dict[str, Any]:
    return body.model_dump(exclude_unset=True, exclude={"id", "tenant", "warning"})


@routes.get("/agents")
async def list_agents(
    after: AfterNumber = 0, limit: Limit | None = None
) -> Envelope[list[schemas.Agent]]:
    """List the agents that the caller may use."""
    found = await read_as_caller(listings.agents, after, limit)
    return envelope(await _views(found))


@routes.post("/agents")
async def create_agent(body: NewAgent) -> Envelope[schemas.Agent]:
    """Create an agent. For admins."""
    return await _respond(await write_as_caller(agents.create, _given_fields(body)))


@routes.get(f"/agents/{AGENT_ID}")
async def get_agent(agent_id: int) -> Envelope[schemas.Agent]:
    """Read an agent."""
    return await _respond(await read_as_caller(agents.get, agent_id))


@routes.put(f"/agents/{AGENT_ID}")
async def update_agent(
    agent_id: int, body: AgentFields, version: IfMatch = None
) -> Envelope[schemas.Agent]:
    """Change the fields that the body gives. For admins."""
    return await _respond(
        await engine().update_agent(caller(), agent_id, _given_fields(body), version)
    )


@routes.delete(f"/agents/{AGENT_ID}")
async def delete_agent(agent_id: int) -> Envelope[None]:
    """Delete an agent. For admins."""
    await engine().delete_agent(caller(), agent_id)
    return envelope()


@routes.get(f"/agents/{AGENT_ID}/state")
async def get_state(agent_id: int, session_id: str | None = None) -> Envelope[AgentState]:
    """Read an agent's state, across the caller's sessions or in one session."""
    by = caller()

    def read(tx: Tx) -> str:
        if session_id:
            lookup.session(tx, by, session_id, agent_id)
        return agents.state(tx, by, agents.get(tx, by, agent_id), session_id)

    return envelope({"agentId": agent_id, "state": await engine().read(read)})


@routes.get("/agent-types")
async def list_types() -> Envelope[list[AgentType]]:
    """List the agent types, with their graph nodes."""
    types = graphs.GRAPHS.values()
    return envelope(
        [{"agentType": g.name, "description": g.about, "nodes": list(g.nodes)} for g in types]
    )
