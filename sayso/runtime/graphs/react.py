"""ReAct: reason, act, observe, and again, until there is an answer."""

import logging
from dataclasses import dataclass, field

from sayso.runtime.calls import run_calls
from sayso.runtime.decisions import Question
from sayso.runtime.graphs.graph import End, Graph, Next, Wait
from sayso.runtime.ports.model import ModelError
from sayso.runtime.projection import clip
from sayso.runtime.records import Outcome, Step
from sayso.runtime.states import FinishReason
from sayso.runtime.turn import Turn
from sayso.runtime.values import Message, digest

log = logging.getLogger(__name__)

MAX_SAME_FAILURE = 3
SUMMARIZE = (
    "Summarise what the tool calls in this turn did and found. Keep every fact, name and number "
    "that the request needs, and say what is still to do."
)
WRAP_UP = "No more tool calls are possible. Give your best answer now, and say what is left undone."


@dataclass
class State:
    iteration: int = 0
    results: int = 0  # Observed since the last summary,
    characters: int = 0  # and their length.
    failures: dict[str, int] = field(default_factory=dict)  # By call, since the last success.
    question: Question | None = None
    answer: str = ""
    reason: FinishReason = FinishReason.NORMAL


async def reasoning(state: State, turn: Turn) -> Next:
    log.debug("iteration %d/%d", state.iteration + 1, turn.agent.max_iterations)
    message = await turn.ask_model()
    if message.calls:
        turn.plan_calls(message)
    state.answer = "" if message.calls else message.content
    return after_reasoning(state, turn)


def after_reasoning(state: State, turn: Turn) -> Next:
    if state.iteration >= turn.agent.max_iterations and not state.answer:
        return limit_exceeded
    if turn.journal:
        return action
    if not state.answer and state.results:  # It has lost its way among the results.
        return summarizing
    return final_answer


async def action(state: State, turn: Turn) -> Next:
    state.question = await run_calls(turn)
    return observation


async def observation(state: State, turn: Turn) -> Next:
    for step in list(turn.journal.values()):
        if step.outcome:
            _observe(state, turn, step, step.outcome)
    if not turn.journal:
        state.iteration += 1
    return after_observation(state, turn)


def after_observation(state: State, turn: Turn) -> Next:
    if question := state.question:
        state.question = None
        return Wait(question, then=action)
    if state.iteration >= turn.agent.max_iterations:
        return limit_exceeded
    if state.reason == FinishReason.ERROR_FALLBACK:
        return final_answer
    if _crowded(state, turn):
        return summarizing
    return reasoning


async def summarizing(state: State, turn: Turn) -> Next:
    await _summarize(state, turn)
    return reasoning


async def limit_exceeded(state: State, turn: Turn) -> Next:
    turn.drop_calls()
    if _crowded(state, turn):
        await _summarize(state, turn)
    message = await turn.ask_model(tools=False, instruction=WRAP_UP)
    state.answer = message.content or f"I stopped at the limit of {state.iteration} steps."
    state.reason = FinishReason.MAX_ITERATIONS_REACHED
    return final_answer


async def final_answer(state: State, turn: Turn) -> Next:
    if not state.answer:
        raise ModelError("The model's reply was empty.")
    return End(state.answer, state.reason)


def _observe(state: State, turn: Turn, step: Step, outcome: Outcome) -> None:
    call = step.call
    text = clip(outcome.text, turn.deps.limits.max_result_characters)
    text = text if text.strip() else "The call gave no output."
    turn.record(Message("tool", text, call_id=call.id, ok=outcome.ok))
    del turn.journal[call.id]
    state.results += 1
    state.characters += len(text)
    if outcome.ok:
        state.failures.clear()
        return
    # A tool that does not exist fails in the same way whatever its arguments.
    key = digest(call.tool, call.arguments if step.definition else None)
    state.failures[key] = state.failures.get(key, 0) + 1
    if state.failures[key] >= MAX_SAME_FAILURE:
        state.reason = FinishReason.ERROR_FALLBACK
        state.answer = (
            f"I stopped, because the same call failed {MAX_SAME_FAILURE} times in a row.\n\n"
            + "".join(f"    {line}\n" for line in clip(text, 500).splitlines())
        )


def _crowded(state: State, turn: Turn) -> bool:
    limits = turn.deps.limits
    return (
        state.results >= limits.summarize_after_results
        or state.characters >= limits.summarize_after_characters
    )


async def _summarize(state: State, turn: Turn) -> None:
    """A summary only saves room, so the turn goes on without one that failed or is empty."""
    try:
        summary = (await turn.ask_model(tools=False, instruction=SUMMARIZE, aloud=False)).content
    except ModelError:
        summary = ""
    state.results = state.characters = 0
    if summary:
        note = f"[Your own summary of this turn's tool calls so far. Go on from it.]\n{summary}"
        turn.record(Message("user", note), "summary")
        state.reason = FinishReason.SUMMARIZED


GRAPH = Graph(
    "react", 1, State, reasoning, action, observation, summarizing, limit_exceeded, final_answer
)
