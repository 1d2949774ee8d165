"""Models behind OpenAI's chat completions or Responses API, on any compatible server.

The openai SDK handles transport and errors. Requests are sent as encoded bytes and chunks are read
as plain dicts, because the SDK's typed objects would cost more CPU than the rest of a turn.
"""

import re
from collections.abc import Mapping
from dataclasses import replace

import openai

from sayso.adapters.http_client import http_client
from sayso.adapters.models import reply
from sayso.adapters.models.dialect import Dialect
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.openai.assembler import ChatAssembler
from sayso.adapters.models.openai.dialect import ChatDialect
from sayso.adapters.models.openai.responses_assembler import ResponsesAssembler
from sayso.adapters.models.openai.responses_dialect import ResponsesDialect
from sayso.adapters.models.remote import CONNECT_SECONDS, KEY_ADVICE, RemoteModel
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener, Request

_MARKS_ENDS = "marks_ends"  # An adaptation: whether this server marks the end of a reply.
_STREAM_STATUSES = {"invalid_request_error": 400}
_ADD_VERSION = "/v1 is added to its base_url"


class OpenAIModel(RemoteModel):
    """A model behind chat completions."""

    _sdk = openai
    _dialect_type: type[Dialect] = ChatDialect

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str,
        context_tokens: int,
        timeout: float = 120,
        parameters: Json | None = None,
        vision: bool | None = None,
        key_advice: str = KEY_ADVICE,
        direct: bool = False,  # Whether to bypass any proxy.
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        adaptations: Adaptations | None = None,
    ) -> None:
        super().__init__(name, context_tokens, timeout, vision, adaptations, key_advice)
        self._dialect = self._dialect_type(name, parameters or {})
        self._client = openai.AsyncOpenAI(
            api_key=api_key,
            base_url=base_url,
            default_headers=headers,
            default_query=query,
            max_retries=0,
            timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
            http_client=http_client(openai, direct=direct),
        )

    async def _ask(self, dialect: Dialect, request: Request, listener: Listener) -> Completion:
        assembler = ChatAssembler(self.name, listener, request.tools, self._adaptations)
        body = await self._build_body(dialect.body, request)
        done = await self._read(_path(dialect, "/chat/completions"), body, assembler)
        marks_ends = self._adaptations.get(_MARKS_ENDS)
        if done or assembler.ended:
            self._adaptations.put(_MARKS_ENDS, True)
        elif marks_ends or assembler.looks_unfinished():
            raise reply.broken_off(self.name)
        elif not assembler.has_calls:
            # Only a second reply without an end mark shows that this server never sends one.
            self._adaptations.put(_MARKS_ENDS, False)
            if marks_ends is None:
                raise reply.broken_off(self.name)
        with reply.attach_usage(assembler.usage):
            return replace(assembler.result(), sent=body)

    def _learn(self, dialect: Dialect, failure: Failure, request: Request) -> str | None:
        versioned = re.search(r"/v\d|/deployments/", self._client.base_url.path)
        if (
            failure.status in (404, 405)
            and not versioned
            and _ADD_VERSION not in dialect.adaptations
        ):
            dialect.adaptations.add(_ADD_VERSION)
            return _ADD_VERSION
        return super()._learn(dialect, failure, request)


class ResponsesModel(OpenAIModel):
    """A model behind the Responses API."""

    _dialect_type = ResponsesDialect
    _pings_show_work = True
    _stream_statuses = _STREAM_STATUSES

    async def _ask(self, dialect: Dialect, request: Request, listener: Listener) -> Completion:
        assembler = ResponsesAssembler(self.name, listener, request.tools, self._adaptations)
        body = await self._build_body(dialect.body, request)
        await self._read(_path(dialect, "/responses"), body, assembler)
        with reply.attach_usage(assembler.usage):
            return replace(assembler.result(), sent=body)


def _path(dialect: Dialect, operation: str) -> str:
    return f"/v1{operation}" if _ADD_VERSION in dialect.adaptations else operation
