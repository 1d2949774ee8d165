"""Get a reply that the engine can use, from a model that makes mistakes."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace

from sayso.runtime.core.values import Message, joined
from sayso.runtime.execution import text_calls
from sayso.runtime.execution.request_log import Recipe
from sayso.runtime.execution.text_calls import Gate
from sayso.runtime.models.router import Silent
from sayso.runtime.ports.model import Listener, ModelError
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.tools.repair import repaired

Complete = Callable[[Recipe, Listener], Awaitable[Message]]
CALL_PROPERLY = (
    "[Your last reply wrote a tool call as text, so nothing ran. "
    "Make a real tool call, or answer in words. If it was an example, put it in a code block "
    "and add a sentence after it.]"
)
NO_CALLS = "[No tool can be called now. Answer in words.]"


async def usable(
    complete: Complete, recipe: Recipe, listener: Listener, tools: Mapping[str, ToolSpec]
) -> Message:
    """An empty reply, and a call that was written as text, are each asked for once more."""
    gate = Gate(listener, tools) if tools and not isinstance(listener, Silent) else None
    was_empty = was_written = False
    while True:
        message = await complete(recipe, gate or listener)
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
