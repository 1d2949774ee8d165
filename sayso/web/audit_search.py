"""The audit log's filters, which its page and its API routes share."""

from datetime import UTC, date, datetime, time
from typing import Annotated
from zoneinfo import ZoneInfo

from pydantic import Field

from sayso.runtime.core.errors import Invalid, for_field
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.values import iso_time
from sayso.runtime.ports.audit_search import AuditFilter
from sayso.runtime.queries import visibility
from sayso.runtime.schedules import timing
from sayso.web.auth import caller
from sayso.web.http import engine


def _text(description: str, limit: int = 200) -> object:
    return Field(max_length=limit, description=description)


Words = Annotated[str, _text("Whole words that must all occur, in any order or case.", 2000)]
Who = Annotated[str, _text("The id of someone who asked, voted or acted.")]
ToolName = Annotated[str, _text("A tool's name.")]
Kind = Annotated[str, _text("The `kind` of one of the entries.")]
Since = Annotated[str, _text("The first day, such as `2030-01-31`, or an ISO 8601 time.")]
Until = Annotated[str, _text("The last day or time. It is included.")]
Zone = Annotated[str, _text("The time zone of days, and of times without an offset.")]


async def prepare(
    q: str, person: str, tool: str, kind: str, since: str, until: str, zone: str
) -> AuditFilter:
    """Check the caller and their filter, and bring the index up to date."""
    visibility.require_audit_reader(viewer := caller())
    with for_field("zone"):
        in_zone = timing.parse_zone(zone.strip())
    wanted = AuditFilter(
        tenant=viewer.tenant,
        words=q.strip(),
        person=person.strip(),
        tool=tool.strip(),
        kind=kind.strip(),
        since=_moment("since", since.strip(), time.min, in_zone),
        until=_moment("until", until.strip(), time(23, 59, 59), in_zone),
    )
    if wanted.until and wanted.until < wanted.since:
        raise Invalid("The period ends before it begins.", field="until")
    await engine().read_audit(lambda _: None)
    await engine().audit_index.catch_up()
    return wanted


def _moment(field: str, text: str, time_of_day: time, zone: ZoneInfo) -> str:
    if not text:
        return ""
    try:
        if ":" in text:
            at = datetime.fromisoformat(text)
        else:
            at = datetime.combine(date.fromisoformat(text), time_of_day)
        return iso_time(at.replace(tzinfo=at.tzinfo or zone).astimezone(UTC).timestamp())
    except (ValueError, OverflowError):
        problem = Text("{text} is not a date. Write it as 2030-01-31.", text=repr(text))
        raise Invalid(problem, field=field) from None
