"""Create, read, update and delete agents."""

from typing import Annotated, Any

from pydantic import AfterValidator, Field, StringConstraints
from quart import Blueprint, Response

from sayso.runtime import agents, views
from sayso.runtime.errors import Invalid
from sayso.web.auth import caller
from sayso.web.http import AGENT_ID, Body, answer, body, engine

routes = Blueprint("agents", __name__, url_prefix="/api/v1/agents")

Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=100)]
Line = Annotated[str, Field(max_length=2000)]


class AgentFields(Body):
    """Only those that a request names are used, so these defaults are never stored."""

    id: int | None = None  # Ignored, so that what was read can be written back.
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


async def _named_fields() -> dict[str, Any]:
    return (await body(AgentFields)).model_dump(exclude_unset=True, exclude={"id"})


@routes.get("")
async def list_agents() -> Response:
    tenant = caller().tenant
    found = await engine().read(lambda tx: tx.agents.find(tenant=tenant, order="id"))
    return answer([views.agent(agent) for agent in found])


@routes.post("")
async def create_agent() -> Response:
    by, fields = caller(), await _named_fields()
    if "name" not in fields:
        raise Invalid("name: Field required.")
    return answer(views.agent(await engine().write(lambda work: agents.create(work, by, fields))))


@routes.get(f"/{AGENT_ID}")
async def get_agent(agent_id: int) -> Response:
    by = caller()
    return answer(views.agent(await engine().read(lambda tx: agents.get(tx, by, agent_id))))


@routes.put(f"/{AGENT_ID}")
async def update_agent(agent_id: int) -> Response:
    by, fields = caller(), await _named_fields()
    agent = await engine().write(lambda work: agents.update(work, by, agent_id, fields))
    return answer(views.agent(agent))


@routes.delete(f"/{AGENT_ID}")
async def delete_agent(agent_id: int) -> Response:
    by = caller()
    await engine().write(lambda work: agents.delete(work, by, agent_id))
    return answer()
