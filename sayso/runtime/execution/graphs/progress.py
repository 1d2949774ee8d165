"""What every graph does with the results of its calls."""

from dataclasses import dataclass, field

from sayso.runtime.core.records import Outcome, Step
from sayso.runtime.core.states import FinishReason
from sayso.runtime.core.values import digest
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models.projection import clip

MAX_SAME_FAILURE = 3
WRAP_UP = "No more tool calls are possible. Give your best answer now, and say what is left undone."


@dataclass
class Progress:
    """The state that all graphs share. Its fields are stored in checkpoints."""

    iteration: int = 0  # Completed batches of tool calls.
    results: int = 0  # Call results since the last summary, or since the step began.
    characters: int = 0  # The total length of those results.
    successes: int = 0  # How many of those calls succeeded.
    # Failures of each distinct call since the last success.
    failures: dict[str, int] = field(default_factory=dict)
    answer: str = ""
    reason: FinishReason = FinishReason.NORMAL

    @property
    def stuck(self) -> bool:
        return max(self.failures.values(), default=0) >= MAX_SAME_FAILURE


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
    turn.record(step.result(outcome, text))
    del turn.journal[call.id]
    state.results += 1
    state.characters += len(text)
    if outcome.ok:
        state.successes += 1
        state.failures.clear()
        return
    # A tool that does not exist fails in the same way, whatever its arguments.
    key = digest(call.tool, call.arguments if step.definition else None)
    state.failures[key] = state.failures.get(key, 0) + 1
