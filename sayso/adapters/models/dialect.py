"""The part of wording a request that is the same for every provider.

A dialect starts from the settings and changes only after a refusal that says what was wrong.
"""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

import orjson

from sayso.adapters.models import schemas
from sayso.adapters.models.failures import Failure
from sayso.runtime.ports.model import Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.values import Json, Message, digest

EMPTY = "[empty]"  # Several providers refuse a message without text.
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


class Dialect(ABC):
    def __init__(self, model: str, parameters: Json) -> None:
        self._model = model
        self._parameters = dict(parameters)
        self._worded: dict[str, orjson.Fragment] = {}  # These three go by a tool's digest.
        self._simplified: set[str] = set()
        self.withheld: set[str] = set()
        self._takes_no_choice = False  # Whether the server refuses `tool_choice` none.
        self._stale: set[str] = set()  # Calls whose signed reasoning was refused.
        self._formats_refused: dict[str, int] = {}  # By the digest of a reply's schema.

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

    def _offered(self, request: Request) -> list[ToolSpec]:
        if self._takes_no_choice and not request.may_call:
            return []
        return [spec for spec in request.tools if spec.digest not in self.withheld]

    def _tools(self, request: Request) -> list[orjson.Fragment]:
        if len(self._worded) > _MAX_REMEMBERED:
            self._worded.clear()
        return [self._worded.get(s.digest) or self._word(s) for s in self._offered(request)]

    def _word(self, spec: ToolSpec) -> orjson.Fragment:
        translate = schemas.plain if spec.digest in self._simplified else schemas.for_tool
        tool = self._tool(wire_name(spec.name), spec.description, translate(spec.parameters))
        self._worded[spec.digest] = orjson.Fragment(orjson.dumps(tool))
        return self._worded[spec.digest]

    def _format(self, request: Request) -> Json | None:
        if request.schema is None:
            return None
        refused = self._formats_refused.get(digest(request.schema), 0)
        return next(iter(self._formats(request, request.schema)[refused:]), None)

    def _may_replay(self, message: Message) -> bool:
        """Reasoning goes back only beside calls, and only to the model that made it."""
        calls = message.calls
        return bool(calls) and message.model == self._model and calls[0].id not in self._stale

    def _learn_format(self, failure: Failure, request: Request) -> str | None:
        about = r"response_(format|schema|mime)|output[_ ](config\.)?format|json[_ ](object|mode)"
        alone = not self._offered(request) and failure.says("schema|grammar|structured output")
        if not (alone or failure.says(about)) or self._format(request) is None:
            return None
        if len(self._formats_refused) > _MAX_REMEMBERED:
            self._formats_refused.clear()
        key = digest(request.schema)
        self._formats_refused[key] = self._formats_refused.get(key, 0) + 1
        return "this reply schema is asked for less strictly"

    def _learn_choice(self, failure: Failure, request: Request) -> str | None:
        if request.may_call or not self._offered(request):
            return None
        if not failure.says(r"tool[_ -]choice|support tool|--jinja"):
            return None
        self._takes_no_choice = True
        return "tools that may not be called are left out"

    def _learn_tools(self, failure: Failure, request: Request) -> str | None:
        """A refused schema is simplified. If that is refused too, only its own tool is lost."""
        if not failure.says(f"{_ABOUT_TOOL_SCHEMA}|{_ABOUT_ANY_SCHEMA}"):
            return None
        offered = self._offered(request)
        blamed = _blamed(failure, offered)
        suspects = blamed or (offered if failure.says(_ABOUT_ANY_SCHEMA) else [])
        if fresh := [spec for spec in suspects if spec.digest not in self._simplified]:
            for spec in fresh:
                self._simplified.add(spec.digest)
                self._worded.pop(spec.digest, None)
            return f"it gets a simpler schema for {', '.join(spec.name for spec in fresh)}"
        if blamed:
            self.withheld.update(spec.digest for spec in blamed)
            return f"it is not offered {', '.join(spec.name for spec in blamed)}"
        return None

    def _learn_stale(self, failure: Failure, request: Request) -> str | None:
        if not failure.says(r"(invalid|corrupted).{0,12}signature|thinking.* cannot be modified"):
            return None
        if not (calls := [m.calls[0].id for m in request.messages if self._may_replay(m)]):
            return None
        if len(self._stale) > _MAX_REMEMBERED:
            self._stale.clear()
        self._stale.update(calls)
        return "the earlier reasoning of this conversation is left out"

    def _learn_parameter(self, failure: Failure) -> str | None:
        """The output limit is never given up: it bounds what a reply may cost."""
        if not failure.says(_UNSUPPORTED):
            return None
        for word in re.findall(r"\w+", failure.text):  # Later words may only echo the request.
            if word in self._parameters and word not in ("max_tokens", "max_completion_tokens"):
                del self._parameters[word]
                return f"{word} is left out"
        return None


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
