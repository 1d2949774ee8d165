"""Any server that speaks OpenAI's chat completions, through the openai SDK.

The SDK does the transport and the errors. Requests go as ready bytes and chunks come as
plain dicts, since building its typed objects costs more than all the rest of a turn.
"""

from dataclasses import replace

import openai

from sayso.adapters.http_client import http_client
from sayso.adapters.models import reply
from sayso.adapters.models.openai.assembler import Assembler
from sayso.adapters.models.openai.dialect import ChatDialect
from sayso.adapters.models.remote import CONNECT_SECONDS, KEY_ADVICE, RemoteModel
from sayso.runtime.ports.model import Completion, Listener, Request
from sayso.runtime.values import Json


class OpenAIModel(RemoteModel):
    _sdk = openai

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
        direct: bool = False,  # Past any proxy.
    ) -> None:
        super().__init__(name, context_tokens, timeout, vision, key_advice)
        self._dialect = ChatDialect(name, parameters or {})
        self._marks_ends: bool | None = None  # Whether this server says where a reply ends.
        self._client = openai.AsyncOpenAI(
            api_key=api_key,
            base_url=base_url,
            max_retries=0,
            timeout=openai.Timeout(None, connect=CONNECT_SECONDS),
            http_client=http_client(openai, direct=direct),
        )

    async def _ask(self, request: Request, listener: Listener) -> Completion:
        assembler = Assembler(self.name, listener, request.tools)
        body = await self._worded(self._dialect.body, request)
        if await self._read("/chat/completions", body, assembler) or assembler.ended:
            self._marks_ends = True
        elif self._marks_ends or assembler.looks_unfinished():
            raise reply.broken_off(self.name)
        elif self._marks_ends is None and not assembler.has_calls:
            # Only a second answer without the mark shows that this server never sends it.
            self._marks_ends = False
            raise reply.broken_off(self.name)
        return replace(assembler.result(), sent=body)
