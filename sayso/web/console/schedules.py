"""Console pages for schedules and webhooks."""

import calendar
import shlex

from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.people import access, identity
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import listings, occurrences
from sayso.runtime.schedules import editing, timing, weekly
from sayso.web.api.schedules import webhook_url
from sayso.web.auth import caller
from sayso.web.console.pages import FETCH_LIMIT, page, rows
from sayso.web.http import engine


@page("/schedules")
async def schedules(cursor: str = "") -> Json:
    viewer = caller()

    def read(tx: Tx) -> Json:
        found = rows(listings.schedules(tx, viewer, cursor, FETCH_LIMIT), lambda one: one.id)
        return {
            "schedules": found,
            "latest": {one.id: occurrences.latest(tx, one, 1) for one in found.items},
            "agents": access.usable_agents(tx, viewer, enabled=True),
            "agent_names": listings.all_agent_names(tx, viewer),
        }

    return await engine().read(read) | _for_the_form()


@page("/schedules/<schedule_id>")
async def schedule(schedule_id: str) -> Json:
    viewer = caller()

    def read(tx: Tx) -> Json:
        found, past, grants = occurrences.schedule_details(tx, viewer, schedule_id)
        when = found.timing
        return {
            "schedule": found,
            "past": past,
            "grants": grants,
            "agent": listings.all_agent_names(tx, viewer).get(found.agent_id),
            "is_own": found.creator_id in identity.accounts(tx, viewer.tenant, viewer.id),
            "editable": editing.editable(found),
            "local_time": when.at and timing.iso(when.at, when.zone)[:16],
        }

    values = await engine().read(read)
    url = webhook_url(values["schedule"])
    return values | _for_the_form() | {"url": url, "example": url and _example_call(url)}


def _for_the_form() -> Json:
    config = engine().config
    return {
        "zone": config.calendar.default_zone(),
        "channels": list(config.people.rosters) if caller().tenant == DEFAULT_TENANT else [],
        "as_weekly": weekly.from_cron,
        "day_names": dict(zip(weekly.DAYS, calendar.day_name, strict=True)),
    }


def _example_call(url: str) -> str:
    return (
        f"curl {shlex.quote(url)} \\\n"
        '  -H "Authorization: Bearer $SECRET" \\\n'
        """  -d '{"title": "The disk is full"}'"""
    )
