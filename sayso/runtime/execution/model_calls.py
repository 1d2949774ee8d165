"""A turn's calls to its model: building each request, compacting history, and mending replies."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial

from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Entry
from sayso.runtime.core.values import Json, Message, joined
from sayso.runtime.execution import request_log, text_calls
from sayso.runtime.execution.request_log import Recipe
from sayso.runtime.execution.text_calls import Gate
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models import compaction, system_prompt
from sayso.runtime.models.router import Attempt, Silent
from sayso.runtime.ports.model import Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import repaired

CALL_PROPERLY = (
    "[Your last reply wrote a tool call as text, so nothing ran. "
    "Make a real tool call, or answer in words. If it was an example, put it in a code block "
    "and add a sentence after it.]"
)
NO_CALLS = "[No tool can be called now. Answer in words.]"


async def ask_model(
    turn: Turn,
    *,
    tools: Sequence[ToolSpec] | None = None,
    guidance: str = "",
    instruction: str | None = None,
    schema: Json | None = None,
    aloud: bool = True,
) -> Message:
    """Ask the model with the session's history, and the agent's tools unless others are given.

    `guidance` joins the system message, and `instruction` comes last; neither is stored.
    The reply streams to the user if `aloud`.
    """
    await turn.prepare_for_model()
    if not turn.model_calls.has_tried_compaction:
        with contextlib.suppress(ModelError):  # Then the oldest turns are left out instead.
            await compact_history(turn, everything=False)
    # Where no call is wanted, the usual tools are still sent, so that the cached prefix holds.
    specs, may_call = tools or turn.offered, tools is None or bool(tools)
    system = turn.config.secrets.mask(f"{_system_prompt(turn)}\n\n{guidance}".rstrip())
    entries, facts = list(turn.entries), turn.claim.facts
    recipe = Recipe(turn.run.id, entries, system, specs, facts, instruction, schema, may_call)
    known = {} if tools else {name: tool.spec for name, tool in turn.tools.items()}
    known |= {spec.name: spec for spec in specs}
    listener = turn.draft if aloud else Silent()
    message = await _usable_reply(turn, recipe, listener, known)
    turn.draft.flush()
    return message


async def compact_history(turn: Turn, *, everything: bool) -> bool:
    """Summarise all earlier turns, or those that crowd the window. False if there were none."""
    turn.model_calls.has_tried_compaction = True
    for rounds in range(compaction.MAX_ROUNDS):
        window = turn.config.models.window(turn.model)
        old = compaction.due(turn.entries, turn.run.id, window, everything=everything)
        if not old:
            return rounds > 0
        await _summarize(turn, old)
    return True


def _system_prompt(turn: Turn) -> str:
    if turn.model_calls.system_prompt is None:
        context, claim = turn.tool_context, turn.claim
        briefings = [tool.briefing(context) for tool in turn.tools.values()]
        turn.model_calls.system_prompt = system_prompt.system(
            claim.agent, claim.session, claim.colleagues, briefings
        )
    return turn.model_calls.system_prompt


async def _summarize(turn: Turn, old: list[Entry]) -> None:
    summary = await _complete(turn, Recipe(turn.run.id, old), Silent())
    if not summary.content.strip():
        raise ModelError("The model's summary was empty, so it was not kept.")
    note, through = compaction.note(summary.content), compaction.reach(old)
    turn.write_at_checkpoint(lambda work, run: work.record(run, note, "compaction", through))
    await turn.checkpoint()


async def _complete(turn: Turn, recipe: Recipe, listener: Listener) -> Message:
    """One answered request. Each attempt at it is counted, and stored as an event."""

    def note(attempt: Attempt) -> None:
        turn.count_usage(attempt.usage, is_context=attempt.error is None)
        if not isinstance(listener, Silent):
            attempt = replace(attempt, first_word_at=turn.draft.first_word_at)
        turn.write_at_checkpoint(partial(request_log.record, recipe=recipe, attempt=attempt))

    def build(window: int) -> Request:
        requests[:] = [recipe.request(turn.config.workspaces.root, window)]
        return requests[0]

    requests: list[Request] = []
    completion = await turn.config.models.ask(turn.model, build, listener, note)
    _warn_of_omissions(turn, requests[0])
    return completion.message


def _warn_of_omissions(turn: Turn, request: Request) -> None:
    """Tell the sender, once a turn, about people's words that the model was not shown."""
    given = turn.model_calls.warnings_given
    if request.characters_left_out and "characters" not in given:
        given.add("characters")
        turn.warn(
            Text(
                "Your message is too long for the model, so {count} characters in its middle were "
                "left out. Send it in parts, or as a file.",
                count=f"{request.characters_left_out:,}",
            )
        )
    if request.messages_left_out and "messages" not in given:
        given.add("messages")
        turn.warn(
            Text(
                "This conversation no longer fits the model, so it was not shown the oldest "
                "{count} of its messages.",
                count=f"{request.messages_left_out:,}",
            )
        )


async def _usable_reply(
    turn: Turn, recipe: Recipe, listener: Listener, tools: Mapping[str, ToolSpec]
) -> Message:
    """An empty reply, and a call that was written as text, are each asked for once more."""
    gate = Gate(listener, tools) if tools and not isinstance(listener, Silent) else None
    was_empty = was_written = False
    while True:
        message = await _complete(turn, recipe, gate or listener)
        calls = message.calls if tools and recipe.may_call else ()
        start = text_calls.find(message.content, tools) if tools else None
        if start is None and gate:
            gate.release()
        if calls:
            words = message.content if start is None else message.content[:start].rstrip()
            return replace(message, content=words, calls=tuple(repaired(c, tools) for c in calls))
        if start is not None:
            if was_written:
                listener.restart()
                raise ModelError(
                    "The model wrote a tool call as text, so nothing ran. Its server does not "
                    "parse tool calls: switch that on there, or choose another model."
                )
            advice = CALL_PROPERLY if recipe.may_call else NO_CALLS
            recipe = replace(recipe, instruction=joined(recipe.instruction or "", advice))
            was_written = True
        elif message.content.strip() or was_empty:
            return replace(message, calls=()) if message.calls else message
        else:
            was_empty = True
        if start is not None or message.calls:
            # Some servers ignore that no tool may be called, so they are shown none.
            recipe = recipe if recipe.may_call else replace(recipe, tools=())
