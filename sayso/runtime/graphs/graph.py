"""What a graph is: nodes that return the next node, over state that serialises."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

from pydantic import TypeAdapter

from sayso.runtime.decisions import Question
from sayso.runtime.states import FinishReason
from sayso.runtime.turn import Turn

S = TypeVar("S")

Node: TypeAlias = Callable[[Any, Turn], Awaitable["Next"]]


@dataclass(frozen=True, slots=True)
class End:
    answer: str
    reason: FinishReason


@dataclass(frozen=True, slots=True)
class Wait:
    """Rest until people have decided, then go on at a node."""

    question: Question
    then: Node


Next: TypeAlias = Node | Wait | End


class Graph(Generic[S]):
    def __init__(self, name: str, version: int, state: type[S], *nodes: Node) -> None:
        """The first node is the start. Raise `version` when old checkpoints would mislead."""
        self.name, self.signature = name, f"{name}/{version}"
        self.state = TypeAdapter(state)
        self.nodes = {node.__name__: node for node in nodes}
        self.start = nodes[0].__name__
