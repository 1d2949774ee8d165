"""Console pages for agents and their knowledge bases."""

from collections.abc import Sequence

from sayso.runtime.admin import agent_warnings
from sayso.runtime.admin import agents as stored_agents
from sayso.runtime.core.errors import Refused
from sayso.runtime.core.records import Agent
from sayso.runtime.core.values import Json
from sayso.runtime.execution import graphs
from sayso.runtime.models.projection import DEFAULT_PROMPT
from sayso.runtime.people import access
from sayso.runtime.ports.knowledge import SearchResult
from sayso.runtime.queries import listings
from sayso.web.auth import caller, read_as_caller
from sayso.web.console import diagram
from sayso.web.console.pages import FETCH_LIMIT, page, rows, rows_after
from sayso.web.http import AGENT_ID, engine
from sayso.web.pagination import AfterNumber

HITS = 8


@page("/agents")
async def agents(cursor: AfterNumber = 0) -> Json:
    found = await read_as_caller(listings.tenant_agents, cursor, FETCH_LIMIT)
    return {"agents": rows(found, lambda agent: agent.id), "warnings": await _warnings(found)}


@page("/agents/new", admins=True)
async def new_agent() -> Json:
    return await _form(Agent(tenant=caller().tenant, name=""))


@page(f"/agents/{AGENT_ID}")
async def agent(agent_id: int) -> Json:
    return await _form(await read_as_caller(stored_agents.get, agent_id))


async def _warnings(found: Sequence[Agent]) -> dict[int, list[str]]:
    config = engine().config
    return await engine().read(lambda tx: {a.id: agent_warnings.find(tx, config, a) for a in found})


async def _form(agent: Agent) -> Json:
    current_engine = engine()
    workspaces = current_engine.config.workspaces
    names = workspaces.for_tenant(agent.tenant)
    return {
        "agent": agent,
        "warnings": (await _warnings([agent]))[agent.id],
        "types": {
            name: (graph.about, diagram.layout(graph)) for name, graph in graphs.GRAPHS.items()
        },
        "diagram": diagram,
        "default_prompt": DEFAULT_PROMPT,
        "models": current_engine.config.models,
        "workspaces": names,
        "modes": {name: workspaces.named[name].mode for name in names},
        "tools": list(current_engine.config.tools.listable(agent.tenant)),
    }


@page("/knowledge")
async def knowledge(agent: AfterNumber = 0, q: str = "", cursor: str = "") -> Json:
    viewer, current_engine = caller(), engine()
    choices = await read_as_caller(access.usable_agents)
    chosen = next(
        (choice for choice in choices if choice.id == agent), choices[0] if choices else None
    )
    documents, found = [], None
    if chosen and current_engine.knowledge:
        documents = await current_engine.knowledge.documents(chosen)
        try:
            found = await current_engine.knowledge.search(chosen.id, q, HITS) if q else None
        except Refused as refusal:
            found = SearchResult((), [str(refusal)])
    return {
        "agents": choices,
        "agent": chosen,
        "no_search": chosen and agent_warnings.why_no_search(chosen),
        "max_bytes": current_engine.config.limits.max_file_bytes,
        "library": current_engine.knowledge,
        "documents": rows_after(documents, lambda document: document.name, cursor),
        "found": found,
        "mask": current_engine.config.secrets.mask,
        "folders": [
            c
            for c in current_engine.config.tools.conditions(viewer.tenant)
            if c.kind == "knowledge"
        ],
    }
