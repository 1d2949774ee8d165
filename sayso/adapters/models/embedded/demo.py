"""Gets tool calls out of a very small model, by asking it one easy question at a time.

A turn takes two requests. The first chooses a tool, or none. The second answers: from the tool's
result if there is one, and otherwise from the conversation.
"""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from sayso.adapters.models.embedded import examples
from sayso.adapters.models.reply import NoRoomToAnswer
from sayso.runtime.core.values import Message, ToolCall
from sayso.runtime.ports.model import Completion, Listener, Model, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec

TEMPLATE = Path(__file__).with_name("demo.jinja")
PARAMETERS = {
    "temperature": 0,
    "max_tokens": 256,
    "tool_choice": "required",  # Without tools in the request, it has no effect.
    "parallel_tool_calls": False,
}


class DemoModel:
    def __init__(self, model: Model) -> None:
        self.name = model.name
        self.context_tokens = model.context_tokens
        self._model = model
        self._warm_up = asyncio.create_task(self._read_ahead(), name="demo model warm-up")

    async def complete(self, request: Request, listener: Listener) -> Completion:
        if not request.may_call:
            request = replace(request, tools=())
        if request.messages[-1].role == "tool":
            return await self._model.complete(_report(request), listener)
        if not request.tools:
            return await self._model.complete(_in_plain_words(request), listener)
        choice = await self._choice(request.messages[-1].content, request.tools)
        offered = {tool.name for tool in request.tools}
        if calls := [call for call in choice.message.calls if call.tool in offered]:
            return replace(choice, message=replace(choice.message, calls=(calls[0],)))
        reply = await self._model.complete(_talk(request), listener)
        return replace(reply, usage=choice.usage + reply.usage)

    async def serialize(self, request: Request) -> bytes:
        """Before it is cut down to what so small a model can follow."""
        return await self._model.serialize(request)

    async def close(self) -> None:
        self._warm_up.cancel()
        await asyncio.wait([self._warm_up])
        await self._model.close()

    async def _choice(self, question: str, tools: Sequence[ToolSpec]) -> Completion:
        try:
            return await self._model.complete(_choose(question, tools), _Interrupter())
        except (_Talking, NoRoomToAnswer):
            return Completion(Message("assistant"))

    async def _read_ahead(self) -> None:
        """Have the server read the examples now; it keeps them for every later request."""
        with contextlib.suppress(ModelError):  # A real request meets it again, and reports it.
            await self._choice("Hello!", list(examples.BRIEF_SPECS.values()))


class _Talking(Exception):
    """The model began to talk instead of calling, and so chose no tool."""


class _Interrupter:
    """Ends a choice at its first word. Since a call is required, it would ramble to the limit."""

    def write(self, delta: str) -> None:
        raise _Talking

    think = write

    def restart(self) -> None: ...


def _choose(question: str, tools: Sequence[ToolSpec]) -> Request:
    """Only the newest message is shown: given the history, the model copies its last reply."""
    offered = {tool.name: tool for tool in tools}
    known = [spec for name, spec in examples.BRIEF_SPECS.items() if name in offered]
    others = [spec for name, spec in offered.items() if name not in examples.BRIEF_SPECS]
    specs = [examples.CHAT, *known, *others]
    messages = [Message("system", examples.CHOOSE)]
    for number, example in enumerate(examples.CHOICES):
        if example.tool in offered or example.tool == examples.CHAT.name:
            call = ToolCall(f"example{number}", example.tool, example.arguments)
            messages += [Message("user", example.request), Message("assistant", calls=(call,))]
    return Request([*messages, Message("user", question)], specs)


def _report(request: Request) -> Request:
    """No tools are offered, or the model would call one again. So a turn has one call at most."""
    result = request.messages[-1]
    if result.ok:
        instruction, answers = examples.REPORT_SUCCESS, examples.SUCCESSES
    else:  # With no success to imitate, it does not claim one.
        instruction, answers = examples.REPORT_FAILURE, examples.FAILURES
    tools = {tool.name for tool in request.tools}
    tools |= {call.tool for message in request.messages for call in message.calls}
    messages = [Message("system", instruction)]
    for example in answers:
        if example.tool in tools:
            messages.append(_with_result(example.request, example.result))
            messages.append(Message("assistant", example.answer))
    return Request([*messages, _with_result(_what_was_asked(request.messages), result.content)])


def _talk(request: Request) -> Request:
    """The conversation without its calls and results, which the model's own answers repeat."""
    system, *history = request.messages
    spoken = [Message(m.role, m.content) for m in history if m.role != "tool" and m.content]
    return Request([system, *examples.SMALL_TALK, *spoken])


def _in_plain_words(request: Request) -> Request:
    """The whole conversation, as a summary needs it, but not the markup, which would be echoed."""
    messages: list[Message] = []
    for message in request.messages:
        if message.role == "tool":
            messages.append(Message("user", f"Tool result: {message.content}"))
        elif message.content:
            messages.append(Message(message.role, message.content))
    return Request(messages, schema=request.schema)


def _what_was_asked(messages: Sequence[Message]) -> str:
    """The request behind the last result. After a late approval, only the call still tells it."""
    *_, before, asking = (message for message in messages if message.role != "tool")
    if before.role == "user":
        return before.content
    call = next(call for call in asking.calls if call.id == messages[-1].call_id)
    subject = next(iter(call.arguments.values()), "")
    return f"Please {call.tool.replace('_', ' ')} {subject}"


def _with_result(question: str, result: str) -> Message:
    return Message("user", f"{question}\nTool result: {result}")
