"""Builds the request body for OpenAI's Responses API.

Nothing is stored at the provider. Each request carries the whole history, including the model's
earlier reasoning in the encrypted form in which it arrived.
"""

from collections.abc import Iterator
from pathlib import Path

import orjson

from sayso.adapters.models import schemas
from sayso.adapters.models.dialect import EMPTY, PROVIDER_IDS, Dialect, result_text, wire_name
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.openai.responses_assembler import BETWEEN_MESSAGES, EXTRAS
from sayso.adapters.models.vision import encode_pictures
from sayso.runtime.core.values import Json, Message, ToolCall
from sayso.runtime.ports.model import Request

_LOW_EFFORT = "it cannot stop reasoning, and reasons with low effort"
_NO_EFFORT = "the reasoning effort is left out"
_NO_SUMMARY = "no summary of its reasoning is asked for"
_NOT_ENCRYPTED = "encrypted reasoning is not asked for"


class ResponsesDialect(Dialect):
    def __init__(self, model: str, parameters: Json) -> None:
        super().__init__(model, _translate_parameters(parameters))

    def body(self, request: Request) -> bytes:
        system, *history = request.messages
        body: Json = {"model": self._model, "stream": True, "store": False}
        if _NOT_ENCRYPTED not in self.adaptations:
            body["include"] = ["reasoning.encrypted_content"]
        body |= self._parameters_to_send()
        if reasoning := self._reasoning(body.pop("reasoning", {})):
            body["reasoning"] = reasoning
        self._add_tools(body, request)
        if wanted := self._reply_format(request):
            body["text"] = body.get("text", {}) | {"format": wanted}
        # The system prompt is a message rather than `instructions`, because JSON mode looks for the
        # word "json" in the input.
        opening = {"role": system.role, "content": system.content or EMPTY}
        body["input"] = [opening, *self._items(history, request.files)]
        return orjson.dumps(body)

    def _reasoning(self, wanted: Json) -> Json:
        reasoning = dict(wanted)
        if _LOW_EFFORT in self.adaptations:
            reasoning["effort"] = "low"
        if _NO_EFFORT in self.adaptations:
            reasoning.pop("effort", None)
        if _NO_SUMMARY in self.adaptations:
            reasoning.pop("summary", None)
        return reasoning

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        tool = {"type": "function", "name": name, "description": description}
        # In this API a tool is strict by default, which would make every optional argument
        # required.
        return tool | {"parameters": {"properties": {}} | schema, "strict": False}

    def _formats(self, request: Request, schema: Json) -> list[Json]:
        if request.tools and request.may_call:
            return []
        formats: list[Json] = [
            {"type": "json_schema", "name": "reply", "schema": schema, "strict": strict}
            for strict in ([True, False] if schemas.is_strict(schema) else [False])
        ]
        return [*formats, {"type": "json_object"}] if schema.get("type") == "object" else formats

    def _items(self, history: list[Message], files: Path) -> Iterator[Json]:
        call_ids: dict[str, str] = {}  # Maps Sayso's call ids to the provider's.
        sent: set[str] = set()  # The provider's ids sent so far. None of them may appear twice.
        for message in history:
            if message.role == "assistant":
                layout = self._layout(message, sent)
                yield from (
                    _original_items(message, layout, call_ids) if layout else _plain_items(message)
                )
            elif message.call_id:
                call_id = call_ids.get(message.call_id, message.call_id)
                output = _content(result_text(message), message, files)
                yield {"type": "function_call_output", "call_id": call_id, "output": output}
            else:
                content = _content(message.content or EMPTY, message, files)
                yield {"role": message.role, "content": content}

    def _layout(self, message: Message, sent: set[str]) -> list[Json] | None:
        """Return the reply's original items if they can be resent, and add their ids to `sent`."""
        layout = message.extras.get(EXTRAS) if self._may_replay(message) else None
        # A reasoning item must be followed by another item.
        if not layout or layout[-1]["type"] == "reasoning":
            return None
        kinds = [item["type"] for item in layout]
        if kinds.count("function_call") != len(message.calls):
            return None
        if ("message" in kinds) != bool(message.content):
            return None
        ids = [item.get("id") for item in layout]
        ids += [id_ for call in message.calls for id_ in call.extras.get(PROVIDER_IDS, {}).values()]
        ids = [id_ for id_ in ids if id_]
        if len(set(ids) - sent) < len(ids):
            return None
        sent.update(ids)
        return list(layout)

    def learn(self, failure: Failure, request: Request) -> str | None:
        return (
            self._learn_reasoning(failure)
            or self._learn_stale_reasoning(failure, request)
            or self._learn_tool_choice(failure, request)
            or self._learn_format(failure, request)
            or self._learn_tools(failure, request)
            or self._learn_parameter(failure)
        )

    def _learn_reasoning(self, failure: Failure) -> str | None:
        sent = self._reasoning(self._parameters["reasoning"])
        if failure.matches(r"encrypted.content is not supported|^include\b|'include'"):
            return self._adopt(_NOT_ENCRYPTED)
        if failure.matches(r"reasoning[. ]summar") and "summary" in sent:
            return self._adopt(_NO_SUMMARY)
        if not failure.matches(r"reasoning[._]effort|not support thinking"):
            return None
        if sent.get("effort") in ("none", "minimal"):
            return self._adopt(_LOW_EFFORT)
        # A model that does not reason blames the effort, even if only a summary was asked for.
        return self._adopt(_NO_EFFORT if "effort" in sent else _NO_SUMMARY)


