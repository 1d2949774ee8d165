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
import orjson

from sayso.adapters.models import reply
from sayso.adapters.models.dialect import Dialect, withholding
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.vision import Vision, has_pictures
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
LINGER_SECONDS = 0.1  # After `[DONE]`, for the end that lets the connection be used again.
MAX_EVENT_BYTES = 32 * 2**20  # Some servers send a whole reply as one.
MAX_REWORDINGS = 12
WORKING_FACTOR = 10  # A model that is known to be at work may be silent for so many timeouts.
_WORDING = "wording/"  # The prefix of the dialect's lessons.
KEY_ADVICE = "Check the model's api_key."

_Body = TypeVar("_Body")


class Reader(Protocol):
    size: int  # Grows only with real progress; keep-alives leave it as it is.
    thinking: bool  # Whether the server has announced reasoning that it may not show.

    def feed(self, event: Json, /) -> None: ...


class RemoteModel(ABC):
    _sdk: ModuleType
    _client: Any
    _dialect: Dialect
    _stream_statuses: Mapping[str, int] = {}  # By the type of an error inside a stream.
    _pings_show_work = False  # Whether the API pings while the model works unseen.

    def __init__(
        self,
        name: str,
        context_tokens: int,
        timeout: float,
        vision: bool | None,
        adaptations: Adaptations | None,
        key_advice: str = KEY_ADVICE,
    ) -> None:
        self.name, self.context_tokens = name, context_tokens
        self._patience = timeout
        self._key_advice = key_advice
        self._adaptations = adaptations or Adaptations()
        self._sight = Vision(name, vision, self._adaptations)
        self._finished_at = 0.0

    @abstractmethod
    async def _ask(self, dialect: Any, request: Request, listener: Listener) -> Completion:
        """One HTTP request. Raises `Failure` for whatever the server refuses."""

    async def complete(self, request: Request, listener: Listener) -> Completion:
        try:
            if has_pictures(request):
                return await self._sight.show(request, lambda shown: self._insist(shown, listener))
            return await self._insist(request, listener)
        except Failure as failure:
            raise failure.explained(self.name, self._key_advice) from None

    def refuses(self, tool: ToolSpec) -> bool:
        return bool(self._adaptations.get(_WORDING + withholding(tool)))

    async def serialize(self, request: Request) -> bytes:
        dialect = self._dialect.knowing(self._adaptations.group(_WORDING))
        return await self._worded(dialect.body, await self._sight.shown(request))

    async def close(self) -> None:
        await self._client.close()

    async def _worded(self, word: Callable[[Request], _Body], request: Request) -> _Body:
        """With pictures, this reads and encodes megabytes."""
        return await asyncio.to_thread(word, request) if has_pictures(request) else word(request)

    async def _insist(self, request: Request, listener: Listener) -> Completion:
        """Reword the request until it passes. Lessons are kept only if it does."""
        known = self._adaptations.group(_WORDING)
        try:
            completion, used = await self._reword(known, request, listener)
        except Failure as failure:
            if not known or failure.status not in (400, 404, 422) or failure.midway:
                raise
            if failure.overflow:
                raise
            # The server may have changed, so that an old lesson is now the cause.
            try:
                completion, used = await self._reword(set(), request, listener)
            except Failure:
                raise failure from None
        for lesson in known - used:
            self._adaptations.forget(_WORDING + lesson)
        for lesson in used - known:
            self._adaptations.put(_WORDING + lesson, True)
        self._finished_at = time.monotonic()
        return completion

    async def _reword(
        self, adaptations: set[str], request: Request, listener: Listener
    ) -> tuple[Completion, set[str]]:
        """Returns the reply, and the lessons with which the request passed."""
        dialect = self._dialect.knowing(adaptations)
        changes: list[str] = []
        while True:
            try:
                completion = await self._ask(dialect, request, listener)
            except Failure as failure:
                change = self._learn(dialect, failure, request)
                if change is None or len(changes) >= MAX_REWORDINGS:
                    raise
                changes.append(change)
            else:
                for change in changes:
                    log.warning("%s refused a request, so from now on %s.", self.name, change)
                return completion, dialect.adaptations

    def _learn(self, dialect: Dialect, failure: Failure, request: Request) -> str | None:
        # The Responses API gives 404 for an item of the history that it does not know.
        if failure.about_wording or failure.says("item with id"):
            return dialect.learn(failure, request)
        return None

    async def _read(self, path: str, body: bytes, reader: Reader) -> bool:
        """Post, and read for as long as there is progress. Returns whether `[DONE]` came."""
        options = {"headers": {"Content-Type": "application/json"}}
        posted = self._client.post(
            path, content=body, options=options, cast_to=httpx2.Response, stream=True
        )
        clock, patience = asyncio.get_running_loop().time, self._patience
        longest, slack = patience * WORKING_FACTOR, patience / 50
        progressed_at, progress, fed, done = clock(), 0, False, False
        due = progressed_at + patience
        try:
            async with (
                asyncio.timeout_at(due) as deadline,
                contextlib.aclosing(await posted) as response,
                contextlib.aclosing(_events(response)) as events,
            ):
                async for event in events:
                    if done:
                        continue
                    if done := event.data.startswith("[DONE]"):
                        deadline.reschedule(clock() + LINGER_SECONDS)
                        continue
                    if event.data and event.event != "ping":
                        reader.feed(self._parsed(event, reader))
                        fed = True
                    now = clock()
                    if reader.size > progress:
                        progressed_at, progress = now, reader.size
                    elif not self._pings_show_work:
                        continue
                    limit = progressed_at + longest
                    if not reader.thinking and now + patience < limit:
                        limit = now + patience
                    # Moving a timer for each token would cost more than the token.
                    if not -slack < limit - due < slack:
                        deadline.reschedule(due := limit)
        except TimeoutError:
            if not done:
                raise self._stalled(due - progressed_at, billed=fed) from None
        except httpx2.SSEError:
            raise reply.too_large(self.name) from None
        except self._sdk.APIStatusError as error:
            raise Failure.read(error.status_code, error.body, error.response.headers) from None
        except (self._sdk.APIError, httpx2.RequestError, ssl.SSLError, anyio.EndOfStream):
            if not done:
                raise self._unreachable() from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            text = Text(
                "{model} sent a reply that is not a chat completion ({error}).",
                model=self.name,
                error=error,
            )
            raise ModelError(text, transient=True) from error
        if not fed:
            raise ModelError(
                Text("{model} sent no stream of events. Check its base_url.", model=self.name)
            )
        return done

    def _parsed(self, event: httpx2.ServerSentEvent, reader: Reader) -> Json:
        """Raises `Failure` for an error that comes as an event, under status 200."""
        error: object = event.data
        if event.event != "error" or event.data.startswith("{"):
            try:
                chunk: Json = orjson.loads(event.data)
            except orjson.JSONDecodeError:  # It is quick, but refuses an emoji that is cut in two.
                chunk = json.loads(event.data)
            if not chunk.get("error") and (event.event != "error" or "sequence_number" in chunk):
                return chunk
            error = chunk.get("error") or chunk
        kind = error.get("type") if isinstance(error, dict) else None
        raise Failure.read(self._stream_statuses.get(str(kind)), error, {}, midway=reader.size > 0)

    def _stalled(self, seconds: float, *, billed: bool) -> ModelError:
        seconds = seconds if seconds > 1.1 * self._patience else self._patience
        error = ModelError(
            Text(
                "{model} sent nothing for {seconds} s. If it needs longer, raise the model's "
                "timeout.",
                model=self.name,
                seconds=f"{round(seconds, 1):g}",
            )
        )
        error.billed = billed
        return error

    def _unreachable(self) -> ModelError:
        text = Text(
            "The connection to {model} at {host} failed.",
            model=self.name,
            host=self._client.base_url.netloc.decode(),
        )
        # Some servers, llama.cpp's among them, drop a kept connection just as it is reused.
        stale = time.monotonic() - self._finished_at < 1
        self._finished_at = 0
        text = sentences(text, "Check that the server is running, and the model's base_url.")
        return ModelError(text, transient=True, wait=0 if stale else None)


def _events(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent]:
    response.headers["Content-Type"] = "text/event-stream"  # Not every server says so.
    events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
    return cast(AsyncGenerator[httpx2.ServerSentEvent], events)
