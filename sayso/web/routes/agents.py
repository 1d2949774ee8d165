"""Create, read, update and delete agents."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, StringConstraints
from quart import Blueprint, Response, request

from sayso.runtime import agents, graphs, lookup, views
from sayso.runtime.errors import Invalid
from sayso.runtime.ports.store import Tx
from sayso.runtime.records import Agent
from sayso.runtime.values import Json
from sayso.web.auth import caller
from sayso.web.http import AGENT_ID, Body, answer, body, engine

routes = Blueprint("agents", __name__, url_prefix="/api/v1")

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Line = Annotated[str, Field(max_length=2000)]


class AgentFields(Body):
    """Only those that a request names are used, so these defaults are never stored."""

    # These three are ignored, so that what was read can be written back.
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
    approve_plan: bool = False
    output_schema: Json | None = None


def _view(agent: Agent) -> Json:
    return views.agent(agent) | {"warning": graphs.warning(agent.agent_type)}


async def _named_fields() -> dict[str, Any]:
    return (await body(AgentFields)).model_dump(
        exclude_unset=True, exclude={"id", "tenant", "warning"}
    )


@routes.get("/agents")
async def list_agents() -> Response:
    within = lookup.within(caller())
    found = await engine().read(lambda tx: tx.agents.find(order="id", **within))
    return answer([_view(agent) for agent in found])


@routes.post("/agents")
async def create_agent() -> Response:
    by, fields = caller(), await _named_fields()
    if "name" not in fields:
        raise Invalid("name: Field required.")
    return answer(_view(await engine().write(lambda work: agents.create(work, by, fields))))


@routes.get(f"/agents/{AGENT_ID}")
async def get_agent(agent_id: int) -> Response:
    by = caller()
    return answer(_view(await engine().read(lambda tx: agents.get(tx, by, agent_id))))


@routes.put(f"/agents/{AGENT_ID}")
async def update_agent(agent_id: int) -> Response:
    by, fields = caller(), await _named_fields()
    agent = await engine().write(lambda work: agents.update(work, by, agent_id, fields))
    return answer(_view(agent))


@routes.delete(f"/agents/{AGENT_ID}")
async def delete_agent(agent_id: int) -> Response:
    by = caller()
    await engine().write(lambda work: agents.delete(work, by, agent_id))
    return answer()


@routes.get(f"/agents/{AGENT_ID}/state")
async def get_state(agent_id: int) -> Response:
    by, session_id = caller(), request.args.get("sessionId")

    def read(tx: Tx) -> str:
        if session_id:
            lookup.session(tx, by, session_id, agent_id)
        return agents.state(tx, by, agents.get(tx, by, agent_id), session_id)

    return answer({"agentId": agent_id, "state": await engine().read(read)})


@routes.get("/agent-types")
async def list_types() -> Response:
    types = graphs.GRAPHS.values()
    return answer(
        [{"agentType": g.name, "description": g.about, "nodes": list(g.nodes)} for g in types]
    )
