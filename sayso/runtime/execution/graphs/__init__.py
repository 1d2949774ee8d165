"""The agent types. Adding one is a graph and a line in this registry."""

from typing import Any

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.execution.graphs import expert, one_shot, plan_execute, react
from sayso.runtime.execution.graphs.graph import Graph

GRAPHS: dict[str, Graph[Any]] = {
    graph.name: graph
    for graph in (
        react.GRAPH,
        plan_execute.GRAPH,
        expert.DOMAIN_EXPERT,
        expert.CHATBOT,
        one_shot.GENERATION,
        one_shot.TOOL_CALL,
    )
}
# What `/plan` and `/compact` run, whatever the agent's type.
COMMANDS: dict[str, Graph[Any]] = {"plan": plan_execute.GRAPH, "compact": one_shot.COMPACT}


def of(name: str) -> Graph[Any]:
    if name == "workflow":
        raise Invalid(
            Text(
                "Agents of type 'workflow' are not supported. There is: {choices}.",
                choices=", ".join(GRAPHS),
            )
        )
    return GRAPHS.get(name) or COMMANDS.get(name) or expert.DOMAIN_EXPERT


def warning(agent_type: str) -> str | None:
    """For a type that this version does not know, as a newer one may have stored."""
    if agent_type in GRAPHS or agent_type == "workflow":
        return None
    return Text(
        "The agent type {name} is unknown, so it runs as domain_expert.", name=repr(agent_type)
    )
