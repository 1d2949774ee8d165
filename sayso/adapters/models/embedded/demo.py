"""Gets tool calls from a very small model, by asking it one easy question at a time.

A turn takes two requests. The first chooses a tool, or none. The second writes the answer, from the
tool's result if there is one and otherwise from the conversation.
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
        self._warm_up = asyncio.create_task(self._cache_examples(), name="demo model warm-up")

    async def complete(self, request: Request, listener: Listener) -> Completion:
        if not request.may_call:
            request = replace(request, tools=())
        if request.messages[-1].role == "tool":
            return await self._model.complete(_result_request(request), listener)
        if not request.tools:
            return await self._model.complete(_plain_request(request), listener)
        choice = await self._choose_tool(request.messages[-1].content, request.tools)
        offered = {tool.name for tool in request.tools}
        if calls := [call for call in choice.message.calls if call.tool in offered]:
            return replace(choice, message=replace(choice.message, calls=(calls[0],)))
        reply = await self._model.complete(_chat_request(request), listener)
        return replace(reply, usage=choice.usage + reply.usage)

    async def serialize(self, request: Request) -> bytes:
        """Serialize the request as given, before it is simplified for the small model."""
        return await self._model.serialize(request)

    async def close(self) -> None:
        self._warm_up.cancel()
        await asyncio.wait([self._warm_up])
        await self._model.close()

    async def _choose_tool(self, question: str, tools: Sequence[ToolSpec]) -> Completion:
        try:
            return await self._model.complete(_choice_request(question, tools), _Interrupter())
        except (_Talking, NoRoomToAnswer):
            return Completion(Message("assistant"))

    async def _cache_examples(self) -> None:
        """Send the examples now, so that the server has them cached for later requests."""
        # A real request will get the same error, and report it.
        with contextlib.suppress(ModelError):
            await self._choose_tool("Hello!", list(examples.BRIEF_SPECS.values()))


class _Talking(Exception):
    """The model began to write text instead of a tool call, so it chose no tool."""


class _Interrupter:
    """A listener that aborts at the first text. The model would otherwise write up to its limit."""

    def write(self, delta: str) -> None:
        raise _Talking

    think = write

    def restart(self) -> None: ...


def _choice_request(question: str, tools: Sequence[ToolSpec]) -> Request:
    """Ask for a tool, showing only the newest message, or the model copies its last reply."""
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


def _result_request(request: Request) -> Request:
    """Ask for an answer from a tool's result.

    No tools are offered, because the model would call one again. So a turn has at most one call.
    """
    result = request.messages[-1]
    if result.ok:
        instruction, answers = examples.REPORT_SUCCESS, examples.SUCCESSES
    else:  # Show only failures, so that the model does not claim success.
        instruction, answers = examples.REPORT_FAILURE, examples.FAILURES
    tools = {tool.name for tool in request.tools}
    tools |= {call.tool for message in request.messages for call in message.calls}
    messages = [Message("system", instruction)]
    for example in answers:
        if example.tool in tools:
            messages.append(_with_result(example.request, example.result))
            messages.append(Message("assistant", example.answer))
    return Request([*messages, _with_result(_original_question(request.messages), result.content)])


def _chat_request(request: Request) -> Request:
    """Ask for a reply to the conversation.

    Calls and results are omitted, as the answers repeat them.
    """
    system, *history = request.messages
    conversation = [Message(m.role, m.content) for m in history if m.role != "tool" and m.content]
    return Request([system, *examples.SMALL_TALK, *conversation])


def _plain_request(request: Request) -> Request:
    """Send the whole conversation, as a summary needs, without tool markup to be echoed."""
    messages: list[Message] = []
    for message in request.messages:
        if message.role == "tool":
            messages.append(Message("user", f"Tool result: {message.content}"))
        elif message.content:
            messages.append(Message(message.role, message.content))
    return Request(messages, schema=request.schema)


def _original_question(messages: Sequence[Message]) -> str:
    """Return the question that led to the last tool result.

    After a late approval the question no longer precedes the call, so it is rebuilt from the call.
    """
    *_, before, asking = (message for message in messages if message.role != "tool")
    if before.role == "user":
        return before.content
    call = next(call for call in asking.calls if call.id == messages[-1].call_id)
    subject = next(iter(call.arguments.values()), "")
    return f"Please {call.tool.replace('_', ' ')} {subject}"


def _with_result(question: str, result: str) -> Message:
    return Message("user", f"{question}\nTool result: {result}")
