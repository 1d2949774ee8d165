"""The part of wording a request that is the same for every provider.

A dialect starts from the settings and changes only after a refusal that says what was wrong.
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
# In a call's extras: the provider's own ids for it. The engine gives each call a new id.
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
    """A name that every provider takes. A model may make up one that would fail each request."""
    if re.fullmatch(r"[a-zA-Z_][\w-]{0,63}", tool, re.ASCII):
        return tool
    readable = re.sub(r"^[^a-zA-Z]|[^\w-]", "_", tool, flags=re.ASCII)
    return f"{readable[:55]}_{digest(tool)[:8]}"


def result_text(result: Message) -> str:
    """For APIs that have no flag for a failed call. Unmarked, it is often reported as a success."""
    if result.ok or result.content.lower().startswith("error"):
        return result.content or EMPTY
    return f"Error: {result.content or 'The call failed.'}"


def withholding(tool: ToolSpec) -> str:
    """The name of the lesson that a server refuses this tool in any form."""
    return f"withheld {tool.digest}"


class Dialect(ABC):
    def __init__(self, model: str, parameters: Json) -> None:
        self._model = model
        self._parameters = dict(parameters)
        self.adaptations: set[str] = set()  # The names of the changes that refusals have asked for.
        # Copies share these two.
        self._worded: dict[object, orjson.Fragment] = {}
        self._stale: set[str] = set()  # Digests of the reasoning that was refused.

    def knowing(self, adaptations: set[str]) -> Self:
        """A copy for one request, whose new lessons count only once they have helped."""
        twin = copy.copy(self)
        twin.adaptations = set(adaptations)
        return twin

    @abstractmethod
    def body(self, request: Request) -> bytes: ...

    @abstractmethod
    def learn(self, failure: Failure, request: Request) -> str | None:
        """Change how requests are worded, and say how; None if the refusal teaches nothing."""

    @abstractmethod
    def _tool(self, name: str, description: str, schema: Json) -> Json: ...

    @abstractmethod
    def _formats(self, request: Request, schema: Json) -> list[Json]:
        """The ways to ask for a reply in this schema, best first."""

    def _adopt(self, lesson: str) -> str | None:
        """Returns the lesson if it is new."""
        if lesson in self.adaptations:
            return None
        self.adaptations.add(lesson)
        return lesson

    def _kept_parameters(self) -> Json:
        return {
            k: v for k, v in self._parameters.items() if f"{k} is left out" not in self.adaptations
        }

    def _offered(self, request: Request) -> Sequence[ToolSpec]:
        if not self.adaptations:
            return request.tools
        if _NO_CHOICE in self.adaptations and not request.may_call:
            return []
        return [spec for spec in request.tools if withholding(spec) not in self.adaptations]

    def _tools(self, request: Request, **fields: object) -> list[orjson.Fragment]:
        """The offered tools as the provider takes them, each with these further fields."""
        if len(self._worded) > _MAX_REMEMBERED:
            self._worded.clear()
        tools = []
        for spec in self._offered(request):
            simple = bool(self.adaptations) and f"simplified {spec.digest}" in self.adaptations
            if (key := (spec.digest, simple, *fields)) not in self._worded:
                schema = (schemas.plain if simple else schemas.for_tool)(spec.parameters)
                tool = self._tool(wire_name(spec.name), spec.description, schema) | fields
                self._worded[key] = orjson.Fragment(orjson.dumps(tool))
            tools.append(self._worded[key])
        return tools

    def _add_tools(self, body: Json, request: Request) -> None:
        """In the way that both of OpenAI's APIs share."""
        if tools := self._tools(request):
            body["tools"] = tools
            if not request.may_call:
                body["tool_choice"] = "none"
        else:  # OpenAI refuses these two without tools.
            body.pop("tool_choice", None)
            body.pop("parallel_tool_calls", None)

    def _format(self, request: Request) -> Json | None:
        if request.schema is None:
            return None
        formats = self._formats(request, request.schema)
        return next(
            (one for one in formats if _refusing(request, one) not in self.adaptations), None
        )

    def _may_replay(self, message: Message) -> bool:
        """Reasoning goes back only to the model that made it, and not after it was refused."""
        if message.model != self._model:
            return False
        return not self._stale or _reasoning_digest(message) not in self._stale

    def _learn_format(self, failure: Failure, request: Request) -> str | None:
        about = (
            r"response_(format|schema|mime)|output[_ ](config\.)?format|json[_ ](object|mode)"
            r"|text\.format"
        )
        alone = not self._offered(request) and failure.says("schema|grammar|structured output")
        if not (alone or failure.says(about)) or (refused := self._format(request)) is None:
            return None
        self.adaptations.add(_refusing(request, refused))
        return "this reply schema is asked for less strictly"

    def _learn_choice(self, failure: Failure, request: Request) -> str | None:
        if request.may_call or not self._offered(request):
            return None
        refused = failure.says(r"tool[_ -]choice|support tool|--jinja")
        return self._adopt(_NO_CHOICE) if refused else None

    def _learn_tools(self, failure: Failure, request: Request) -> str | None:
        """A refused schema is simplified. If that is refused too, only its own tool is lost."""
        if not failure.says(f"{_ABOUT_TOOL_SCHEMA}|{_ABOUT_ANY_SCHEMA}"):
            return None
        offered = self._offered(request)
        blamed = _blamed(failure, offered)
        suspects = blamed or (offered if failure.says(_ABOUT_ANY_SCHEMA) else [])
        if fresh := [spec for spec in suspects if self._adopt(f"simplified {spec.digest}")]:
            return f"it gets a simpler schema for {', '.join(spec.name for spec in fresh)}"
        if blamed:
            self.adaptations.update(map(withholding, blamed))
            return f"it is not offered {', '.join(spec.name for spec in blamed)}"
        return None

    def _learn_stale(self, failure: Failure, request: Request) -> str | None:
        if not failure.says(_STALE):
            return None
        if not (refused := [_reasoning_digest(m) for m in request.messages if self._may_replay(m)]):
            return None
        if len(self._stale) > _MAX_REMEMBERED:
            self._stale.clear()
        self._stale.update(refused)
        return "the earlier reasoning of this conversation is left out"

    def _learn_parameter(self, failure: Failure) -> str | None:
        """The output limit is never given up: it bounds what a reply may cost."""
        if not failure.says(_UNSUPPORTED):
            return None
        sent = self._kept_parameters()
        for word in re.findall(r"\w+", failure.text):  # Later words may only echo the request.
            if word in sent and word not in _OUTPUT_LIMITS:
                return self._adopt(f"{word} is left out")
        return None


def _refusing(request: Request, wanted: Json) -> str:
    """The name of the lesson that a server refuses this format for the request's schema."""
    return f"format {digest(request.schema, wanted)}"


def _reasoning_digest(message: Message) -> str:
    return digest(message.extras, [call.extras for call in message.calls])


def _blamed(failure: Failure, offered: Sequence[ToolSpec]) -> list[ToolSpec]:
    """Gemini counts declarations, Anthropic counts tools, and OpenAI also names the function."""
    places = re.findall(r"function_declarations\[(\d+)", failure.text)
    places = places or re.findall(r"\btools[.\[](\d+)", failure.text)
    names = re.findall(r"function '([\w-]+)'", failure.text)
    return [
        spec
        for place, spec in enumerate(offered)
        if str(place) in places or wire_name(spec.name) in names
    ]
