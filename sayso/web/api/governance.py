"""Routes for grants, budgets and the audit log."""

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
from sayso.web.http import AGENT_ID, Body, Envelope, engine, envelope
from sayso.web.pagination import After, AfterNumber, Limit, page_after
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("oversight", "/api/v1")

AUDIT_PAGE = 200


class Whose(Body):
    person: str


class EarlierHead(Body):
    head: str | None = None


class Head(Schema):
    head: str | None


class Budget(Schema):
    scope: str
    holder: str
    tokens: int
    reserved_tokens: int
    max_tokens: int | None
    cost: float
    max_cost: float | None
    resets_at: Timestamp


class AuditEntry(Schema):
    seq: int
    tenant: str
    at: Timestamp
    kind: str
    actor: str
    facts: Json
    text: str | None
    salt: str | None
    seal: str | None
    hash: str


@routes.get("/grants")
async def list_grants(
    after: After = "", limit: Limit | None = None
) -> Envelope[list[schemas.Grant]]:
    """List the grants that the caller may see, oldest first."""
    found = await read_as_caller(grants.list_grants)
    return envelope([views.grant(g) for g in page_after(found, lambda g: g.id, after, limit)])


@routes.delete("/grants/<grant_id>")
async def revoke_grant(grant_id: str) -> Envelope[None]:
    """Revoke a grant."""
    await write_as_caller(grants.revoke, grant_id)
    return envelope()


@routes.get(f"/agents/{AGENT_ID}/usage")
async def get_usage(agent_id: int) -> Envelope[list[Budget]]:
    """Read the budgets that apply to the caller's runs of this agent."""
    by = caller()

    def job(work: UnitOfWork) -> list[Json]:
        agent = agents.get(work.tx, by, agent_id)
        return [budget.view(work, each) for each in budget.budgets(work, by, agent)]

    return envelope(await engine().write(job))


@routes.post(f"/agents/{AGENT_ID}/usage/extend")
async def extend_budgets(agent_id: int, body: Whose) -> Envelope[None]:
    """Extend a person's exhausted budgets. For admins."""
    by, person_id = caller(), body.person
    await engine().write(
        lambda w: budget.extend_for(w, by, person_id, agents.get(w.tx, by, agent_id))
    )
    return envelope()


@routes.get("/audit")
async def read_audit(
    after: AfterNumber = 0, limit: Limit = AUDIT_PAGE
) -> Envelope[list[AuditEntry]]:
    """Read the audit log, oldest first. An entry's id is its `seq`. For admins."""
    viewer = caller()
    visibility.require_audit_reader(viewer)  # Refuse early, because `read_audit` may write.
    page = await engine().read_audit(lambda tx: overview.audit_after(tx, viewer, after, limit))
    return envelope([reports.view(entry) for entry in page])


@routes.post("/audit/verify")
async def verify_audit(body: EarlierHead) -> Envelope[Head]:
    """Verify the whole audit chain. A fault gives a 409. For the default tenant's admins."""
    viewer = caller()
    visibility.require_audit_verifier(viewer)  # Refuse early, because `read_audit` may write.
    head = await engine().read_audit(
        lambda tx: overview.verify_audit(tx, viewer, body.head), in_thread=True
    )
    return envelope({"head": head})
