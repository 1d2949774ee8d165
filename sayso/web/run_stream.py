"""Resumable event streams for requests that send a message.

A browser's `EventSource` repeats its request whenever the stream ends or breaks, and adds the id of
the last event that it saw. The repeated request must find the first request's run, and must never
send the message again.
"""

import contextlib
from collections.abc import AsyncGenerator

from quart import request

from sayso.runtime.core.records import LAST_EVENTS, Run
from sayso.runtime.core.states import ENDED, SUSPENDED
from sayso.runtime.core.values import digest
from sayso.runtime.queries import streams
from sayso.web import http
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import EventStream, engine, sse_frames


def key(*request_fields: object) -> str:
    """Return a key for the caller's request. It maps to the latest run of an identical request."""
    return f"stream/{digest(caller().tenant, caller().id, *request_fields)}"


def from_start(run: Run) -> EventStream:
    """Stream a new run's events from its start."""
    source = sse_frames(engine().streams.turn(run))
    if request.headers.get("Accept") == "text/event-stream":
        source = _with_first_id(source, run.after_event)
    return http.stream(source, at_once=True)


async def resume(stream_key: str, seen: int) -> EventStream:
    """Stream the rest of the run that this key maps to."""
    return await from_event(await read_as_caller(streams.run_to_resume, stream_key, seen), seen)


async def from_event(run: Run, seen: int) -> EventStream:
    """Stream the run's events after `seen`. If it has ended and none are left, respond with 204."""
    more = await engine().read(lambda tx: streams.has_events_after(tx, run, seen))
    if not more and run.status in ENDED:
        return EventStream(status=204)
    if not more and run.status in SUSPENDED:
        return http.stream(
            sse_frames(_after_suspension(engine().streams.after(run.session_id, seen), run))
        )
    return http.stream(sse_frames(engine().streams.turn(run, seen)), at_once=True)


async def _after_suspension(events: streams.Events, run: Run) -> streams.Events:
    """Yield the run's events once it is resumed, until it ends or is suspended again."""
    async with contextlib.aclosing(events):
        async for event in events:
            if event.run_id == run.id:
                yield event
                if event.type in LAST_EVENTS:
                    return


async def _with_first_id(source: AsyncGenerator[bytes, None], seen: int) -> AsyncGenerator[bytes]:
    """Send an id without an event first, so that a break before the first event can be resumed."""
    async with contextlib.aclosing(source):
        yield b"id: %d\n\n" % seen
        async for data in source:
            yield data
