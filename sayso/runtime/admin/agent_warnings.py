"""Finds the parts of an agent's definition that have no effect, or that cannot work now."""

from collections.abc import Iterator

from sayso.runtime.core.errors import Refused
from sayso.runtime.core.i18n import Text, as_text
from sayso.runtime.core.records import Agent
from sayso.runtime.execution import graphs
from sayso.runtime.execution.graphs.acp import check_may_code
from sayso.runtime.ports.coding_agents import AGENT_TYPE, choose
from sayso.runtime.ports.store import Tx
from sayso.runtime.tools.toolbox import is_named
from sayso.runtime.unit_of_work import Configuration


def find(tx: Tx, config: Configuration, agent: Agent) -> list[str]:
    has_documents = bool(tx.documents.pluck("id", agent_id=agent.id, current=True, limit=1))
    found = [graphs.warning(agent.agent_type), why_no_search(agent) if has_documents else None]
    return [*filter(None, found), *_ignored(agent), *_unavailable(config, agent)]


def why_no_search(agent: Agent) -> str | None:
    """Return why the agent cannot read its documents, or None if it can."""
    if agent.agent_type == "generation":
        return Text("This agent cannot read its documents: the type generation uses no tools.")
    if agent.agent_type == AGENT_TYPE:
        return Text("This agent cannot read its documents: a coding agent has its own tools.")
    if agent.tools is not None and not is_named("search_knowledge", agent.tools):
        return Text(
            "This agent cannot read its documents until its tools include search_knowledge."
        )
    return None


def _ignored(agent: Agent) -> Iterator[str]:
    if agent.agent_type == "generation":
        if agent.tools:
            yield Text("The type generation uses no tools, so the listed tools are ignored.")
    elif agent.output_schema is not None:
        yield Text("Only the type generation follows a JSON Schema, so this one is ignored.")
    if agent.agent_type == AGENT_TYPE and agent.model:
        yield Text("A coding agent's model is in the settings, so this agent's model is ignored.")
    if agent.approve_plan and agent.agent_type not in graphs.PLANNERS:
        yield Text("This type makes no plan by itself, so it asks about a plan only after /plan.")


def _unavailable(config: Configuration, agent: Agent) -> Iterator[str]:
    if agent.model and agent.model not in config.models.by_name:
        yield Text("The model {name} is no longer set up.", name=agent.model)
    if agent.agent_type == AGENT_TYPE:
        try:
            choose(config.tools, agent)
            check_may_code([agent])
        except Refused as refusal:
            yield as_text(refusal)
    known = config.workspaces.for_tenant(agent.tenant)
    for name in dict.fromkeys((agent.workspace, *agent.workspaces)):
        if name and name not in known:
            yield Text("The workspace {name} is no longer in the settings.", name=name)
    if names := config.tools.unmatched(agent.tools or (), config.tools.listable(agent.tenant)):
        yield Text("These tools are not available now: {names}.", names=", ".join(names))
