"""Grants, budgets and the audit log."""

from quart import Blueprint, Response, request

from sayso.runtime import agents, budget, grants, lookup, views
from sayso.runtime.audit import reading
from sayso.runtime.errors import Forbidden
from sayso.runtime.ports.store import Above
from sayso.runtime.values import Json
from sayso.runtime.work import Work
from sayso.web.auth import caller
from sayso.web.http import AGENT_ID, Body, answer, body, engine, whole_number

routes = Blueprint("oversight", __name__, url_prefix="/api/v1")

AUDIT_PAGE = 200


class Whose(Body):
    person: str


@routes.get("/grants")
async def list_grants() -> Response:
    by = caller()
    return answer([views.grant(g) for g in await engine().read(lambda tx: grants.listed(tx, by))])


@routes.delete("/grants/<grant_id>")
async def revoke_grant(grant_id: str) -> Response:
    by = caller()
    await engine().write(lambda work: grants.revoke(work, by, grant_id))
    return answer()


@routes.get(f"/agents/{AGENT_ID}/usage")
async def usage(agent_id: int) -> Response:
    by = caller()

    def job(work: Work) -> list[Json]:
        agent = agents.get(work.tx, by, agent_id)
        return [budget.view(work, one) for one in budget.budgets(work, by, agent)]

    return answer(await engine().write(job))


@routes.post(f"/agents/{AGENT_ID}/usage/extend")
async def extend(agent_id: int) -> Response:
    by, whose = caller(), (await body(Whose)).person
    await engine().write(lambda w: budget.extend_for(w, by, whose, agents.get(w.tx, by, agent_id)))
    return answer()


@routes.get("/audit")
async def audit() -> Response:
    if caller().role != "admin":
        raise Forbidden("Only an admin can read the audit log.")
    after = whole_number("after", request.args.get("after")) or 0
    where = lookup.within(caller()) | {"seq": Above(after)}
    page = await engine().read(lambda tx: tx.audit.find(order="seq", limit=AUDIT_PAGE, **where))
    return answer([reading.view(entry) for entry in page])
