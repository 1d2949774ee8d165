"""Runs a gateway for the duration of one command, if none is running on the same data."""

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
    """Yield the URL of the running gateway, or of a temporary one.

    A temporary gateway runs in a thread, so that the command can block while it reads input.
    """
    if datadir.in_use(settings):
        yield settings.server.url()
        return
    _print_status(
        "No gateway is running on this data, so one starts here, and stops when you leave."
    )
    url: Future[str] = Future()
    stop: Future[None] = Future()
    with ThreadPoolExecutor(1, "gateway") as thread:
        serving = thread.submit(uvloop.run, _serve(settings, url, stop))
        try:
            futures: list[Future[Any]] = [url, serving]
            wait(futures, return_when=FIRST_COMPLETED)
            if serving.done():
                serving.result()  # This raises the error that stopped the start.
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
        if task and not url.done():  # Otherwise quitting would wait for a model's download.
            task.cancel()

    stopped.add_done_callback(abandon_start)
    async with app.running(settings, secrets, _print_status) as running:
        if running.url:
            url.set_result(running.url)
            await stopped
            return
    raise datadir.CannotStart("The chat needs the gateway's port. Set another as [server] port.")


def _print_status(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
