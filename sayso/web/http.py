"""What every route shares: the envelope, checked bodies, and event streams."""

import asyncio
import contextlib
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from typing import IO, Any, Generic, Self, TypeVar, cast

import orjson
from pydantic import BaseModel, ConfigDict, ValidationError
from pydantic.alias_generators import to_camel
from quart import Response, current_app, g, request
from werkzeug.exceptions import RequestEntityTooLarge, RequestTimeout

from sayso.runtime.core import views
from sayso.runtime.core.errors import Invalid, StoreUnavailable
from sayso.runtime.core.json_checks import holds_over
from sayso.runtime.core.records import Event
from sayso.runtime.core.values import Json
from sayso.runtime.engine import Engine

KEEP_ALIVE_SECONDS = 15
MAX_BODY_BYTES = 2 * 2**20
MAX_VALUES = 100_000  # Parsed, a tiny one takes a hundred times its size, and more as a fault.
# Not SVG, which can hold a script.
PICTURES = ("image/png", "image/jpeg", "image/gif", "image/webp")
AGENT_ID = "<int(max=2147483647):agent_id>"


class Body(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel, extra="forbid", strict=True)

    @classmethod
    async def of_request(cls) -> Self:
        return checked(cls, await raw_body())


class Bytes:
    """A body of any type, which is read only once the handler has checked the caller."""

    @classmethod
    async def of_request(cls) -> Self:
        return cls()

    async def read(self, limit: int) -> bytes:
        return await raw_body(limit)


B = TypeVar("B", bound=BaseModel)
T = TypeVar("T")


class Answer(Response, Generic[T]):
    """The envelope, with data of this shape."""


class Bare(Response, Generic[T]):
    """JSON of this shape without the envelope, or with `str`, plain text."""


class Events(Response):
    """A stream of a session's events."""


class Download(Response):
    """A file."""


def engine() -> Engine:
    return cast(Engine, current_app.extensions["engine"])


def answer(data: object = None, code: int = 200, msg: str = "ok") -> Answer[Any]:
    payload = orjson.dumps({"code": code, "msg": msg, "data": data})
    return Answer(payload, code, content_type="application/json")


def bare(data: object, code: int = 200) -> Bare[Any]:
    return Bare(orjson.dumps(data), code, content_type="application/json")


def upload_limit(of: Engine) -> int:
    """For a body with files in it. The largest file fits, in base64 too."""
    return MAX_BODY_BYTES + 2 * of.config.limits.max_file_bytes


async def raw_body(limit: int = MAX_BODY_BYTES) -> bytes:
    with contextlib.suppress(RequestEntityTooLarge):  # Quart's own, at `upload_limit`.
        if (request.content_length or 0) <= limit:
            return await _read_up_to(limit)
    size = f"{limit // 2**20} MiB" if limit >= 2**20 else f"{limit // 2**10} KiB"
    raise RequestEntityTooLarge(f"The body is over {size}.")


async def _read_up_to(limit: int) -> bytes:
    """A large body waits on the disk for its turn, so that only one at a time is in memory."""
    root = engine().config.workspaces.root
    with storing(), tempfile.SpooledTemporaryFile(MAX_BODY_BYTES, dir=str(root)) as spool:
        await _receive(spool, limit)
        large = spool.tell() > MAX_BODY_BYTES
        spool.seek(0)
        if not large:
            return spool.read()
        # A document takes long to index, so each group of routes has its own turns.
        turn: asyncio.Lock = current_app.extensions["turns"][request.blueprint]
        await turn.acquire()
        g.turn = turn
        return await asyncio.to_thread(spool.read)


async def _receive(spool: IO[bytes], limit: int) -> None:
    """Piece by piece, since a chunked body states no length."""
    try:
        async with asyncio.timeout(request.body_timeout):
            async for piece in request.body:
                if spool.tell() + len(piece) > limit:
                    raise RequestEntityTooLarge
                spool.write(piece)  # Not in a thread: Quart would pile up what arrives meanwhile.
        spool.flush()
    except TimeoutError:
        raise RequestTimeout(f"The body took over {request.body_timeout} seconds.") from None


async def end_turn(_: BaseException | None = None) -> None:
    """This request's large body has left memory, so the next one may be read."""
    if turn := g.pop("turn", None):
        turn.release()


@contextlib.contextmanager
def storing() -> Iterator[None]:
    """Around writing a request's bytes to the disk, so that a full one is answered with a 503."""
    try:
        yield
    except OSError as error:
        raise StoreUnavailable(f"The upload cannot be stored: {error.strerror}.") from error


def checked(kind: type[B], given: bytes | Json) -> B:
    """From JSON, or from the fields of a form or a query, which are all text."""
    try:
        if isinstance(given, dict):
            return kind.model_validate(given, strict=False)
        if holds_over(given, MAX_VALUES):
            raise Invalid(f"The body holds over {MAX_VALUES:,} JSON values.")
        return kind.model_validate_json(given.strip() or "{}")
    except ValidationError as error:
        first = error.errors(include_url=False, include_input=False)[:10]
        faults = [f"{'.'.join(map(str, e['loc'])) or 'body'}: {e['msg']}" for e in first]
        text = "; ".join(fault[:200] for fault in faults) + "."
        raise Invalid(text, field=next(map(str, first[0]["loc"]), None)) from None


async def frames(events: AsyncGenerator[Event, None]) -> AsyncGenerator[bytes, None]:
    async with contextlib.aclosing(events):
        async for event in events:
            number = f"id: {event.seq}\n" if event.seq else ""
            head = f"{number}event: {event.type}".encode()
            yield b"%s\ndata: %s\n\n" % (head, orjson.dumps(views.event(event)))


def stream(source: AsyncGenerator[bytes, None], *, at_once: bool = False) -> Events:
    """`at_once` starts a source that ends by itself now, so that it misses no live event."""
    first = asyncio.ensure_future(anext(source, None)) if at_once else None
    headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    response = Events(_kept_alive(source, first), content_type="text/event-stream", headers=headers)
    response.timeout = None  # Or Quart would stop the stream after a minute, without ending it.
    return response


async def _kept_alive(
    source: AsyncGenerator[bytes, None], following: asyncio.Task[bytes | None] | None
) -> AsyncIterator[bytes]:
    try:
        yield b": connected\n\n"
        while True:
            following = following or asyncio.ensure_future(anext(source, None))
            while not (await asyncio.wait([following], timeout=KEEP_ALIVE_SECONDS))[0]:
                yield b": keep-alive\n\n"
            if (data := following.result()) is None:
                return
            following = None
            yield data
    finally:
        if following and following.cancel():
            await asyncio.wait([following])
        await source.aclose()
