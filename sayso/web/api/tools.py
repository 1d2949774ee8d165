"""The tools, and what `remember` has kept about the caller."""

from sayso.runtime.core import views
from sayso.runtime.people import memory
from sayso.web import schemas
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import Answer, answer, engine
from sayso.web.router import Routes
from sayso.web.schemas import Shape

routes = Routes("tools", "/api/v1")


class Tool(Shape):
    name: str
    description: str
    read_only: bool


class ToolSource(Shape):
    kind: str
    name: str
    about: str
    problem: str | None


class Toolbox(Shape):
    tools: list[Tool]
    parts: list[ToolSource]


class Forgetting(Shape):
    forgotten: int


@routes.get("/tools")
async def list_tools() -> Answer[Toolbox]:
    """List the caller's tools, and how servers and skills are doing."""
    by, gateway = caller(), engine()
    tools = [
        {"name": name, "description": tool.spec.description, "readOnly": tool.spec.read_only}
        for name, tool in gateway.config.tools.serving(by.tenant).items()
    ]
    parts = [
        {"kind": part.kind, "name": part.name, "about": part.about}
        | {"problem": part.problem and (part.problem if by.role == "admin" else "not working")}
        for part in gateway.config.tools.conditions(by.tenant)
    ]
    return answer(gateway.config.secrets.mask_json({"tools": tools, "parts": parts}))


@routes.get("/memory")
async def list_facts() -> Answer[list[schemas.Fact]]:
    """List what is remembered about the caller."""
    facts = await read_as_caller(memory.recall, None)
    return answer([views.fact(fact) for fact in facts])


@routes.delete("/memory/<fact_id>")
async def forget_fact(fact_id: str) -> Answer[Forgetting]:
    """Forget a fact, or with the id `all`, every one."""
    by = caller()
    count = await engine().write(lambda work: memory.forget(work.tx, by, None, fact_id))
    return answer({"forgotten": count})
