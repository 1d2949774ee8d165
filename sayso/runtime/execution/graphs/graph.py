"""The building blocks of agent graphs.

A graph is a set of async functions, called nodes. Each takes the graph's state and the `Turn`, and
returns the next node, a `Wait` or an `End`. The state and the node's function name are stored in
checkpoints, so renaming a node needs a new version of its graph.
"""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

from pydantic import TypeAdapter

from sayso.runtime.core.records import Outcome, Step
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import digest
from sayso.runtime.execution.delegation import Delegation
from sayso.runtime.execution.tool_calls import run_calls
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models.projection import clip
from sayso.runtime.ports.model import ModelError
from sayso.runtime.runs.decisions import Question
from sayso.runtime.runs.results import with_edit

S = TypeVar("S")
END = "end"

MAX_SAME_FAILURE = 3
WRAP_UP = "No more tool calls are possible. Give your best answer now, and say what is left undone."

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

    def __init__(
        self,
        name: str,
        version: int,
        about: str,
        state: type[S],
        edges: Edges,
        *,
        runs_calls: bool = True,
    ) -> None:
        """The first node in `edges` is the start.

        Increase `version` if old checkpoints no longer fit. Without `runs_calls`, another program
        makes the journal's calls, so Sayso neither replays them nor offers to repeat them.
        """
        self.name, self.about, self.signature = name, about, f"{name}/{version}"
        self.state, self.runs_calls = TypeAdapter(state), runs_calls
        self.nodes = {node.__name__: node for node in edges}
        self.start = next(iter(self.nodes))
        # The names of the nodes that each node can lead to, or END. The driver enforces them.
        self.successors = {
            node.__name__: [END if target is End else target.__name__ for target in targets]
            for node, targets in edges.items()
        }


@dataclass
class Progress:
    """The state that all graphs share. Its fields are stored in checkpoints."""

    iteration: int = 0  # Completed batches of tool calls.
    results: int = 0  # Call results since the last summary, or since the step began.
    characters: int = 0  # The total length of those results.
    successes: int = 0  # How many of those calls succeeded.
    # Failures of each distinct call, since the last success or new attempt to change something.
    failures: dict[str, int] = field(default_factory=dict)
    answer: str = ""
    reason: FinishReason = FinishReason.NORMAL

    @property
    def stuck(self) -> bool:
        return max(self.failures.values(), default=0) >= MAX_SAME_FAILURE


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


def observe(state: Progress, turn: Turn) -> None:
    """Move finished calls from the journal to the ledger. A whole batch counts as one iteration."""
    last = ""
    for step in list(turn.journal.values()):
        if step.outcome:
            _record_result(state, turn, step, step.outcome)
            last = step.outcome.text
    if not turn.journal:
        state.iteration += 1
        if state.stuck:
            quoted = "".join(f"    {line}\n" for line in clip(last, 500).splitlines())
            why = f"the same call failed {MAX_SAME_FAILURE} times in a row"
            state.answer = f"I stopped, because {why}.\n\n{quoted}"


def _record_result(state: Progress, turn: Turn, step: Step, outcome: Outcome) -> None:
    call = step.call
    text = clip(outcome.text, turn.config.limits.max_result_characters)
    text = text if text.strip() else "The call gave no output."
    turn.record(step.result(outcome, with_edit(step, text, turn.config.limits)))
    del turn.journal[call.id]
    state.results += 1
    state.characters += len(text)
    if outcome.ok:
        state.successes += 1
        state.failures.clear()
        return
    # A tool that does not exist fails in the same way, whatever its arguments.
    key = digest(call.tool, call.arguments if step.definition else None)
    tool = turn.tools.get(call.tool)
    if key not in state.failures and step.attempts and tool and tool.has_effects:
        # A command that edits and then tests may fail and still be progress. The keys are kept, so
        # that two failing calls in turn are not taken for new ones.
        state.failures = dict.fromkeys(state.failures, 0)
    state.failures[key] = state.failures.get(key, 0) + 1
