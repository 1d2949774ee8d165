"""Any server that speaks OpenAI's chat completions, through the openai SDK.

The SDK does the transport, the SSE and the errors. Requests go as ready bytes and chunks come as
plain dicts, since building its typed objects costs more than all the rest of a turn.
"""

import asyncio
import re
import time
from typing import cast

import openai
import orjson

from sayso.adapters.models.assembler import Assembler
from sayso.runtime.ports.model import Completion, ContextOverflow, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.values import Json, Message, ToolCall

_OVERFLOW = re.compile(
    r"context[ _](length|size|window)|too many tokens|prompt is too long|input length", re.I
)
_Stream = openai.AsyncStream[object]


class OpenAIModel:
    def __init__(
        self,
        name: str,
        *,
        base_url: str | None,
        api_key: str,
        context_tokens: int,
        timeout: float = 120,
        parameters: Json | None = None,
    ) -> None:
        self.name, self.context_tokens = name, context_tokens
        self._patience = timeout
        self._finished_at = 0.0
        self._parameters = parameters or {}
        self._client = openai.AsyncOpenAI(
            api_key=api_key,
            base_url=base_url or "https://api.openai.com/v1",
            max_retries=0,
            timeout=openai.Timeout(None, connect=10),
            http_client=openai.DefaultAioHttpClient(),
        )

    async def complete(self, request: Request, listener: Listener) -> Completion:
        assembler = Assembler(self.name, listener)
        try:
            await self._stream(self._body(request), assembler)
        except TimeoutError:
            raise ModelError(f"{self.name} sent nothing for {self._patience:g} s.") from None
        except openai.APIError as error:
            raise self._explained(error) from None
        self._finished_at = time.monotonic()
        return assembler.result()

    async def _stream(self, body: bytes, assembler: Assembler) -> None:
        clock = asyncio.get_running_loop().time
        renewed, progress, chunks = clock(), 0, 0
        async with asyncio.timeout(self._patience) as deadline:
            stream = await self._client.post(
                "/chat/completions",
                content=body,
                options={"headers": {"Content-Type": "application/json"}},
                cast_to=object,
                stream=True,
                stream_cls=_Stream,
            )
            try:
                async with stream:
                    async for chunk in stream:
                        chunks += 1
                        assembler.feed(cast(Json, chunk))
                        # Moving a timer for each token would cost more than the token.
                        if assembler.size > progress and clock() - renewed > self._patience / 50:
                            renewed, progress = clock(), assembler.size
                            deadline.reschedule(renewed + self._patience)
            except (ValueError, TypeError, AttributeError, LookupError) as error:
                text = f"{self.name} sent a reply that is not a chat completion ({error})."
                raise ModelError(text, transient=True) from error
        if not chunks:
            raise ModelError(f"{self.name} sent no stream of events. Check its base_url.")

    def _body(self, request: Request) -> bytes:
        body: Json = {
            "model": self.name,
            "stream": True,
            "stream_options": {"include_usage": True},
            **self._parameters,
        }
        if request.tools:
            body["tools"] = [_tool(spec) for spec in request.tools]
        body["messages"] = [self._message(message) for message in request.messages]
        return orjson.dumps(body)

    def _message(self, message: Message) -> Json:
        wire: Json = {"role": message.role, "content": message.content}
        if message.call_id:
            wire["tool_call_id"] = message.call_id
        elif message.calls:
            own = message.model == self.name
            wire["tool_calls"] = [_call(call, with_extras=own) for call in message.calls]
            if own:  # Providers want reasoning back beside calls, and some refuse it elsewhere.
                wire |= message.extras
        return wire

    def _explained(self, error: openai.APIError) -> ModelError:
        if isinstance(error, openai.APIConnectionError):
            where = self._client.base_url.netloc.decode()
            text = f"The connection to {self.name} at {where} failed."
            # Some servers, llama.cpp's among them, drop a kept connection just as it is reused.
            stale = time.monotonic() - self._finished_at < 1
            self._finished_at = 0
            return ModelError(text, transient=True, wait=0 if stale else None)
        detail = error.body.get("message") if isinstance(error.body, dict) else None
        said = str(detail or error.message)
        said = said if len(said) < 1000 else said[:1000].rpartition(" ")[0]
        if not isinstance(error, openai.APIStatusError):
            return ModelError(f"{self.name} failed in mid-reply: {said}", transient=True)
        status = error.status_code
        if status == 401:  # The provider's own words tend to quote part of the key.
            return ModelError(f"{self.name} refused the API key (401). Check the model's api_key.")
        text = f"{self.name} answered with an error ({status}): {said}"
        if status == 413 or (status == 400 and _OVERFLOW.search(f"{error.code} {said}")):
            return ContextOverflow(text)
        passing = (
            status in (408, 409, 429) or status >= 500
        ) and error.code != "insufficient_quota"
        stated = error.response.headers.get("retry-after", "")
        wait = float(stated) if re.fullmatch(r"\d+(\.\d+)?", stated) else None
        return ModelError(text, transient=passing, wait=wait)

    async def close(self) -> None:
        await self._client.close()


def _tool(spec: ToolSpec) -> Json:
    function = {"name": spec.name, "description": spec.description, "parameters": spec.parameters}
    return {"type": "function", "function": function}


def _call(call: ToolCall, *, with_extras: bool) -> Json:
    # A model may make up a name that the API would refuse in every later request.
    name = re.sub(r"[^a-zA-Z0-9_-]", "_", call.tool)[:64]
    function = {"name": name, "arguments": orjson.dumps(call.arguments).decode()}
    wire = {"id": call.id, "type": "function", "function": function}
    return call.extras | wire if with_extras else wire
