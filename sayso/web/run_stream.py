"""The stream of a request that sends a message, which a client may ask for again.

A browser's `EventSource` repeats its request whenever the stream ends or breaks, and adds the last
id that it saw. Such a request must find the first one's run, and never send the message again.
"""

import contextlib
from collections.abc import AsyncGenerator

from quart import request

from sayso.runtime.core.errors import NotFound
from sayso.runtime.core.records import LAST_EVENTS, Run
from sayso.runtime.core.states import ENDED, RESTING
from sayso.runtime.core.values import Person, digest
from sayso.runtime.ports.store import Above, Tx
from sayso.runtime.queries import lookup, streams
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
    return await after(await read_as_caller(_find, stream_key, seen), seen)


async def after(run: Run, seen: int) -> Events:
    own = {"session_id": run.session_id, "run_id": run.id, "seq": Above(seen)}
    more = await engine().read(lambda tx: tx.events.find(order="seq", limit=1, **own))
    if not more and run.status in ENDED:
        return Events(status=204)
    if not more and run.status in RESTING:
        return http.stream(frames(_after_rest(engine().streams.after(run.session_id, seen), run)))
    return http.stream(frames(engine().streams.turn(run, seen)), at_once=True)


def _find(tx: Tx, by: Person, stream_key: str, seen: int) -> Run:
    if (receipt := tx.inbox.get(key=stream_key)) is None or receipt.run_id is None:
        raise NotFound("There is no stream to resume. To send this, leave out Last-Event-ID.")
    run = lookup.run(tx, by, receipt.run_id)
    if seen < run.after_event:  # The same words were sent again since this client sent them.
        event = tx.events.get(session_id=run.session_id, seq=seen)
        earlier = event and tx.runs.get(id=event.run_id, content=run.content)
        run = earlier or run
    return run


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
