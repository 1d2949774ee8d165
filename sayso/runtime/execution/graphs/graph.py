"""The building blocks of agent graphs.

A graph is a set of async functions, called nodes. Each takes the graph's state and the `Turn`, and
returns the next node, a `Wait` or an `End`. The state and the node's function name are stored in
checkpoints, so renaming a node needs a new version of its graph.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from pydantic import TypeAdapter

from sayso.runtime.core.states import FinishReason
from sayso.runtime.execution.delegation import Delegation
from sayso.runtime.execution.graphs.progress import Progress, observe
from sayso.runtime.execution.tool_calls import run_calls
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.model import ModelError
from sayso.runtime.runs.decisions import Question

S = TypeVar("S")
END = "end"

Node: TypeAlias = Callable[[Any, Turn], Awaitable["Next"]]


@dataclass(frozen=True, slots=True)
class End:
    """Finish the run with this answer."""

    answer: str
    reason: FinishReason
    thinking: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    """Suspend the run until people decide or sub-agents finish, and then resume at `then`."""

    on: Question | Delegation
    then: Node


Next: TypeAlias = Node | Wait | End
Edges: TypeAlias = Mapping[Node, Sequence[Node | type[End]]]


class Graph(Generic[S]):
    """An agent type: its nodes, the edges between them, and the class of its state."""

    def __init__(self, name: str, version: int, about: str, state: type[S], edges: Edges) -> None:
        """The first node in `edges` is the start.

        Raise `version` if old checkpoints no longer fit.
        """
        self.name, self.about, self.signature = name, about, f"{name}/{version}"
        self.state = TypeAdapter(state)
        self.nodes = {node.__name__: node for node in edges}
        self.start = next(iter(self.nodes))
        # The names of the nodes that each node can lead to, or END. The driver enforces them.
        self.successors = {
            node.__name__: [END if target is End else target.__name__ for target in targets]
            for node, targets in edges.items()
        }


async def act(state: Progress, turn: Turn, node: Node) -> Wait | None:
    """Run the journal's calls and record their results. If one must wait, resume at `node`."""
    waiting = await run_calls(turn)
    observe(state, turn)
    return Wait(waiting, then=node) if waiting else None


def answer(state: Progress, turn: Turn) -> End:
    """End the run with the state's answer. Raises `ModelError` if that is empty."""
    if not state.answer.strip():
        raise ModelError("The model's reply was empty.")
    return End(state.answer, state.reason, turn.draft.thinking)
