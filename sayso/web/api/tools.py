"""Routes for the tool catalogue, and for the facts that `remember` has stored about the caller."""

from sayso.runtime.core import views
from sayso.runtime.people import memory
from sayso.web import schemas
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import Envelope, engine, envelope
from sayso.web.router import Routes
from sayso.web.schemas import Schema

routes = Routes("tools", "/api/v1")


class Tool(Schema):
    name: str
    description: str
    read_only: bool


class ToolSource(Schema):
    kind: str
    name: str
    about: str
    problem: str | None


class Toolbox(Schema):
    tools: list[Tool]
    parts: list[ToolSource]


class Forgetting(Schema):
    forgotten: int


@routes.get("/tools")
async def list_tools() -> Envelope[Toolbox]:
    """List the caller's tools, and the state of the MCP servers and skills."""
    by, current_engine = caller(), engine()
    own_tools = await read_as_caller(current_engine.config.tools.for_person)
    tools = [
        {"name": name, "description": tool.spec.description, "readOnly": tool.spec.read_only}
        for name, tool in own_tools.items()
    ]
    parts = [
        {"kind": part.kind, "name": part.name, "about": part.about}
        | {"problem": part.problem and (part.problem if by.role == "admin" else "not working")}
        for part in current_engine.config.tools.conditions(by.tenant)
    ]
    return envelope(current_engine.config.secrets.mask_json({"tools": tools, "parts": parts}))


@routes.get("/memory")
async def list_facts() -> Envelope[list[schemas.Fact]]:
    """List the facts that are remembered about the caller."""
    facts = await read_as_caller(memory.visible_facts, None)
    return envelope([views.fact(fact) for fact in facts])


@routes.delete("/memory/<fact_id>")
async def forget_fact(fact_id: str) -> Envelope[Forgetting]:
    """Forget one fact, or all of them if the id is `all`."""
    by = caller()
    count = await engine().write(lambda work: memory.forget(work.tx, by, None, fact_id))
    return envelope({"forgotten": count})