def _translate_parameters(parameters: Json) -> Json:
    """Translate parameters that are given under their chat-completions names."""
    translated = dict(parameters)
    translated.pop("stream_options", None)
    for name in ("max_tokens", "max_completion_tokens"):
        if name in translated:
            translated["max_output_tokens"] = translated.pop(name)
    if "verbosity" in translated:
        translated["text"] = {"verbosity": translated.pop("verbosity")} | translated.get("text", {})
    reasoning = {"summary": "auto"}
    if "reasoning_effort" in translated:
        reasoning["effort"] = translated.pop("reasoning_effort")
    return translated | {"reasoning": reasoning | translated.get("reasoning", {})}


def _content(text: str, message: Message, files: Path) -> str | list[Json]:
    pictures = [
        {"type": "input_image", "image_url": f"data:{kind};base64,{data}", "detail": "auto"}
        for kind, data in encode_pictures(message, files)
    ]
    return [{"type": "input_text", "text": text}, *pictures] if pictures else text


def _call(call: ToolCall, call_id: str) -> Json:
    arguments = orjson.dumps(call.arguments).decode()
    name = wire_name(call.tool)
    return {"type": "function_call", "call_id": call_id, "name": name, "arguments": arguments}


def _plain_items(message: Message) -> Iterator[Json]:
    """Convert a reply without its reasoning.

    Item ids are omitted, since they require the reasoning.
    """
    if message.content or not message.calls:
        yield {"role": "assistant", "content": message.content or EMPTY}
    for call in message.calls:
        yield _call(call, call.id)


def _original_items(
    message: Message, layout: list[Json], call_ids: dict[str, str]
) -> Iterator[Json]:
    calls, rest = iter(message.calls), message.content
    last = next((item for item in reversed(layout) if item["type"] == "message"), None)
    for item in layout:
        if item["type"] == "function_call":
            ids = (call := next(calls)).extras.get(PROVIDER_IDS, {})
            call_ids[call.id] = ids.get("call") or call.id
            yield _call(call, call_ids[call.id]) | ({"id": ids["item"]} if ids.get("item") else {})
        elif item["type"] == "message":
            length = len(rest) if item is last else item["length"]
            text, rest = rest[:length], rest[length:].removeprefix(BETWEEN_MESSAGES)
            content = [{"type": "output_text", "text": text or EMPTY, "annotations": []}]
            labels = {name: value for name, value in item.items() if name != "length"}
            yield labels | {"role": "assistant", "status": "completed", "content": content}
        else:
            yield item
