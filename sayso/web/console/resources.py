"""Console pages for models, connections, tools and skills."""

from collections.abc import Mapping
from dataclasses import replace

from quart import current_app

from sayso.runtime.admin import outbox
from sayso.runtime.core.i18n import Text, tr
from sayso.runtime.core.values import Json, Person
from sayso.runtime.node.channels import ManagedChannel
from sayso.runtime.people import access
from sayso.runtime.people.identity import Roster
from sayso.runtime.ports.managed_settings import ShownEntry
from sayso.runtime.ports.store import Tx
from sayso.runtime.queries import overview
from sayso.runtime.tools.toolbox import SourceStatus
from sayso.web.api.managed_settings import managed
from sayso.web.auth import caller, read_as_caller
from sayso.web.console.managed_settings import console_entries
from sayso.web.console.pages import FETCH_LIMIT, page, rows, rows_after
from sayso.web.http import engine
from sayso.web.pagination import AfterNumber


@page("/models")
async def models() -> Json:
    entries = await console_entries("models")
    models = engine().config.models
    return {"models": models, "entries": entries, "lacks_model": managed().lacks_model}


@page("/connections", admins=True)
async def connections(cursor: AfterNumber = 0) -> Json:
    entries = {kind: await console_entries(kind) for kind in ("channels", "mcp")}
    viewer, mask = caller(), engine().config.secrets.mask
    this_node, rosters = engine().node, engine().config.people.rosters
    # All tenants share the channels and nodes, so only the default tenant's admins see them.
    health = this_node.health() if viewer.hosts else {}
    nodes = sorted(this_node.nodes, key=lambda node: node.name) if viewer.hosts else []
    holdings = {
        node.id: [name for name, holder in this_node.holders.items() if holder == node.id]
        for node in nodes
    }

    def read(tx: Tx) -> Json:
        dead_letters = outbox.dead_letters(tx, viewer, cursor, FETCH_LIMIT)
        return {
            "dead": rows(dead_letters, lambda message: message.id),
            "unsent": outbox.count_pending(tx, viewer),
            "working": overview.working_runs(tx, viewer, [node.id for node in nodes]),
            "channels": {
                name: problem
                or _agent_problem(tx, viewer, rosters.get(name))
                or _group_problem(this_node.channels.get(name))
                for name, problem in health.items()
            },
        }

    return await engine().read(read) | {
        "chats": this_node.chat_problems() if viewer.hosts else {},
        "servers": _servers(entries["mcp"]),
        "entries": entries,
        "nodes": nodes,
        "holdings": holdings,
        "here": this_node.id,
        "brokers": current_app.extensions.get("brokers", ()) if viewer.hosts else (),
        "mask": mask,
    }


def _servers(entries: Mapping[str, ShownEntry]) -> list[SourceStatus]:
    """Return the tenant's servers, and those others of the console that the operator can change."""
    everyones = {c.name: c for c in engine().config.tools.conditions(None) if c.kind == "mcp"}
    shown, mask = {c.name: c for c in _conditions("mcp")}, engine().config.secrets.mask
    for name in (name for name, entry in entries.items() if entry.in_force and name not in shown):
        found = everyones.get(name, SourceStatus("mcp", name))
        shown[name] = replace(found, problem=found.problem and mask(found.problem))
    return list(shown.values())


def _group_problem(channel: ManagedChannel | None) -> str | None:
    for group, why in channel.group_problems.items() if channel else ():
        return Text("{group} cannot be looked up: {why}", group=group, why=why)
    return None


def _agent_problem(tx: Tx, viewer: Person, roster: Roster | None) -> str | None:
    """Report a missing or disabled agent, which keeps a connected channel from answering."""
    if roster is None or not roster.agents:
        return None
    wanted = roster.agents[0]
    if any(agent.is_named(wanted) for agent in access.usable_agents(tx, viewer, enabled=True)):
        return None
    return tr("Its agent {name} does not exist, or is switched off.", name=wanted)


@page("/tools")
async def tools(cursor: str = "") -> Json:
    own_tools = await read_as_caller(engine().config.tools.for_person)
    specs = [tool.spec for tool in own_tools.values()]
    return {
        "tools": rows_after(specs, lambda spec: spec.name, cursor),
        "faults": [c for c in _conditions("python", "tool", "rule") if c.problem],
    }


@page("/skills")
async def skills(cursor: str = "") -> Json:
    def broken_first(skill: SourceStatus) -> str:
        return f"{int(not skill.problem)}{skill.name}"

    return {"skills": rows_after(_conditions("skill"), broken_first, cursor)}


def _conditions(*kinds: str) -> list[SourceStatus]:
    """Return the state of these kinds of tool source. Only admins see the text of an error."""
    viewer, current_engine = caller(), engine()

    def shown_problem(problem: str | None) -> str | None:
        return problem and (
            current_engine.config.secrets.mask(problem) if viewer.role == "admin" else "–"
        )

    found = (c for c in current_engine.config.tools.conditions(viewer.tenant) if c.kind in kinds)
    return [
        replace(
            c, about=current_engine.config.secrets.mask(c.about), problem=shown_problem(c.problem)
        )
        for c in found
    ]
