"""What a graph is: nodes that return the next node, over state that serialises."""

import dis
import inspect
from collections.abc import Awaitable, Callable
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
_GLOBAL, _PACKAGE = "LOAD_GLOBAL", __name__.rpartition(".")[0]

Node: TypeAlias = Callable[[Any, Turn], Awaitable["Next"]]


@dataclass(frozen=True, slots=True)
class End:
    answer: str
    reason: FinishReason
    thinking: str = ""


@dataclass(frozen=True, slots=True)
class Wait:
    """Rest until people have decided or sub-agents have finished, then go on at a node."""

    on: Question | Delegation
    then: Node


Next: TypeAlias = Node | Wait | End


class Graph(Generic[S]):
    def __init__(self, name: str, version: int, about: str, state: type[S], *nodes: Node) -> None:
        """The first node is the start. Raise `version` when old checkpoints would mislead."""
        self.name, self.about, self.signature = name, about, f"{name}/{version}"
        self.state = TypeAdapter(state)
        self.nodes = {node.__name__: node for node in nodes}
        self.start = nodes[0].__name__

    def successors(self, name: str) -> list[str]:
        """Where this node can lead, `END` too. It is read from the names that its code uses."""
        reached: set[object] = set()
        unread: list[Any] = [self.nodes[name]]
        while unread:
            function = unread.pop()
            for step in dis.get_instructions(function):
                named = function.__globals__.get(step.argval) if step.opname == _GLOBAL else None
                if (named is End or inspect.isfunction(named)) and named not in reached:
                    reached.add(named)
                    routes = named is not End and named not in self.nodes.values()
                    unread += [named] if routes and named.__module__.startswith(_PACKAGE) else []
        return [to for to, node in (*self.nodes.items(), (END, End)) if node in reached]


async def act(state: Progress, turn: Turn, node: Node) -> Wait | None:
    """Run the journal's calls and observe them. If some must wait, the run comes back to `node`."""
    waiting = await run_calls(turn)
    observe(state, turn)
    return Wait(waiting, then=node) if waiting else None


def answer(state: Progress, turn: Turn) -> End:
    if not state.answer.strip():
        raise ModelError("The model's reply was empty.")
    return End(state.answer, state.reason, turn.draft.thinking)
