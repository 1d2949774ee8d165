"""The base class of dialects, which build the request body for one provider's API.

A dialect starts from the settings. When a server refuses a request and says what was wrong, the
dialect adopts an adaptation: a named change to how later requests are built. Adaptations are
stored, so their names must stay as they are.
"""

import copy
import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Self

import orjson

from sayso.adapters.models import schemas
from sayso.adapters.models.failures import Failure
from sayso.runtime.core.values import Json, Message, digest
from sayso.runtime.ports.model import Request
from sayso.runtime.ports.tool import ToolSpec

EMPTY = "[empty]"  # Several providers refuse a message without text.
# The key in a call's extras for the provider's own ids. Sayso gives each call a new id.
PROVIDER_IDS = "provider_ids"
_NO_CHOICE = "tools that may not be called are left out"
_OUTPUT_LIMITS = ("max_tokens", "max_completion_tokens", "max_output_tokens")
_STALE = (
    r"(invalid|corrupted).{0,12}signature|signature.{0,12}(not valid|invalid)"
    r"|thinking.* cannot be modified|encrypted.content|item with id|duplicate item"
    r"|without its required|input\[\d+\]\.id"
)
_MAX_REMEMBERED = 10_000
_UNSUPPORTED = (
    r"unsupported|not support|unknown|unrecogni[sz]ed|not (permitted|allowed)|deprecated"
    r"|only \S+ is allowed|restricted to"
)
_ABOUT_TOOL_SCHEMA = r"schema|function_declarations|tools\W+\d+\W+function\W+parameters"
_ABOUT_ANY_SCHEMA = r"schema conversion|parse grammar|tools\.function\.parameters"


@functools.lru_cache(maxsize=4096)
def wire_name(tool: str) -> str:
    """Return a tool name that every provider accepts.

    A model may invent an invalid name, which would make every later request fail.
    """
    if re.fullmatch(r"[a-zA-Z_][\w-]{0,63}", tool, re.ASCII):
        return tool
    readable = re.sub(r"^[^a-zA-Z]|[^\w-]", "_", tool, flags=re.ASCII)
    return f"{readable[:55]}_{digest(tool)[:8]}"


def result_text(result: Message) -> str:
    """Mark a failed call's result as an error, for APIs that have no flag for that.

    Without the mark, models often report the call as a success.
    """
    if result.ok or result.content.lower().startswith("error"):
        return result.content or EMPTY
    return f"Error: {result.content or 'The call failed.'}"


def withheld_tool_key(tool: ToolSpec) -> str:
    """Return the name of the adaptation that leaves out a tool which the server always refuses."""
    return f"withheld {tool.digest}"


