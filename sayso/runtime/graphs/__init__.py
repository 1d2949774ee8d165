"""The agent types. Adding one is a graph and a line in this registry."""

from typing import Any

from sayso.runtime.graphs import react
from sayso.runtime.graphs.graph import Graph

GRAPHS: dict[str, Graph[Any]] = {graph.name: graph for graph in (react.GRAPH,)}
