"""What the agents work with: models, nodes, channels, servers, tools, skills and schedules."""

from dataclasses import replace

from quart import current_app

from sayso.runtime.core.i18n import tr
from sayso.runtime.core.states import WORKING
from sayso.runtime.core.values import DEFAULT_TENANT, Json
from sayso.runtime.people import access
from sayso.runtime.people.identity import Roster
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.schedules import operations
from sayso.runtime.tools.toolbox import Condition
from sayso.web.auth import caller
from sayso.web.console.pages import ASKED, page, rows, rows_after
from sayso.web.http import engine
from sayso.web.pagination import AfterNumber

OCCURRENCES = 50


@page("/models")
async def models() -> Json:
    return {"models": engine().config.models}


@page("/connections", admins=True)
async def connections(cursor: AfterNumber = 0) -> Json:
    viewer, mask = caller(), engine().config.secrets.mask
    site, rosters = engine().node, engine().config.people.rosters
    health = site.health() if viewer.hosts else {}
    nodes = sorted(site.nodes, key=lambda node: node.name) if viewer.hosts else []

    holdings = {
        node.id: [name for name, holder in site.holders.items() if holder == node.id]
        for node in nodes
    }

    def read(tx: Tx) -> Json:
        where: Json = {"tenant": viewer.tenant, "id": Above(cursor)}
        dead = tx.outbox.find(status="dead", order="id", limit=ASKED, **where)
        unsent = tx.outbox.count(tenant=viewer.tenant, status="pending")
        working = {node.id: tx.runs.count(status=WORKING, node=node.id) for node in nodes}
        channels = {
            name: problem or _without_agent(tx, rosters.get(name))
            for name, problem in health.items()
        }
        found = {"dead": rows(dead, lambda post: post.id), "unsent": unsent, "working": working}
        return found | {"channels": channels, "holdings": holdings}

    return await engine().read(read) | {
        "servers": _conditions("mcp"),
        "nodes": nodes,
        "here": site.id,
        "redis": current_app.extensions.get("redis") if viewer.hosts else None,
        "mask": mask,
    }


def _without_agent(tx: Tx, roster: Roster | None) -> str | None:
    """Why a channel that is connected can still answer nothing."""
    if roster is None or not roster.agents:
        return None
    wanted = roster.agents[0]
    if any(agent.is_named(wanted) for agent in tx.agents.find(tenant=DEFAULT_TENANT, enabled=True)):
        return None
    return tr("Its agent {name} does not exist, or is switched off.", name=wanted)


@page("/tools")
async def tools(cursor: str = "") -> Json:
    specs = [tool.spec for tool in engine().config.tools.serving(caller().tenant).values()]
    return {
        "tools": rows_after(specs, lambda spec: spec.name, cursor),
        "faults": [c for c in _conditions("python", "tool", "rule") if c.problem],
    }


@page("/skills")
async def skills(cursor: str = "") -> Json:
    def broken_first(skill: Condition) -> str:
        return f"{int(not skill.problem)}{skill.name}"

    return {"skills": rows_after(_conditions("skill"), broken_first, cursor)}


@page("/schedules")
async def schedules(cursor: str = "") -> Json:
    viewer, calendar = caller(), engine().config.calendar

    def read(tx: Tx) -> Json:
        where = operations.scope(tx, viewer) | {"id": Above(cursor)}
        stored = tx.schedules.find(order="id", limit=ASKED, **where)
        found = [operations.as_shown(tx, schedule) for schedule in stored]
        agents = access.usable(tx, viewer, enabled=True)
        return {"schedules": rows(found, lambda schedule: schedule.id), "agents": agents}

    return await engine().read(read) | {"zone": calendar.default_zone() if calendar else ""}


@page("/schedules/<schedule_id>")
async def schedule(schedule_id: str) -> Json:
    viewer = caller()

    def read(tx: Tx) -> Json:
        found = operations.get(tx, viewer, schedule_id)
        past = tx.occurrences.find(schedule_id=found.id, order="-created_at", limit=OCCURRENCES)
        grants = tx.grants.find(person_id=found.creator_id, schedule_id=found.id)
        return {"schedule": found, "occurrences": past, "grants": grants, "hooks": operations.HOOKS}

    return await engine().read(read)


def _conditions(*kinds: str) -> list[Condition]:
    """Why something fails may be private, so only an admin is told."""
    viewer, gateway = caller(), engine()

    def told(problem: str | None) -> str | None:
        return problem and (gateway.config.secrets.mask(problem) if viewer.role == "admin" else "–")

    found = (c for c in gateway.config.tools.conditions(viewer.tenant) if c.kind in kinds)
    return [
        replace(c, about=gateway.config.secrets.mask(c.about), problem=told(c.problem))
        for c in found
    ]
