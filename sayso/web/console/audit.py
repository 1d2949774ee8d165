"""The console page that searches the audit log."""

import orjson

from sayso.runtime.audit import groups, reports
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.values import Json, ToolCall
from sayso.runtime.queries import audit_search as search
from sayso.runtime.queries import usage
from sayso.web.audit_search import Kind, Since, ToolName, Until, Who, Words, Zone, prepare
from sayso.web.auth import caller, read_as_caller
from sayso.web.console.pages import FETCH_LIMIT, page, rows
from sayso.web.http import engine
from sayso.web.pagination import AfterNumber

SUGGESTED_DAYS = 30  # The Person field suggests those who have used an agent in this time.


@page("/audit", admins=True)
async def audit(
    q: Words = "",
    person: Who = "",
    tool: ToolName = "",
    kind: Kind = "",
    since: Since = "",
    until: Until = "",
    zone: Zone = "UTC",
    cursor: AfterNumber = 0,
) -> Json:
    found, problem, field = list[Json](), None, None
    try:
        wanted = await prepare(q, person, tool, kind, since, until, zone)
        found = await search.find(engine().store, engine().audit_index, wanted, cursor, FETCH_LIMIT)
    except Invalid as error:
        problem, field = error.args[0], error.field
    except StoreUnavailable as error:
        problem = error.args[0]
    active = await read_as_caller(usage.shares, SUGGESTED_DAYS, "person")
    people = {share.id: share.name for share in active if share.id}
    people |= {vote["person"]: vote["name"] for group in found for vote in group["votes"]}
    given = {"q": q, "person": person, "tool": tool, "kind": kind, "since": since, "until": until}
    return {
        "groups": rows(found, lambda group: group["seq"]),
        "filters": {name: value for name, value in given.items() if value},
        "zone": zone,
        "problem": problem,
        "field": field,
        "people": people,
        "tools": sorted(engine().config.tools.listable(caller().tenant)),
        "call_of": _call_of,
        "gist": reports.gist,
    }


def _call_of(group: Json) -> ToolCall | None:
    """Return a group's call, unless it has none, or its arguments were cut short or erased."""
    if not (group["tool"] and group["text"] and group["kind"] in groups.CALL_KINDS):
        return None
    try:
        return ToolCall("", group["tool"], dict(orjson.loads(group["text"])))
    except (ValueError, TypeError):
        return None
