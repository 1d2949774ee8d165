"""Builds the request body for a model behind Anthropic's Messages API."""

import re

import anthropic
import orjson

from sayso.adapters.models import schemas
from sayso.adapters.models.anthropic.transcript import CACHE_MARK, Transcript
from sayso.adapters.models.dialect import Dialect, wire_name
from sayso.adapters.models.failures import Failure
from sayso.runtime.core.values import Json, digest
from sayso.runtime.ports.model import Request

MAX_TOKENS = 16_000  # The API has no default for this limit. Thinking counts toward it.
_MIN_BUDGET = 1024
_BUFFERED = "tool arguments are not asked to stream"
_BUDGETS = {"low": 2048, "medium": 8192, "on": 8192, "high": 32_768}


class MessagesDialect(Dialect):
    def __init__(
        self, model: str, parameters: Json, max_tokens: int | None, thinking: str | None
    ) -> None:
        super().__init__(model, {"max_tokens": max_tokens or MAX_TOKENS} | parameters)
        self._thinking_options = _thinking_options(model, thinking, max_tokens or MAX_TOKENS)

    def body(self, request: Request) -> bytes:
        return self.body_and_transcript(request)[0]

    def body_and_transcript(self, request: Request) -> tuple[bytes, Transcript]:
        system, *history = request.messages
        body: Json = {"model": self._model, "stream": True}
        body |= self._thinking_option() | self._parameters_to_send()
        # By default a call's arguments arrive only when they are complete, which can take minutes.
        eager = {} if _BUFFERED in self.adaptations else {"eager_input_streaming": True}
        if tools := self._tools(request, **eager):
            body["tools"] = tools
            # A change of `tool_choice` discards the cached messages.
            if not request.may_call and not request.is_long:
                body["tool_choice"] = {"type": "none"}
        elif called := {wire_name(call.tool) for message in history for call in message.calls}:
            # If the history has tool calls, the API requires tools even when none may be called
            # now.
            body["tools"] = [self._tool(name, "", {}) for name in sorted(called)]
            body["tool_choice"] = {"type": "none"}
        if system.content.strip():
            body["system"] = [{"type": "text", "text": system.content, "cache_control": CACHE_MARK}]
        if wanted := self._reply_format(request):
            body["output_config"] = body.get("output_config", {}) | {"format": wanted}

        transcript = Transcript((system.content, body.get("tools")), request.files)
        for message in history:
            transcript.add(message, may_replay=bool(message.calls) and self._may_replay(message))
        transcript.ensure_user_turn()
        transcript.mark_for_cache()
        body["messages"] = transcript.turns
        # Thinking with a token budget cannot be switched on in the middle of a round of tool calls.
        if "budget_tokens" in body.get("thinking", ()) and not transcript.began_with_thinking():
            del body["thinking"]
        return orjson.dumps(body), transcript

    def _tool(self, name: str, description: str, schema: Json) -> Json:
        tool: Json = {"name": name, "input_schema": {"type": "object", "properties": {}} | schema}
        return tool | {"description": description} if description else tool

    def _formats(self, request: Request, schema: Json) -> list[Json]:
        if schemas.has_open_object(schema):
            return []
        try:
            return [{"type": "json_schema", "schema": anthropic.transform_schema(schema)}]
        except (ValueError, TypeError, AttributeError):
            # The schema uses something that the API cannot express.
            return []

    def learn(self, failure: Failure, request: Request) -> str | None:
        if failure.matches("eager_input_streaming"):
            return self._adopt(_BUFFERED)
        return (
            self._learn_stale_reasoning(failure, request)
            or self._learn_tool_choice(failure, request)
            or self._learn_format(failure, request)
            or self._learn_tools(failure, request)
            or self._learn_thinking(failure)
            or self._learn_parameter(failure)
        )

    def _thinking_option(self) -> Json:
        """Return the first thinking option that the server has not refused."""
        if not self.adaptations:
            return self._thinking_options[0]
        options = self._thinking_options
        return next(
            option for option in options if f"thinking {digest(option)}" not in self.adaptations
        )

    def _learn_thinking(self, failure: Failure) -> str | None:
        about = r"thinking(\.type|\.display|:)|adaptive|between_tools|support.* (thinking|effort)"
        if not (refused := self._thinking_option()) or not failure.matches(about):
            return None
        self.adaptations.add(f"thinking {digest(refused)}")
        if option := self._thinking_option():
            return f"thinking is sent as {option['thinking']['type']}"
        return "the thinking setting has no effect"


def _thinking_options(model: str, thinking: str | None, max_tokens: int) -> list[Json]:
    """List the request fields that can express a thinking setting, in the order to try them.

    Each generation of models accepts its own fields and refuses the others. The last option is
    empty.
    """
    adaptive: Json = {"thinking": {"type": "adaptive", "display": "summarized"}}
    if thinking is None:
        # From generation 5 on, models think by default but show none of it unless asked.
        generation = re.search(r"claude-[a-z]+-(\d{1,2})\b", model)
        return [adaptive, {}] if generation and int(generation[1]) >= 5 else [{}]
    if thinking == "off":
        switches: list[Json] = [{"thinking": {"type": t}} for t in ("disabled", "between_tools")]
        return [*switches, adaptive | {"output_config": {"effort": "low"}}, {}]
    if thinking != "on":
        adaptive["output_config"] = {"effort": thinking}
    budget = min(_BUDGETS[thinking], max_tokens // 2)
    if budget < _MIN_BUDGET:
        return [adaptive, {}]
    return [adaptive, {"thinking": {"type": "enabled", "budget_tokens": budget}}, {}]
