"""The `react` graph: call the model, run the tools it asks for, and repeat until it answers."""

import logging
import math
from dataclasses import dataclass
from typing import Any

from sayso.runtime.core.states import FinishReason
from sayso.runtime.execution import summaries
from sayso.runtime.execution.graphs.graph import (
    WRAP_UP,
    End,
    Graph,
    Next,
    Progress,
    Wait,
    answer,
    observe,
)
from sayso.runtime.execution.model_calls import ask_model
from sayso.runtime.execution.tool_calls import run_calls
from sayso.runtime.execution.turn import Turn

log = logging.getLogger(__name__)


@dataclass
class State(Progress):
    # Set only between `action` and `observation`, where no checkpoint is stored.
    waiting: Any = None


async def reasoning(state: State, turn: Turn) -> Next:
    log.debug("iteration %d/%d", state.iteration + 1, turn.agent.max_iterations)
    if state.results and await summaries.needs_room(turn):
        return summarizing
    message = await ask_model(turn)
    if message.calls:
        turn.record_calls(message)
    state.answer = "" if message.calls else message.content
    return after_reasoning(state, turn)


def after_reasoning(state: State, turn: Turn) -> Next:
    if state.iteration >= turn.agent.max_iterations and not state.answer:
        return limit_exceeded
    if turn.journal:
        return action
    if not state.answer and state.results:  # An empty reply after results: a summary may help.
        return summarizing
    return final_answer


async def action(state: State, turn: Turn) -> Next:
    state.waiting = await run_calls(turn)
    return observation


async def observation(state: State, turn: Turn) -> Next:
    observe(state, turn)
    return after_observation(state, turn)


def after_observation(state: State, turn: Turn) -> Next:
    if waiting := state.waiting:
        state.waiting = None
        return Wait(waiting, then=action)
    if state.iteration >= turn.agent.max_iterations:
        return limit_exceeded
    if state.stuck:
        state.reason = FinishReason.ERROR_FALLBACK
        return final_answer
    if _needs_summary(state, turn):
        return summarizing
    return reasoning


async def summarizing(state: State, turn: Turn) -> Next:
    await _summarize(state, turn)
    return reasoning


async def limit_exceeded(state: State, turn: Turn) -> Next:
    turn.drop_calls()
    if _needs_summary(state, turn):
        await _summarize(state, turn)
    message = await ask_model(turn, tools=(), instruction=WRAP_UP)
    state.answer = message.content or f"I stopped at the limit of {state.iteration} steps."
    state.reason = FinishReason.MAX_ITERATIONS_REACHED
    return final_answer


async def final_answer(state: State, turn: Turn) -> Next:
    return answer(state, turn)


def _needs_summary(state: State, turn: Turn) -> bool:
    limits = turn.config.limits
    most_characters = limits.summarize_after_characters or math.inf
    return state.results >= limits.summarize_after_results or state.characters >= most_characters


async def _summarize(state: State, turn: Turn) -> None:
    if await summaries.summarize_calls(turn):
        state.reason = FinishReason.SUMMARIZED
    state.results = state.characters = 0


GRAPH = Graph(
    "react",
    1,
    "Reasons, calls tools and looks at the results, until it can answer",
    State,
    {
        reasoning: [action, summarizing, limit_exceeded, final_answer],
        action: [observation],
        observation: [reasoning, action, summarizing, limit_exceeded, final_answer],
        summarizing: [reasoning],
        limit_exceeded: [final_answer],
        final_answer: [End],
    },
)