class Dialect(ABC):
    def __init__(self, model: str, parameters: Json) -> None:
        self._model = model
        self._parameters = dict(parameters)
        self.adaptations: set[str] = set()  # The names of the adaptations in use.
        # Copies made by `with_adaptations` share the next two attributes.
        self._serialized_tools: dict[object, orjson.Fragment] = {}
        self._refused_reasoning: set[str] = (
            set()
        )  # Digests of the reasoning that the server has refused.

    def with_adaptations(self, adaptations: set[str]) -> Self:
        """Return a copy for one request, so that new adaptations are kept only if they help."""
        duplicate = copy.copy(self)
        duplicate.adaptations = set(adaptations)
        return duplicate

    @abstractmethod
    def body(self, request: Request) -> bytes: ...

    @abstractmethod
    def learn(self, failure: Failure, request: Request) -> str | None:
        """Adapt to a refusal. Return a description of the change, or None if none would help."""

    @abstractmethod
    def _tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def _formats(self, request: Request, schema: Json) -> list[Json]:
        """List the ways to ask for a reply in this schema, best first."""

    def _adopt(self, adaptation: str) -> str | None:
        """Add an adaptation. Return its name if it is new, and None otherwise."""
        if adaptation in self.adaptations:
            return None
        self.adaptations.add(adaptation)
        return adaptation

    def _parameters_to_send(self) -> Json:
        return {
            k: v for k, v in self._parameters.items() if f"{k} is left out" not in self.adaptations
        }

    def _offered_tools(self, request: Request) -> Sequence[ToolSpec]:
        if not self.adaptations:
            return request.tools
        if _NO_CHOICE in self.adaptations and not request.may_call:
            return []
        return [spec for spec in request.tools if withheld_tool_key(spec) not in self.adaptations]

    def _tools(self, request: Request, **fields: object) -> list[orjson.Fragment]:
        """Return the offered tools in the provider's format, with `fields` added to each."""
        if len(self._serialized_tools) > _MAX_REMEMBERED:
            self._serialized_tools.clear()
        tools = []
        for spec in self._offered_tools(request):
            simple = bool(self.adaptations) and f"simplified {spec.digest}" in self.adaptations
            if (key := (spec.digest, simple, *fields)) not in self._serialized_tools:
                schema = (schemas.simplify if simple else schemas.for_tool)(spec.parameters)
                tool = self._tool(wire_name(spec.name), spec.description, schema) | fields
                self._serialized_tools[key] = orjson.Fragment(orjson.dumps(tool))
            tools.append(self._serialized_tools[key])
        return tools

    def _add_tools(self, body: Json, request: Request) -> None:
        """Add the tools to a request body for either of OpenAI's APIs."""
        if tools := self._tools(request):
            body["tools"] = tools
            if not request.may_call:
                body["tool_choice"] = "none"
        else:  # OpenAI refuses these two fields in a request without tools.
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)

    def _reply_format(self, request: Request) -> Json | None:
        if request.schema is None:
            return None
        formats = self._formats(request, request.schema)
        return next(
            (
                option
                for option in formats
                if _refused_format_key(request, option) not in self.adaptations
            ),
            None,
        )

    def _may_replay(self, message: Message) -> bool:
        """Whether to send reasoning back: only to its own model, and not once it was refused."""
        if message.model != self._model:
            return False
        return (
            not self._refused_reasoning or _reasoning_digest(message) not in self._refused_reasoning
        )

    def _learn_format(self, failure: Failure, request: Request) -> str | None:
        about = (
            r"response_(format|schema|mime)|output[_ ](config\.)?format|json[_ ](object|mode)"
            r"|text\.format"
        )
        alone = not self._offered_tools(request) and failure.matches(
            "schema|grammar|structured output"
        )
        if (
            not (alone or failure.matches(about))
            or (refused := self._reply_format(request)) is None
        ):
            return None
        self.adaptations.add(_refused_format_key(request, refused))
        return "this reply schema is asked for less strictly"

    def _learn_tool_choice(self, failure: Failure, request: Request) -> str | None:
        if request.may_call or not self._offered_tools(request):
            return None
        refused = failure.matches(r"tool[_ -]choice|support tool|--jinja")
        return self._adopt(_NO_CHOICE) if refused else None

    def _learn_tools(self, failure: Failure, request: Request) -> str | None:
        """Simplify a refused tool schema. If that is refused too, leave out only that tool."""
        if not failure.matches(f"{_ABOUT_TOOL_SCHEMA}|{_ABOUT_ANY_SCHEMA}"):
            return None
        offered = self._offered_tools(request)
        blamed = _blamed_tools(failure, offered)
        suspects = blamed or (offered if failure.matches(_ABOUT_ANY_SCHEMA) else [])
        if fresh := [spec for spec in suspects if self._adopt(f"simplified {spec.digest}")]:
            return f"it gets a simpler schema for {', '.join(spec.name for spec in fresh)}"
        if blamed:
            self.adaptations.update(map(withheld_tool_key, blamed))
            return f"it is not offered {', '.join(spec.name for spec in blamed)}"
        return None

    def _learn_stale_reasoning(self, failure: Failure, request: Request) -> str | None:
        if not failure.matches(_STALE):
            return None
        if not (refused := [_reasoning_digest(m) for m in request.messages if self._may_replay(m)]):
            return None
        if len(self._refused_reasoning) > _MAX_REMEMBERED:
            self._refused_reasoning.clear()
        self._refused_reasoning.update(refused)
        return "the earlier reasoning of this conversation is left out"

    def _learn_parameter(self, failure: Failure) -> str | None:
        """Drop a parameter that the server refuses. The output limit stays, to cap the cost."""
        if not failure.matches(_UNSUPPORTED):
            return None
        sent = self._parameters_to_send()
        # Take the first match, since later words may only echo the request.
        for word in re.findall(r"\w+", failure.text):
            if word in sent and word not in _OUTPUT_LIMITS:
                return self._adopt(f"{word} is left out")
        return None


def _refused_format_key(request: Request, wanted: Json) -> str:
    """Return the name of the adaptation that avoids this format for the request's schema."""
    return f"format {digest(request.schema, wanted)}"


def _reasoning_digest(message: Message) -> str:
    return digest(message.extras, [call.extras for call in message.calls])


def _blamed_tools(failure: Failure, offered: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Find the tools that an error names: by position (Gemini, Anthropic) or by name (OpenAI)."""
    positions = re.findall(r"function_declarations\[(\d+)", failure.text)
    positions = positions or re.findall(r"\btools[.\[](\d+)", failure.text)
    names = re.findall(r"function '([\w-]+)'", failure.text)
    return [
        spec
        for position, spec in enumerate(offered)
        if str(position) in positions or wire_name(spec.name) in names
    ]
