"""Helpers for all routes: the response envelope, request bodies and server-sent events."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import IO, Any, Generic, Protocol, Self, TypeVar, cast

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from quart import Quart, Response, current_app, g, request
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from sayso.runtime.core import views
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.json_checks import has_more_values_than
from sayso.runtime.core.records import Event
from sayso.runtime.core.values import Json
from sayso.runtime.engine import Engine

KEEP_ALIVE_SECONDS = 15
MAX_BODY_BYTES = 2 * 2**20
# A tiny JSON value takes a hundred times its size when parsed, and more as a validation error.
MAX_VALUES = 100_000
# SVG is left out, because it can contain a script.
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
AGENT_ID = "<int(max=2147483647):agent_id>"


class Body(BaseModel):
    """The base class of JSON request bodies. Their fields are in camelCase."""

    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    @classmethod
    async def from_request(cls) -> Self:
        return validate(cls, await raw_body())


class Bytes:
    """A raw request body. The handler reads it, after it has checked the caller's rights."""

    @classmethod
    async def from_request(cls) -> Self:
        return cls()

    async def read(self, limit: int) -> bytes:
        return await raw_body(limit)


B = TypeVar("B", bound=BaseModel)
T = TypeVar("T")


class Envelope(Response, Generic[T]):
    """A JSON response `{"code", "msg", "data"}`, whose `data` has the type `T`."""


class Bare(Response, Generic[T]):
    """A response without the envelope: JSON of the type `T`, or plain text if `T` is `str`."""


class EventStream(Response):
    """A response that streams a session's events as server-sent events."""


class Download(Response):
    """A response that is a file."""


def engine() -> Engine:
    return cast(Engine, current_app.extensions["engine"])


class ServerSettings(Protocol):
    """The keys of `[server]` that requests read."""

    allowed_origins: list[str]
    model_titles: bool


def server_settings(app: Quart = current_app) -> ServerSettings:
    """Return the settings that are in force now."""
    return cast(ServerSettings, app.extensions["server_settings"]())


def envelope(data: object = None, code: int = 200, msg: str = "ok") -> Envelope[Any]:
    payload = orjson.dumps({"code": code, "msg": msg, "data": data})
    return Envelope(payload, code, content_type="application/json")


def bare(data: object, code: int = 200) -> Bare[Any]:
    return Bare(orjson.dumps(data), code, content_type="application/json")


def upload_limit(engine: Engine) -> int:
    """Return the size limit of a body with files. The largest allowed file fits even in base64."""
    return MAX_BODY_BYTES + 2 * engine.config.limits.max_file_bytes


async def raw_body(limit: int = MAX_BODY_BYTES) -> bytes:
    with contextlib.suppress(RequestEntityTooLarge):  # Quart raises this at `upload_limit`.
        if (request.content_length or 0) <= limit:
            return await _read_up_to(limit)
    size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
    raise RequestEntityTooLarge(f"The body is over {size}.")


async def _read_up_to(limit: int) -> bytes:
    """Read the body. Large bodies wait on disk, so that only one at a time is in memory."""
    root = engine().config.workspaces.root
    with (
        report_disk_errors(),
        tempfile.SpooledTemporaryFile(MAX_BODY_BYTES, dir=str(root)) as spool,
    ):
        await _receive(spool, limit)
        large = spool.tell() > MAX_BODY_BYTES
        spool.seek(0)
        if not large:
            return spool.read()
        # Each group of routes has its own lock, so that indexing a document does not delay a chat.
        lock: asyncio.Lock = current_app.extensions["body_locks"][request.blueprint]
        await lock.acquire()
        g.body_lock = lock
        return await asyncio.to_thread(spool.read)


async def _receive(spool: IO[bytes], limit: int) -> None:
    """Write the body to `spool`, checking its size on the way, as a chunked body has no length."""
    try:
        async with asyncio.timeout(request.body_timeout):
            async for chunk in request.body:
                if spool.tell() + len(chunk) > limit:
                    raise RequestEntityTooLarge
                # Writing in a thread would let Quart buffer all the data that arrives meanwhile.
                spool.write(chunk)
        spool.flush()
    except TimeoutError:
        raise RequestTimeout(f"The body took over {request.body_timeout} seconds.") from None


async def release_body_lock(_: BaseException | None = None) -> None:
    """Let the next large body be read. Call this once this request's body has left memory."""
    if lock := g.pop("body_lock", None):
        lock.release()


@contextlib.contextmanager
def report_disk_errors() -> Iterator[None]:
    """Turn an error in writing an upload, such as a full disk, into a 503 response."""
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"The upload cannot be stored: {error.strerror}.") from error


def validate(kind: type[B], given: bytes | Json) -> B:
    """Validate JSON bytes, or a dict of form or query fields, and raise `Invalid` on failure."""
    try:
        if isinstance(given, dict):
            return kind.model_validate(given, strict=False)
        if has_more_values_than(given, MAX_VALUES):
            raise Invalid(f"The body holds over {MAX_VALUES:,} JSON values.")
        return kind.model_validate_json(given.strip() or "{}")
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[:10]
        problems = [f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in first]
        text = "; ".join(problem[:200] for problem in problems) + "."
        raise Invalid(text, field=next(map(str, first[0]["loc"]), None)) from None


async def sse_frames(events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
    """Encode events in the wire format of server-sent events."""
    async with contextlib.aclosing(events):
        async for event in events:
            number = f"id: {event.seq}\n" if event.seq else ""
            head = f"{number}event: {event.type}".encode()
            yield b"%s\ndata: %s\n\n" % (head, orjson.dumps(views.event(event)))


def stream(source: AsyncGenerator[bytes, None], *, at_once: bool = False) -> EventStream:
    """Build a server-sent events response, with keep-alive comments.

    `at_once` starts reading the source immediately, so that it misses no live event. Use it only
    for a source that ends by itself, because the response might never be sent.
    """
    first = asyncio.ensure_future(anext(source, None)) if at_once else None
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = EventStream(
        _kept_alive(source, first), content_type="text/event-stream", headers=headers
    )
    # Otherwise Quart would stop sending after a minute, without closing the stream.
    response.timeout = None
    return response


async def _kept_alive(
    source: AsyncGenerator[bytes, None], pending: asyncio.Task[bytes | None] | None
) -> AsyncIterator[bytes]:
    try:
        yield b": connected\n\n"
        while True:
            pending = pending or asyncio.ensure_future(anext(source, None))
            while not (await asyncio.wait([pending], timeout=KEEP_ALIVE_SECONDS))[0]:
                yield b": keep-alive\n\n"
            if (data := pending.result()) is None:
                return
            pending = None
            yield data
    finally:
        if pending and pending.cancel():
            await asyncio.wait([pending])
        await source.aclose()
