"""Decides which model requests a coding agent may make: inference, and nothing else."""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

import orjson
from yarl import URL

from sayso.adapters.tools.network.credentials import Credential
from sayso.adapters.tools.network.policy import Refusal
from sayso.runtime.core.json_checks import deeper_than
from sayso.runtime.core.values import Json

COUNT_TOKENS = "/v1/messages/count_tokens"  # It is free, and its answer has no usage.
PATHS = {
    "anthropic": ("/v1/messages", COUNT_TOKENS),
    "openai": ("/v1/responses", "/v1/responses/compact", "/v1/chat/completions"),
}
# The types of the tools that the agent runs itself. The provider would run any other, such as a web
# search, and so give the agent a way out of the sandbox.
_OWN_TOOLS = tuple(
    "apply_patch bash_ custom function local_shell memory_ namespace text_editor_ "
    "tool_search".split()
)
# These reach other servers or the account's stored data, or hide the usage from the answer.
_FORBIDDEN_FIELDS = (
    "background container conversation mcp_servers plugins previous_response_id prompt "
    "web_search_options"
).split()
# These would change the model or its price, so they are left out.
_PRICED_FIELDS = ("fallbacks", "models", "service_tier", "speed")
_QUOTED_FIELDS = ("input_schema", "output_schema", "parameters", "schema")
_MAX_DEPTH = 100


@dataclass(frozen=True, kw_only=True)
class ModelRoute:
    """Where a coding agent's model requests go, and with which key."""

    api: Literal["anthropic", "openai"]
    model: str  # The provider's name for the model.
    credential: Credential  # Its `url` is the API's base, which takes the place of `/v1`.
    headers: Mapping[str, str]  # The further headers from the model's settings.
    query: Mapping[str, str]
    timeout: float  # The longest silence in an answer.

    def url_for(self, method: str, asked: URL) -> URL:
        """Return the provider's address for a request. Raises `Refusal` unless it is inference."""
        if method != "POST" or asked.raw_path not in PATHS[self.api]:
            what = f"{method} {asked.raw_path[:100]}"
            raise Refusal(f"The model's key is only for inference, and not for {what}.")
        base = self.credential.url
        path = base.raw_path.rstrip("/") + asked.raw_path.removeprefix("/v1")
        beta = {"beta": "true"} if "beta" in asked.query else {}
        return base.with_path(path, encoded=True).with_query({**beta, **self.query})

    def body_for(self, path: str, body: str) -> tuple[bytes, bool]:
        """Return the body to send, and whether it is a step of the agent's work.

        Other requests ask for such things as a title, without tools or in a fixed format. Raises
        `Refusal`. The body always names the model whose price the budgets use.
        """
        request = None
        with contextlib.suppress(ValueError):
            request = orjson.loads(body)
        if not isinstance(request, dict) or deeper_than(request, _MAX_DEPTH):
            raise Refusal("A model request must be a JSON object, without compression.", 400)
        if field := next(filter(request.get, _FORBIDDEN_FIELDS), None):
            raise Refusal(f"A model request cannot have {field}.")
        has_tools = has_format = False
        for part in _objects_in(request):
            _check_part(part)
            has_tools |= bool(part.get("tools"))
            has_format |= part.get("type") == "json_schema"
        sent = {key: value for key, value in request.items() if key not in _PRICED_FIELDS}
        if path == "/v1/chat/completions" and request.get("stream"):
            sent["stream_options"] = {"include_usage": True}
        if path == "/v1/responses" or request.get("store"):
            sent["store"] = False
        return orjson.dumps(sent | {"model": self.model}), has_tools and not has_format


def _objects_in(request: Json) -> Iterator[Json]:
    """Yield the request and the objects in it, except in the parts that a provider only quotes."""
    pending: list[object] = [request]
    while pending:
        if isinstance(value := pending.pop(), list):
            pending += value
        elif isinstance(value, dict):
            yield value
            is_call = value is not request and value.get("type") == "tool_use"
            quoted = (*_QUOTED_FIELDS, "input") if is_call else _QUOTED_FIELDS
            pending += (inner for key, inner in value.items() if key not in quoted)


def _check_part(part: Json) -> None:
    """Refuse a part that would make the provider run a tool, fetch an address or read a file."""
    tools = part.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        kind = str(tool.get("type") or "custom") if isinstance(tool, dict) else "custom"
        if not kind.startswith(_OWN_TOOLS):
            raise Refusal(f"A model request cannot have the provider's tool {kind[:60]}.")
    # Such as `image_url`, `video_url` and `file_url`.
    named = (value for key, value in part.items() if key.endswith("_url"))
    addresses = (value.get("url") if isinstance(value, dict) else value for value in named)
    is_linked = any(address and not str(address).startswith("data:") for address in addresses)
    is_linked |= "://" in str(part.get("file_data"))[:20]
    is_stored = part.get("type") == "item_reference" or part.get("file_id")
    if is_linked or is_stored or part.get("type") == "url":
        raise Refusal("A model request cannot name an address, or a file at the provider.")
