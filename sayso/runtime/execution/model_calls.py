"""A turn's model calls: building each request, compacting history, and retrying bad replies."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

from sayso.runtime.core import clock
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Entry
from sayso.runtime.core.values import Json, Message, join_paragraphs
from sayso.runtime.execution import instructions, request_log, text_calls
from sayso.runtime.execution.request_log import Recipe
from sayso.runtime.execution.text_calls import StreamFilter
from sayso.runtime.execution.turn import Turn
from sayso.runtime.models import compaction, projection
from sayso.runtime.models.router import Attempt, Silent
from sayso.runtime.ports.model import Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import repair_call

# This must not suggest a code block. A small model then puts its call in one, and reports success.
CALL_PROPERLY = (
    "[Your last reply wrote a tool call as text, so nothing ran. Make the call again, in exactly "
    "the format for tool calls that you were given. If it was only an example, say so after it.]"
)
NO_CALLS = "[No tool can be called now. Answer in words.]"


async def ask_model(
    turn: Turn,
    *,
    tools: Sequence[ToolSpec] | None = None,
    guidance: str = "",
    instruction: str | None = None,
    schema: Json | None = None,
    stream: bool = True,
) -> Message:
    """Call the model with the session's history and, unless `tools` is given, the agent's tools.

    `guidance` is appended to the system message, and `instruction` is sent as the last message.
    Neither enters the ledger. With `stream`, the person sees the reply as it is written.
    """
    await turn.prepare_for_model()
    if not turn.model_calls.has_tried_compaction:
        # If this fails, the oldest turns are dropped instead.
        with contextlib.suppress(ModelError):
            await compact_history(turn, everything=False)
    # Even when no call is allowed, the usual tools are sent, so that the provider's cache still
    # hits.
    specs, may_call = tools or turn.offered_tools, tools is None or bool(tools)
    system = turn.config.secrets.mask(f"{await _system_prompt(turn)}\n\n{guidance}".rstrip())
    entries, facts = list(turn.entries), turn.claim.facts
    recipe = Recipe(turn.run.id, entries, system, specs, facts, instruction, schema, may_call)
    known = {} if tools else {name: tool.spec for name, tool in turn.tools.items()}
    known |= {spec.name: spec for spec in specs}
    listener = turn.draft if stream else Silent()
    message = await _usable_reply(turn, recipe, listener, known)
    turn.draft.flush()
    return message


async def compact_history(turn: Turn, *, everything: bool) -> bool:
    """Summarise the oldest turns if the window is nearly full, or with `everything`, all of them.

    Returns False if there was nothing to summarise.
    """
    turn.model_calls.has_tried_compaction = True
    fixed = 0 if everything else await fixed_size(turn)
    for rounds in range(compaction.MAX_ROUNDS):
        window = turn.config.models.window(turn.model)
        old = compaction.entries_to_compact(
            turn.entries, turn.run.id, window, fixed, everything=everything
        )
        if not old:
            return rounds > 0
        await _summarize(turn, old)
    return True


async def fixed_size(turn: Turn) -> int:
    """Return the bytes of a request that are not history: the system message, tools and facts."""
    texts = [await _system_prompt(turn), *(fact.text for fact in turn.claim.facts)]
    return sum(len(text.encode()) for text in texts) + sum(t.size for t in turn.offered_tools)


async def _system_prompt(turn: Turn) -> str:
    if turn.model_calls.system_prompt is None:
        context, claim = turn.tool_context, turn.claim
        briefings = [tool.briefing(context) for tool in turn.tools.values()]
        now = datetime.fromtimestamp(clock.now(), UTC).astimezone(turn.config.timezone)
        own = await instructions.for_run(turn)
        turn.model_calls.system_prompt = projection.build_system_prompt(
            claim.agent, claim.session, claim.delegates, briefings, now, own
        )
    return turn.model_calls.system_prompt


async def _summarize(turn: Turn, old: list[Entry]) -> None:
    summary = await _complete(turn, Recipe(turn.run.id, old), Silent())
    if not summary.content.strip():
        raise ModelError("The model's summary was empty, so it was not kept.")
    note, through = compaction.summary_message(summary.content), compaction.last_covered_seq(old)
    turn.write_at_checkpoint(lambda work, run: work.record(run, note, "compaction", through))
    await turn.checkpoint()


async def _complete(turn: Turn, recipe: Recipe, listener: Listener) -> Message:
    """Get one reply, with retries. Each attempt's usage is counted, and stored as an event."""
    last_request: Request

    def on_attempt(attempt: Attempt) -> None:
        turn.count_usage(attempt.usage, is_context=attempt.error is None)
        if not isinstance(listener, Silent):
            attempt = replace(attempt, first_word_at=turn.draft.first_word_at)
        turn.write_at_checkpoint(partial(request_log.record, recipe=recipe, attempt=attempt))

    def build(window: int) -> Request:
        nonlocal last_request
        last_request = recipe.request(turn.config.workspaces.root, window)
        return last_request

    completion = await turn.config.models.ask(turn.model, build, listener, on_attempt)
    _warn_of_omissions(turn, last_request)
    return completion.message


def _warn_of_omissions(turn: Turn, request: Request) -> None:
    """Warn the sender, once per turn, if messages were cut or dropped to fit the model's window."""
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
    """Get a reply. Ask again if it is empty, or holds a call that is forbidden or is text."""
    stream_filter = (
        StreamFilter(listener, tools) if tools and not isinstance(listener, Silent) else None
    )
    was_empty = had_text_call = False
    while True:
        message = await _complete(turn, recipe, stream_filter or listener)
        calls = message.calls if tools and recipe.may_call else ()
        start = text_calls.find(message.content, tools) if tools else None
        if start is None and stream_filter:
            stream_filter.release()
        if calls:
            content = message.content if start is None else message.content[:start].rstrip()
            return replace(
                message, content=content, calls=tuple(repair_call(c, tools) for c in calls)
            )
        if start is not None:
            if had_text_call:
                listener.restart()
                raise ModelError(
                    "The model wrote a tool call as text, so nothing ran. Its server does not "
                    "parse tool calls: switch that on there, or choose another model."
                )
            advice = CALL_PROPERLY if recipe.may_call else NO_CALLS
            recipe = replace(recipe, instruction=join_paragraphs(recipe.instruction or "", advice))
            had_text_call = True
        elif message.calls and recipe.tools and not recipe.may_call and recipe.is_long:
            pass  # The server may have allowed the call, and the text then only introduces it.
        elif message.content.strip() or was_empty:
            return replace(message, calls=()) if message.calls else message
        else:
            was_empty = True
        if start is not None or message.calls:
            # Some servers ignore that no tool may be called, so send them no tools.
            recipe = recipe if recipe.may_call else replace(recipe, tools=())
