"""The graphs without a loop: `generation`, `tool_call`, and the graph that `/compact` runs."""

import orjson

from sayso.runtime.core import json_checks
from sayso.runtime.execution.graphs.graph import End, Graph, Next, Progress, act, answer
from sayso.runtime.execution.model_calls import ask_model, compact_history
from sayso.runtime.execution.turn import Turn
from sayso.runtime.ports.model import ModelError

REPORT = "Answer the request from these results. No more tool calls are possible."


async def generate(state: Progress, turn: Turn) -> Next:
    if (schema := turn.agent.output_schema) is None:
        state.answer = (await ask_model(turn, tools=())).content
        return finish
    guidance = f"Reply with JSON alone, valid by this schema: {orjson.dumps(schema).decode()}"
    objection = None
    for _ in range(2):  # If the reply does not match the schema, ask once more.
        reply = await ask_model(
            turn, tools=(), guidance=guidance, instruction=objection, schema=schema
        )
        try:
            state.answer = json_checks.extract_valid_json(reply.content, schema)
        except ValueError as error:
            objection = f"The reply did not fit the schema: {error}."
        else:
            return finish
    raise ModelError(objection or "")


async def choose_tools(state: Progress, turn: Turn) -> Next:
    message = await ask_model(turn)
    if not message.calls:
        state.answer = message.content
        return finish
    turn.record_calls(message)
    return run_tools


async def run_tools(state: Progress, turn: Turn) -> Next:
    return await act(state, turn, run_tools) or report


async def report(state: Progress, turn: Turn) -> Next:
    state.answer = (await ask_model(turn, tools=(), instruction=REPORT)).content
    return finish


async def compact(state: Progress, turn: Turn) -> Next:
    if await compact_history(turn, everything=True):
        state.answer = "I have summarised our conversation, and will go on from that summary."
    else:
        state.answer = "There is nothing new to summarise."
    return finish


async def finish(state: Progress, turn: Turn) -> Next:
    return answer(state, turn)


GENERATION = Graph(
    "generation",
    1,
    "One reply without tools, in JSON if given a schema",
    Progress,
    {
        generate: [finish],
        finish: [End],
    },
)
TOOL_CALL = Graph(
    "tool_call",
    1,
    "One round of tools, and a report",
    Progress,
    {
        choose_tools: [run_tools, finish],
        run_tools: [run_tools, report],
        report: [finish],
        finish: [End],
    },
)
COMPACT = Graph(
    "compact",
    1,
    "Summarises the earlier turns",
    Progress,
    {
        compact: [finish],
        finish: [End],
    },
)
