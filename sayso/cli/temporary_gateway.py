"""A gateway for the length of one command, if none is running on this data."""

import asyncio
import contextlib
import sys
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from typing import Any

import uvloop

from sayso import datadir
from sayso.config import Settings


@contextlib.contextmanager
def gateway(settings: Settings) -> Iterator[str]:
    """Gives its address. Our own runs in a thread, so that the command may block on its input."""
    if datadir.in_use(settings):
        yield settings.server.url()
        return
    _tell("No gateway is running on this data, so one starts here, and stops when you leave.")
    url: Future[str] = Future()
    stop: Future[None] = Future()
    with ThreadPoolExecutor(1, "gateway") as thread:
        serving = thread.submit(uvloop.run, _serve(settings, url, stop))
        try:
            either: list[Future[Any]] = [url, serving]
            wait(either, return_when=FIRST_COMPLETED)
            if serving.done():
                serving.result()  # Raises why it could not start.
            yield url.result()
        finally:
            stop.set_result(None)
    serving.result()


async def _serve(settings: Settings, url: Future[str], stop: Future[None]) -> None:
    from sayso import app, logs
    from sayso.config.tool_secrets import secrets_for

    secrets = secrets_for(settings)
    logs.configure(settings.log_level, secrets)
    stopped, task = asyncio.wrap_future(stop), asyncio.current_task()

    def abandon_start(_: object) -> None:
        if task and not url.done():  # Or leaving would wait for a model's download.
            task.cancel()

    stopped.add_done_callback(abandon_start)
    async with app.running(settings, secrets, _tell) as running:
        if running.url:
            url.set_result(running.url)
            await stopped
            return
    raise datadir.CannotStart("The chat needs the gateway's port. Set another as [server] port.")


def _tell(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
