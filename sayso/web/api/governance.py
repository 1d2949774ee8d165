"""Routes for grants, budgets, usage and the audit log."""

from collections.abc import AsyncIterator
from datetime import date
from typing import Annotated, Literal

from pydantic import Field

from sayso.runtime.admin import agents
from sayso.runtime.approvals import grants
from sayso.runtime.audit import reports
from sayso.runtime.core import views
from sayso.runtime.core.errors import Forbidden
from sayso.runtime.core.records import CallStatus
from sayso.runtime.core.spreadsheet import Cell
from sayso.runtime.core.values import Json
from sayso.runtime.queries import audit_search, overview, usage, visibility
from sayso.runtime.runs import budget
from sayso.runtime.unit_of_work import UnitOfWork
from sayso.web import csv_files, schemas
from sayso.web.audit_search import Kind, Since, ToolName, Until, Who, Words, Zone, prepare
from sayso.web.auth import caller, read_as_caller, write_as_caller
from sayso.web.csv_files import CsvFile
from sayso.web.http import AGENT_ID, Body, Envelope, engine, envelope
from sayso.web.pagination import After, AfterNumber, Limit, page_after
from sayso.web.router import Routes
from sayso.web.schemas import Schema, Timestamp

routes = Routes("oversight", "/api/v1")

AUDIT_PAGE = 200

Before = Annotated[int, Field(ge=0, lt=2**53, description="The oldest `seq` that you have.")]
Days = Annotated[int, Field(ge=1, le=366, description="How many UTC days, ending with today.")]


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


class AuditVote(Schema):
    person: str
    name: str | None
    choice: str
    reason: str | None
    at: Timestamp
    counts: bool = Field(description="False if it lapsed, or an edit replaced its request.")


class AuditGroup(Schema):
    """One call with its request, votes and result, or else one entry that concerns no call."""

    seq: int = Field(description="That of its first entry, as are `at`, `kind` and `person`.")
    at: Timestamp
    kind: str
    person: str
    name: str | None
    run_id: str | None
    tool: str | None
    text: str | None = Field(description="The call's arguments as JSON, or the entry's text.")
    decision: str | None = Field(description="The status of its latest request.")
    votes: list[AuditVote]
    granted_by: str | None = Field(description="Who gave the grant that allowed the call.")
    status: Literal["waiting", "running", CallStatus] | None
    entries: list[AuditEntry]


class Share(Schema):
    id: str | None = Field(description="A UTC date, or an id. It is null for erased people.")
    name: str | None
    tokens: int
    cost: float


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


@routes.get("/usage")
async def list_usage(by: usage.Grouping = "day", days: Days = 30) -> Envelope[list[Share]]:
    """Divide the tokens and cost of the last days. Anyone but an admin gets only their own."""
    return envelope(await _shares(by, days))


@routes.get("/usage/export")
async def export_usage(by: usage.Grouping = "day", days: Days = 30) -> CsvFile:
    """Download the rows of `GET /usage` as CSV."""
    found = await _shares(by, days)

    async def pages() -> AsyncIterator[list[tuple[Cell, ...]]]:
        if by == "day":  # These are dates, which a spreadsheet should read as dates.
            yield [(date.fromisoformat(s.id or ""), s.tokens, s.cost) for s in found]
        else:
            yield [(s.id or "(erased)", s.name, s.tokens, s.cost) for s in found]

    columns = (by, "tokens", "cost") if by == "day" else (by, "name", "tokens", "cost")
    return csv_files.download(f"usage-by-{by}", columns, pages())


async def _shares(by: usage.Grouping, days: int) -> list[usage.Share]:
    viewer = caller()
    if by == "agent" and viewer.role != "admin":
        raise Forbidden("Only an admin can see the usage of agents.")
    return await engine().store.read(lambda tx: usage.shares(tx, viewer, days, by), in_thread=True)


@routes.get("/audit/search")
async def search_audit(
    q: Words = "",
    person: Who = "",
    tool: ToolName = "",
    kind: Kind = "",
    since: Since = "",
    until: Until = "",
    zone: Zone = "UTC",
    before: Before = 0,
    limit: Limit = AUDIT_PAGE,
) -> Envelope[list[AuditGroup]]:
    """Find the latest calls and other entries that match all filters, oldest first. For admins.

    A filter may match any entry of a group, so `person` finds a call by its asker or by a voter.
    """
    wanted = await prepare(q, person, tool, kind, since, until, zone)
    found = await audit_search.find(engine().store, engine().audit_index, wanted, before, limit)
    return envelope(found[::-1])


@routes.get("/audit/export")
async def export_audit(
    q: Words = "",
    person: Who = "",
    tool: ToolName = "",
    kind: Kind = "",
    since: Since = "",
    until: Until = "",
    zone: Zone = "UTC",
) -> CsvFile:
    """Download all that `GET /audit/search` finds as CSV, newest first. For admins."""
    wanted = await prepare(q, person, tool, kind, since, until, zone)
    pages = await audit_search.export(engine().store, engine().audit_index, wanted)
    return csv_files.download("audit", audit_search.COLUMNS, pages)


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
