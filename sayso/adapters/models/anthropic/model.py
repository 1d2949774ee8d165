"""A model behind Anthropic's Messages API.

The anthropic SDK sends the requests, which are already encoded. Replies are read as plain dicts.
"""

from collections.abc import Mapping
from dataclasses import replace

import anthropic

from sayso.adapters.http_client import http_client
from sayso.adapters.models import reply
from sayso.adapters.models.anthropic.assembler import MessagesAssembler
from sayso.adapters.models.anthropic.dialect import MessagesDialect
from sayso.adapters.models.remote import CONNECT_SECONDS, RemoteModel
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener, Request

# An error inside a stream arrives with status 200. Error types that are not listed are retried.
_STATUSES = {
    "invalid_request_error": 400,
    "authentication_error": 401,
    "billing_error": 402,
    "permission_error": 403,
    "not_found_error": 404,
}


class AnthropicModel(RemoteModel):
    _sdk = anthropic
    _stream_statuses = _STATUSES
    _pings_show_work = True

    def __init__(
        self,
        name: str,
        *,
        base_url: str,
        api_key: str,
        context_tokens: int,
        timeout: float = 120,
        max_tokens: int | None = None,
        thinking: str | None = None,
        parameters: Json | None = None,
        vision: bool | None = None,
        headers: Mapping[str, str] | None = None,
        query: Mapping[str, str] | None = None,
        adaptations: Adaptations | None = None,
    ) -> None:
        super().__init__(name, context_tokens, timeout, vision, adaptations)
        self._dialect = MessagesDialect(name, parameters or {}, max_tokens, thinking)
        self._client = anthropic.AsyncAnthropic(
            api_key=api_key,
            base_url=base_url.rstrip("/").removesuffix("/v1"),
            default_headers=headers,
            default_query=query,
            max_retries=0,
            timeout=anthropic.Timeout(None, connect=CONNECT_SECONDS),
            http_client=http_client(anthropic),
            open_telemetry=False,
        )

    async def _ask(
        self, dialect: MessagesDialect, request: Request, listener: Listener
    ) -> Completion:
        body, transcript = await self._build_body(dialect.body_and_transcript, request)
        assembler = MessagesAssembler(self.name, listener, request.tools, self._adaptations)
        await self._read("/v1/messages", body, assembler)
        with reply.attach_usage(assembler.usage):
            return replace(assembler.result(transcript), sent=body)
