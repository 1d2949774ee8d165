"""The agent types. Each is a graph, and a new type needs one line in `GRAPHS`."""

from typing import Any

from sayso.runtime.core.errors import Invalid
from sayso.runtime.core.i18n import Text
from sayso.runtime.execution.graphs import acp, changes, expert, one_shot, plan_execute, react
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
        acp.GRAPH,
    )
}
PLANNERS = (plan_execute.GRAPH.name, expert.DOMAIN_EXPERT.name)  # They plan without being asked.
# The graphs that commands run, whatever the agent's type.
COMMANDS: dict[str, Graph[Any]] = {
    "plan": plan_execute.GRAPH,
    "compact": one_shot.COMPACT,
    "undo": changes.UNDO,
    "apply": changes.APPLY,
    "diff": changes.DIFF,
}


def of(name: str) -> Graph[Any]:
    """Return the graph for an agent type or a command. An unknown type runs as `domain_expert`."""
    if name == "workflow":
        raise Invalid(
            Text(
                "Agents of type 'workflow' are not supported. There is: {choices}.",
                choices=", ".join(GRAPHS),
            )
        )
    return GRAPHS.get(name) or COMMANDS.get(name) or expert.DOMAIN_EXPERT


def warning(agent_type: str) -> str | None:
    """Return a warning if this version does not know the type.

    A newer version may have stored it.
    """
    if agent_type in GRAPHS or agent_type == "workflow":
        return None
    return Text(
        "The agent type {name} is unknown, so it runs as domain_expert.", name=repr(agent_type)
    )
