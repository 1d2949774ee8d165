"""The base class of models behind an HTTP API: it posts, reads events and adapts to refusals.

It parses the event stream itself. The SDKs' own streams take twice the CPU, hide the closing
`[DONE]`, and accept events of any size.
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
from sayso.adapters.models.dialect import Dialect, withheld_tool_key
from sayso.adapters.models.failures import Failure
from sayso.adapters.models.vision import Vision, has_pictures
from sayso.runtime.core.i18n import Text, sentences
from sayso.runtime.core.values import Json
from sayso.runtime.models.adaptations import Adaptations
from sayso.runtime.ports.model import Completion, Listener, ModelError, Request
from sayso.runtime.ports.tool import ToolSpec

log = logging.getLogger(__name__)

CONNECT_SECONDS = 10
# How long to keep reading after `[DONE]`, so that the connection can be reused.
LINGER_SECONDS = 0.1
MAX_EVENT_BYTES = 32 * 2**20  # Some servers send a whole reply as one event.
MAX_ADAPTATIONS = 12
# A model that is known to be working may be silent for this many timeouts.
THINKING_TIMEOUT_FACTOR = 10
_DIALECT_PREFIX = "wording/"  # The prefix under which the dialect's adaptations are stored.
KEY_ADVICE = "Check the model's api_key."

_Body = TypeVar("_Body")


class StreamAssembler(Protocol):
    """Builds a reply from the events of a stream. Each API has its own implementation."""

    size: int  # The characters received so far. Keep-alive events do not increase it.
    thinking: bool  # Whether the server has announced reasoning that it may not stream.

    def feed(self, event: Json, /) -> None: ...


class RemoteModel(ABC):
    _sdk: ModuleType
    _client: Any
    _dialect: Dialect
    # Maps the type of an error inside a stream to an HTTP status.
    _stream_statuses: Mapping[str, int] = {}
    _pings_show_work = False  # Whether the API's pings mean that the model is still working.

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
        self._timeout = timeout
        self._key_advice = key_advice
        self._adaptations = adaptations or Adaptations()
        self._vision = Vision(name, vision, self._adaptations)
        self._finished_at = 0.0

    @abstractmethod
    async def _ask(self, dialect: Any, request: Request, listener: Listener) -> Completion:
        """Make one HTTP request. Raises `Failure` if the server reports an error."""

    async def complete(self, request: Request, listener: Listener) -> Completion:
        try:
            if has_pictures(request):
                return await self._vision.ask_with_pictures(
                    request, lambda shown: self._ask_and_remember(shown, listener)
                )
            return await self._ask_and_remember(request, listener)
        except Failure as failure:
            raise failure.to_model_error(self.name, self._key_advice) from None

    def refuses(self, tool: ToolSpec) -> bool:
        return bool(self._adaptations.get(_DIALECT_PREFIX + withheld_tool_key(tool)))

    async def serialize(self, request: Request) -> bytes:
        dialect = self._dialect.with_adaptations(self._adaptations.group(_DIALECT_PREFIX))
        return await self._build_body(dialect.body, await self._vision.prepare(request))

    async def close(self) -> None:
        await self._client.close()

    async def _build_body(self, build: Callable[[Request], _Body], request: Request) -> _Body:
        """Build a request body. With pictures this encodes megabytes, so it runs in a thread."""
        return await asyncio.to_thread(build, request) if has_pictures(request) else build(request)

    async def _ask_and_remember(self, request: Request, listener: Listener) -> Completion:
        """Send a request with the known adaptations, and store any new ones that helped."""
        known = self._adaptations.group(_DIALECT_PREFIX)
        try:
            completion, used = await self._ask_and_adapt(known, request, listener)
        except Failure as failure:
            if not known or failure.status not in (400, 404, 422) or failure.midway:
                raise
            if failure.overflow:
                raise
            # The server may have changed, so that an old adaptation now causes the error.
            try:
                completion, used = await self._ask_and_adapt(set(), request, listener)
            except Failure:
                raise failure from None
        for adaptation in known - used:
            self._adaptations.forget(_DIALECT_PREFIX + adaptation)
        for adaptation in used - known:
            self._adaptations.put(_DIALECT_PREFIX + adaptation, True)
        self._finished_at = time.monotonic()
        return completion

    async def _ask_and_adapt(
        self, adaptations: set[str], request: Request, listener: Listener
    ) -> tuple[Completion, set[str]]:
        """Adapt the request until it succeeds. Return the reply and the adaptations used."""
        dialect = self._dialect.with_adaptations(adaptations)
        changes: list[str] = []
        while True:
            try:
                completion = await self._ask(dialect, request, listener)
            except Failure as failure:
                change = self._learn(dialect, failure, request)
                if change is None or len(changes) >= MAX_ADAPTATIONS:
                    raise
                changes.append(change)
            else:
                for change in changes:
                    log.warning("%s refused a request, so from now on %s.", self.name, change)
                return completion, dialect.adaptations

    def _learn(self, dialect: Dialect, failure: Failure, request: Request) -> str | None:
        # The Responses API gives 404 for an item of the history that it does not know.
        if failure.may_be_adaptable or failure.matches("item with id"):
            return dialect.learn(failure, request)
        return None

    async def _read(self, path: str, body: bytes, assembler: StreamAssembler) -> bool:
        """Post a request and feed its events to the assembler. Return whether `[DONE]` arrived.

        The timeout starts again whenever the reply makes progress.
        """
        options = {"headers": {"Content-Type": "application/json"}}
        pending = self._client.post(
            path, content=body, options=options, cast_to=httpx2.Response, stream=True
        )
        clock, timeout = asyncio.get_running_loop().time, self._timeout
        longest, slack = timeout * THINKING_TIMEOUT_FACTOR, timeout / 50
        progressed_at, progress, has_events, done = clock(), 0, False, False
        due = progressed_at + timeout
        try:
            async with (
                asyncio.timeout_at(due) as deadline,
                contextlib.aclosing(await pending) as response,
                contextlib.aclosing(_events(response)) as events,
            ):
                async for event in events:
                    if done:
                        continue
                    if done := event.data.startswith("[DONE]"):
                        deadline.reschedule(clock() + LINGER_SECONDS)
                        continue
                    if event.data and event.event != "ping":
                        assembler.feed(self._parse_event(event, assembler))
                        has_events = True
                    now = clock()
                    if assembler.size > progress:
                        progressed_at, progress = now, assembler.size
                    elif not self._pings_show_work:
                        continue
                    limit = progressed_at + longest
                    if not assembler.thinking and now + timeout < limit:
                        limit = now + timeout
                    # Rescheduling the timer for every token would cost more than handling the
                    # token.
                    if not -slack < limit - due < slack:
                        deadline.reschedule(due := limit)
        except TimeoutError:
            if not done:
                raise self._timeout_error(due - progressed_at, billed=has_events) from None
        except httpx2.SSEError:
            raise reply.too_large(self.name) from None
        except self._sdk.APIStatusError as error:
            raise Failure.read(error.status_code, error.body, error.response.headers) from None
        except (self._sdk.APIError, httpx2.RequestError, ssl.SSLError, anyio.EndOfStream):
            if not done:
                raise self._connection_error() from None
        except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
            text = Text(
                "{model} sent a reply that is not a chat completion ({error}).",
                model=self.name,
                error=error,
            )
            raise ModelError(text, transient=True) from error
        if not has_events:
            raise ModelError(
                Text("{model} sent no stream of events. Check its base_url.", model=self.name)
            )
        return done

    def _parse_event(self, event: httpx2.ServerSentEvent, assembler: StreamAssembler) -> Json:
        """Parse an event's JSON. Raises `Failure` if the event reports an error."""
        error: object = event.data
        if event.event != "error" or event.data.startswith("{"):
            try:
                chunk: Json = orjson.loads(event.data)
            except orjson.JSONDecodeError:  # orjson is fast, but rejects a lone surrogate.
                chunk = json.loads(event.data)
            if not chunk.get("error") and (event.event != "error" or "sequence_number" in chunk):
                return chunk
            error = chunk.get("error") or chunk
        kind = error.get("type") if isinstance(error, dict) else None
        raise Failure.read(
            self._stream_statuses.get(str(kind)), error, {}, midway=assembler.size > 0
        )

    def _timeout_error(self, seconds: float, *, billed: bool) -> ModelError:
        seconds = seconds if seconds > 1.1 * self._timeout else self._timeout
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

    def _connection_error(self) -> ModelError:
        text = Text(
            "The connection to {model} at {host} failed.",
            model=self.name,
            host=self._client.base_url.netloc.decode(),
        )
        # Some servers, such as llama.cpp, close an idle connection just as it is reused. Such a
        # request is retried without a wait.
        stale = time.monotonic() - self._finished_at < 1
        self._finished_at = 0
        text = sentences(text, "Check that the server is running, and the model's base_url.")
        return ModelError(text, transient=True, wait=0 if stale else None)


def _events(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent]:
    response.headers["Content-Type"] = "text/event-stream"  # Not every server sets this header.
    events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
    return cast(AsyncGenerator[httpx2.ServerSentEvent], events)
