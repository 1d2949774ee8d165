"""The stream of a request that sends a message, which a client may ask for again.

A browser's `EventSource` repeats its request whenever the stream ends or breaks, and adds the last
id that it saw. Such a request must find the first one's run, and never send the message again.
"""

import contextlib
from collections.abc import AsyncGenerator

from quart import request

from sayso.runtime.core.records import LAST_EVENTS, Run
from sayso.runtime.core.states import ENDED, RESTING
from sayso.runtime.core.values import digest
from sayso.runtime.queries import streams
from sayso.web import http
from sayso.web.auth import caller, read_as_caller
from sayso.web.http import Events, engine, frames


def key(*what: object) -> str:
    """Names the caller's request. The key leads to the latest run that such a request started."""
    return f"stream/{digest(caller().tenant, caller().id, *what)}"


def started(run: Run) -> Events:
    source = frames(engine().streams.turn(run))
    if request.headers.get("Accept") == "text/event-stream":
        source = _with_first_id(source, run.after_event)
    return http.stream(source, at_once=True)


async def resumed(stream_key: str, seen: int) -> Events:
    return await after(await read_as_caller(streams.run_to_resume, stream_key, seen), seen)


async def after(run: Run, seen: int) -> Events:
    more = await engine().read(lambda tx: streams.has_events_after(tx, run, seen))
    if not more and run.status in ENDED:
        return Events(status=204)
    if not more and run.status in RESTING:
        return http.stream(frames(_after_rest(engine().streams.after(run.session_id, seen), run)))
    return http.stream(frames(engine().streams.turn(run, seen)), at_once=True)


async def _after_rest(events: streams.Events, run: Run) -> streams.Events:
    """The run's events once it goes on, until it ends or rests again."""
    async with contextlib.aclosing(events):
        async for event in events:
            if event.run_id == run.id:
                yield event
                if event.type in LAST_EVENTS:
                    return


async def _with_first_id(source: AsyncGenerator[bytes, None], seen: int) -> AsyncGenerator[bytes]:
    """An id with no event, so that a break before the run's first event is resumed too."""
    async with contextlib.aclosing(source):
        yield b"id: %d\n\n" % seen
        async for data in source:
            yield data
