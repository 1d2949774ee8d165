"""Read a reply's server-sent events, for as long as they make progress.

The SDKs' own streams take twice the CPU, hide the closing `[DONE]`, and take events of any size.
"""

import asyncio
import contextlib
import json
import ssl
from collections.abc import AsyncGenerator, Awaitable
from typing import Protocol, cast

import anyio
import httpx2

from sayso.adapters.models import reply
from sayso.runtime.ports.model import ModelError
from sayso.runtime.values import Json

MAX_EVENT_BYTES = 32 * 2**20  # Some servers send a whole reply as one.
LINGER_SECONDS = 0.1  # After `[DONE]`, for the end that lets the connection be used again.


class Reader(Protocol):
    size: int  # Grows only with real progress; keep-alives leave it as it is.

    def feed(self, event: Json, /) -> None: ...


class Broken(Exception):
    """The connection failed midway."""


class Stated(Exception):
    """An error that came as an event, under status 200."""

    def __init__(self, error: object) -> None:
        self.error = error


async def read(
    model: str, posted: Awaitable[httpx2.Response], reader: Reader, patience: float
) -> bool:
    """Returns whether the server closed the reply with `[DONE]`."""
    clock = asyncio.get_running_loop().time
    renewed, progress, fed, done = clock(), 0, False, False
    try:
        async with (
            asyncio.timeout(patience) as deadline,
            contextlib.aclosing(await posted) as response,
            contextlib.aclosing(_events(response)) as events,
        ):
            async for event in events:
                if done or not event.data:
                    continue
                if done := event.data.startswith("[DONE]"):
                    deadline.reschedule(clock() + LINGER_SECONDS)
                    continue
                reader.feed(_parsed(event))
                fed = True
                # Moving a timer for each token would cost more than the token.
                if reader.size > progress and clock() - renewed > patience / 50:
                    renewed, progress = clock(), reader.size
                    deadline.reschedule(renewed + patience)
    except TimeoutError:
        if not done:
            raise ModelError(f"{model} sent nothing for {patience:g} s.") from None
    except httpx2.SSEError:
        raise reply.too_large(model) from None
    except (httpx2.RequestError, ssl.SSLError, anyio.EndOfStream):
        if not done:
            raise Broken from None
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        text = f"{model} sent a reply that is not a chat completion ({error})."
        raise ModelError(text, transient=True) from error
    if not fed:
        raise ModelError(f"{model} sent no stream of events. Check its base_url.")
    return done


def _events(response: httpx2.Response) -> AsyncGenerator[httpx2.ServerSentEvent]:
    response.headers["Content-Type"] = "text/event-stream"  # Not every server says so.
    events = aiter(httpx2.EventSource(response, MAX_EVENT_BYTES))
    return cast(AsyncGenerator[httpx2.ServerSentEvent], events)


def _parsed(event: httpx2.ServerSentEvent) -> Json:
    if event.event == "error" and not event.data.startswith("{"):
        raise Stated(event.data)
    chunk: Json = json.loads(event.data)  # orjson would refuse an emoji that is cut in two.
    if chunk.get("error") or event.event == "error":
        raise Stated(chunk.get("error") or chunk)
    return chunk
