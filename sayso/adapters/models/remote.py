"""What every model behind an HTTP API shares: posting, reading events, learning from refusals.

The SDKs' own streams take twice the CPU, hide the closing `[DONE]`, and take events of any size.
"""

import asyncio
import contextlib
import json
import logging
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable, Mapping
from types import ModuleType
from typing import Any, Protocol, TypeVar, cast

import anyio
import httpx2

from sayso.adapters.models import reply
from sayso.adapters.models.dialect import Dialect
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.sight import Sight, has_pictures
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec
from sayso.runtime.values import Json

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
LINGER_SECONDS = 0.1  # After `[DONE]`, for the end that lets the connection be used again.
MAX_EVENT_BYTES = 32 * 2**20  # Some servers send a whole reply as one.
MAX_REWORDINGS = 12
KEY_ADVICE = "Check the model's api_key."

_Body = TypeVar("_Body")


class Reader(Protocol):
    size: int  # Grows only with real progress; keep-alives leave it as it is.

    def feed(self, event: Json, /) -> None: ...


class RemoteModel(ABC):
    _sdk: ModuleType
    _client: Any
    _dialect: Dialect
    _stream_statuses: Mapping[str, int] = {}  # By the type of an error inside a stream.

    def __init__(
        self,
        name: str,
        context_tokens: int,
        timeout: float,
        vision: bool | None,
        key_advice: str = KEY_ADVICE,
    ) -> None:
        self.name, self.context_tokens = name, context_tokens
        self._patience = timeout
        self._key_advice = key_advice
        self._sight = Sight(name, vision)
        self._lessons = 0
        self._finished_at = 0.0

    @abstractmethod
    async def _ask(self, request: Request, listener: Listener) -> Completion:
        """One HTTP request. Raises `Failure` for whatever the server refuses."""

    async def complete(self, request: Request, listener: Listener) -> Completion:
        try:
            if has_pictures(request):
                return await self._sight.show(request, lambda shown: self._insist(shown, listener))
            return await self._insist(request, listener)
        except Failure as failure:
            raise failure.explained(self.name, self._key_advice) from None

    def refuses(self, tool: ToolSpec) -> bool:
        return tool.digest in self._dialect.withheld

    async def wording(self, request: Request) -> bytes:
        return await self._worded(self._dialect.body, await self._sight.shown(request))

    async def close(self) -> None:
        await self._client.close()

    async def _worded(self, word: Callable[[Request], _Body], request: Request) -> _Body:
        """With pictures, this reads and encodes megabytes."""
        return await asyncio.to_thread(word, request) if has_pictures(request) else word(request)

    async def _insist(self, request: Request, listener: Listener) -> Completion:
        rewordings = 0
        while True:
            known = self._lessons
            try:
                completion = await self._ask(request, listener)
            except Failure as failure:
                rewordings += 1
                if rewordings > MAX_REWORDINGS or not self._reworded(failure, request, known):
                    raise
            else:
                self._finished_at = time.monotonic()
                return completion

    def _reworded(self, failure: Failure, request: Request, known: int) -> bool:
        if not failure.about_wording:
            return False
        # If another request has learned something meanwhile, this refusal may be out of date.
        if self._lessons == known and (lesson := self._dialect.learn(failure, request)):
            log.warning("%s refused a request, so from now on %s.", self.name, lesson)
            self._lessons += 1
        return self._lessons != known

    async def _read(self, path: str, body: bytes, reader: Reader) -> bool:
        """Post, and read for as long as there is progress. Returns whether `[DONE]` came."""
        options = {"headers": {"Content-Type": "application/json"}}
        posted = self._client.post(
            path, content=body, options=options, cast_to=httpx2.Response, stream=True
        )
        clock, patience = asyncio.get_running_loop().time, self._patience
        renewed, progress, fed, done = clock(), 0, False, False
        try:
            async with (
                asyncio.timeout(patience) as deadline,
                contextlib.aclosing(await posted) as response,
                contextlib.aclosing(_events(response)) as events,
            ):
                async for event in events:
                    if done or not event.data or event.event == "ping":
                        continue
                    if done := event.data.startswith("[DONE]"):
                        deadline.reschedule(clock() + LINGER_SECONDS)
                        continue
                    reader.feed(self._parsed(event, reader))
                    fed = True
                    # Moving a timer for each token would cost more than the token.
                    if reader.size > progress and clock() - renewed > patience / 50:
                        renewed, progress = clock(), reader.size
                        deadline.reschedule(renewed + patience)
        except TimeoutError:
            if not done:
                raise ModelError(f"{self.name} sent nothing for {patience:g} s.") from None
        except httpx2.SSEError:
            raise reply.too_large(self.name) from None
        except self._sdk.APIStatusError as error:
            raise Failure.read(error.status_code, error.body, error.response.headers) from None
        except (self._sdk.APIError, httpx2.RequestError, ssl.SSLError, anyio.EndOfStream):
            if not done:
                raise self._unreachable() from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            text = f"{self.name} sent a reply that is not a chat completion ({error})."
            raise ModelError(text, transient=True) from error
        if not fed:
            raise ModelError(f"{self.name} sent no stream of events. Check its base_url.")
        return done

    def _parsed(self, event: httpx2.ServerSentEvent, reader: Reader) -> Json:
        """Raises `Failure` for an error that comes as an event, under status 200."""
        error: object = event.data
        if event.event != "error" or event.data.startswith("{"):
            chunk: Json = json.loads(event.data)  # orjson would refuse an emoji that is cut in two.
            if not (chunk.get("error") or event.event == "error"):
                return chunk
            error = chunk.get("error") or chunk
        kind = error.get("type") if isinstance(error, dict) else None
        raise Failure.read(self._stream_statuses.get(str(kind)), error, {}, midway=reader.size > 0)

    def _unreachable(self) -> ModelError:
        text = f"The connection to {self.name} at {self._client.base_url.netloc.decode()} failed."
        # Some servers, llama.cpp's among them, drop a kept connection just as it is reused.
        stale = time.monotonic() - self._finished_at < 1
        self._finished_at = 0
        return ModelError(text, transient=True, wait=0 if stale else None)


def _events(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent]:
    response.headers["Content-Type"] = "text/event-stream"  # Not every server says so.
    events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
    return cast(AsyncGenerator[httpx2.ServerSentEvent], events)
