"""The `http_request` tool, which calls an API with the credential for its address."""

import contextlib
import json
import re
from functools import partial
from typing import TYPE_CHECKING, Literal
from urllib.parse import unquote

import orjson
from pydantic import Field, field_validator
from yarl import URL

from sayso.adapters.tools.network.access import NetworkSettings, record_use
from sayso.adapters.tools.network.credentials import Credential, best_for
from sayso.adapters.tools.network.policy import (
    HOP_HEADERS,
    NOT_WITH_A_CREDENTIAL,
    NOT_WITH_A_MASK,
    Headers,
    Refusal,
    Request,
    Unanswered,
)
from sayso.adapters.tools.web.addresses import canonical, url_patterns
from sayso.runtime.core.i18n import Text
from sayso.runtime.core.records import Agent
from sayso.runtime.ports.tool import CallInfo, OutcomeUnknown, ToolContext, ToolError
from sayso.runtime.tools.typed import Arguments, TypedTool

if TYPE_CHECKING:
    import aiohttp

MAX_BODY_CHARACTERS, MAX_HEADERS = 2**20, 50
_SET_BY_SAYSO = {"host", "content-length", "expect", *NOT_WITH_A_MASK, *HOP_HEADERS}
_SHOWN_HEADERS = ("Location", "Link", "Retry-After", "ETag", "WWW-Authenticate")


class RequestArguments(Arguments):
    method: Literal["GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"] = "GET"
    url: str
    body: str | None = Field(None, max_length=MAX_BODY_CHARACTERS)
    headers: dict[str, str] | None = Field(None, max_length=MAX_HEADERS)

    @field_validator("body", mode="before")
    @classmethod
    def _as_json(cls, value: object) -> object:
        """Models often give a JSON body as an object."""
        is_json = isinstance(value, dict | list)
        return json.dumps(value, ensure_ascii=False, separators=(",", ":")) if is_json else value

    @field_validator("headers", mode="before")
    @classmethod
    def _numbers_as_text(cls, value: object) -> object:
        if not isinstance(value, dict):
            return value
        return {name: str(item) if type(item) is int else item for name, item in value.items()}


class HttpRequest(TypedTool[RequestArguments]):
    other_arguments = ("credentials",)

    def __init__(self, network: NetworkSettings, *, max_bytes: int, timeout: float) -> None:
        about = "Call an API at the address of one of your credentials, which is added for you."
        super().__init__("http_request", about, RequestArguments)
        self._network, self._max_bytes, self.timeout = network, max_bytes, timeout
        self.tenants = frozenset(t for each in network.credentials.all for t in each.tenants)

    def is_offered_to(self, agent: Agent) -> bool:
        credentials = self._network.credentials.all
        return any(each.is_for(agent.tenant, agent.id, agent.name) for each in credentials)

    def briefing(self, context: ToolContext) -> str:
        return self._network.credentials.briefing(context)

    def patterns(self, argument: str, pattern: str) -> list[str]:
        if argument == "credentials":
            return self._network.credentials.patterns(pattern)
        if argument == "url":
            return url_patterns(pattern)
        return [pattern.upper() if argument == "method" else pattern]

    def inspect(self, arguments: RequestArguments, context: ToolContext) -> CallInfo:
        request, credential = self._prepare(arguments, context)
        given = arguments.model_dump(exclude_none=True) | {"credentials": credential.name}
        summary = Text(
            "Send {method} to {url} with the credential {name}.",
            method=request.method,
            url=str(request.url.with_query(None))[:300],
            name=credential.name,
        )
        # A rule that asks or denies must also match a path that is spelled with needless escapes.
        spellings = {arguments.url, re.sub("(?<!:)/{2,}", "/", unquote(str(request.url)))}
        inner = tuple(given | {"url": url} for url in sorted(spellings - {str(request.url)}))
        return CallInfo(given | {"url": str(request.url)}, inner=inner, summary=summary)

    async def call(self, arguments: RequestArguments, context: ToolContext) -> str:
        from sayso.adapters.tools.network.upstream import Upstream
        from sayso.adapters.tools.web.fetch import read_body

        request, credential = self._prepare(arguments, context)
        policy = self._network.policy(context, [credential])
        upstream = Upstream(policy, partial(record_use, context))
        body = None if arguments.body is None else arguments.body.encode(errors="replace")
        try:
            async with upstream.send(request, policy.permit(request), body) as response:
                data = await read_body(response, self._max_bytes, " ([web] max_megabytes)")
        except Refusal as refusal:
            may_have_acted = isinstance(refusal, Unanswered) and request.method != "GET"
            raise (OutcomeUnknown if may_have_acted else ToolError)(str(refusal)) from None
        finally:
            await upstream.close()
        if response.status >= 400:
            raise ToolError(_describe(response, data))
        return _describe(response, data)

    def _prepare(
        self, arguments: RequestArguments, context: ToolContext
    ) -> tuple[Request, Credential]:
        if (url := canonical(arguments.url)) is None:
            raise ToolError("Give a whole http or https address, with no user name or password.")
        usable = self._network.credentials.usable(context)
        if (credential := best_for(usable, arguments.method, url)) is None:
            raise ToolError(_why_no_credential(usable, url))
        return Request(arguments.method, url, _headers(arguments, credential)), credential


def _why_no_credential(usable: list[Credential], url: URL) -> str:
    for each in usable:
        if each.covers(url):
            return f"The credential {each.name} is only for {', '.join(each.methods or ())}."
    addresses = ", ".join(str(each.url) for each in usable) or "none"
    return f"No credential of yours covers that address. Their addresses are: {addresses}."


def _headers(arguments: RequestArguments, credential: Credential) -> Headers:
    """Check the model's headers. One that the card shows must not be dropped in silence."""
    given = {name.strip().lower(): v.strip() for name, v in (arguments.headers or {}).items()}
    for name, value in given.items():
        if not (re.fullmatch(r"[a-z0-9-]{1,100}", name) and re.fullmatch("[ -~]{0,8000}", value)):
            raise ToolError(
                f"The header {name[:100]!r} holds an unusual character, or is too long."
            )
        if name in (credential.header.lower(), *_SET_BY_SAYSO, *NOT_WITH_A_CREDENTIAL):
            raise ToolError(f"The header {name} cannot be set. Leave it out.")
    defaults = {"accept": "*/*", "user-agent": "Sayso"}
    if arguments.body:
        defaults["content-type"] = "text/plain; charset=utf-8"
        with contextlib.suppress(ValueError):
            orjson.loads(arguments.body)
            defaults["content-type"] = "application/json"
    return list((defaults | given).items())


def _describe(response: "aiohttp.ClientResponse", data: bytes) -> str:
    lines = [f"HTTP {response.status}"]
    lines += [f"{n}: {response.headers[n]}" for n in _SHOWN_HEADERS if n in response.headers]
    if 300 <= response.status < 400 and "Location" in response.headers:
        lines.append("[The redirect was not followed.]")
    try:
        text = data.decode(response.charset or "utf-8")
    except (LookupError, ValueError):
        text = f"[{len(data):,} bytes of {response.content_type}, which are not text.]"
    return "\n".join([*lines, "", text]).strip()
