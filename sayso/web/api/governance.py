"""Grants, budgets and the audit log."""

from sayso.runtime.admin import agents
from sayso.runtime.approvals import grants
from sayso.runtime.audit import reports
from sayso.runtime.core import views
from sayso.runtime.core.values import Json
from sayso.runtime.queries import overview, visibility
from sayso.runtime.runs import budget
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web import schemas
from sayso.web.auth import caller, read_as_caller, write_as_caller
from sayso.web.http import AGENT_ID, Answer, Body, answer, engine
from sayso.web.pagination import After, AfterNumber, Limit, following
from sayso.web.router import Routes
from sayso.web.schemas import Moment, Shape

routes = Routes("oversight", "/api/v1")

AUDIT_PAGE = 200


class Whose(Body):
    person: str


class EarlierHead(Body):
    head: str | None = None


class Head(Shape):
    head: str | None


class Budget(Shape):
    scope: str
    holder: str
    tokens: int
    reserved_tokens: int
    max_tokens: int | None
    cost: float
    max_cost: float | None
    resets_at: Moment


class AuditEntry(Shape):
    seq: int
    tenant: str
    at: Moment
    kind: str
    actor: str
    facts: Json
    text: str | None
    salt: str | None
    seal: str | None
    hash: str


@routes.get("/grants")
async def list_grants(after: After = "", limit: Limit | None = None) -> Answer[list[schemas.Grant]]:
    """List the grants that the caller may see, oldest first."""
    found = await read_as_caller(grants.listed)
    return answer([views.grant(g) for g in following(found, lambda g: g.id, after, limit)])


@routes.delete("/grants/<grant_id>")
async def revoke_grant(grant_id: str) -> Answer[None]:
    """Revoke a grant."""
    await write_as_caller(grants.revoke, grant_id)
    return answer()


@routes.get(f"/agents/{AGENT_ID}/usage")
async def get_usage(agent_id: int) -> Answer[list[Budget]]:
    """Read the budgets that the caller's runs of this agent draw on."""
    by = caller()

    def job(work: UnitOfWork) -> list[Json]:
        agent = agents.get(work.tx, by, agent_id)
        return [budget.view(work, one) for one in budget.budgets(work, by, agent)]

    return answer(await engine().write(job))


@routes.post(f"/agents/{AGENT_ID}/usage/extend")
async def extend_budgets(agent_id: int, body: Whose) -> Answer[None]:
    """Extend those of a person's budgets that are spent. For admins."""
    by, whose = caller(), body.person
    await engine().write(lambda w: budget.extend_for(w, by, whose, agents.get(w.tx, by, agent_id)))
    return answer()


@routes.get("/audit")
async def read_audit(after: AfterNumber = 0, limit: Limit = AUDIT_PAGE) -> Answer[list[AuditEntry]]:
    """Read the audit log, oldest first. An entry's id is its `seq`. For admins."""
    viewer = caller()
    visibility.require_audit_reader(viewer)  # Refuse early, because `read_audit` may write.
    page = await engine().read_audit(lambda tx: overview.audit_after(tx, viewer, after, limit))
    return answer([reports.view(entry) for entry in page])


@routes.post("/audit/verify")
async def verify_audit(body: EarlierHead) -> Answer[Head]:
    """Check the whole chain. A fault is a 409. For the default tenant's admins."""
    viewer = caller()
    visibility.require_audit_verifier(viewer)  # Refuse early, because `read_audit` may write.
    head = await engine().read_audit(
        lambda tx: overview.verify_audit(tx, viewer, body.head), aside=True
    )
    return answer({"head": head})
