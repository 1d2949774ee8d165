"""The tools, and what `remember` has kept about the caller."""

from quart import Blueprint, Response

from sayso.runtime import memory, views
from sayso.web.auth import caller
from sayso.web.http import answer, engine

routes = Blueprint("tools", __name__, url_prefix="/api/v1")


@routes.get("/tools")
async def list_tools() -> Response:
    by, deps = caller(), engine().deps
    tools = [
        {"name": name, "description": tool.spec.description, "readOnly": tool.spec.read_only}
        for name, tool in deps.tools.serving(by.tenant).items()
    ]
    parts = [
        {"kind": part.kind, "name": part.name, "about": part.about}
        | {"problem": part.problem and (part.problem if by.role == "admin" else "not working")}
        for part in deps.tools.conditions(by.tenant)
    ]
    return answer(deps.secrets.mask_json({"tools": tools, "parts": parts}))


@routes.get("/memory")
async def list_facts() -> Response:
    by = caller()
    facts = await engine().read(lambda tx: memory.recall(tx, by, None))
    return answer([views.fact(fact) for fact in facts])


@routes.delete("/memory/<fact_id>")
async def forget_fact(fact_id: str) -> Response:
    by = caller()
    count = await engine().write(lambda work: memory.forget(work.tx, by, None, fact_id))
    return answer({"forgotten": count})
